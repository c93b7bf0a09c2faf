#include "plan/registry.hpp"

namespace fuse8::plan {

Registry& Registry::instance() {
  // Never destroyed: cuDNN's plans must not be released after cuDNN and the driver have shut down.
  static auto* const registry = new Registry;
  return *registry;
}

Registry::Plan Registry::find(const Key& key) {
  const std::lock_guard lock(mutex_);
  const auto found = index_.find(key);
  if (found == index_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->second;
}

Registry::Plan Registry::insert(const Key& key, Plan plan) {
  Plan evicted;  // Released after the lock.
  const std::lock_guard lock(mutex_);
  if (const auto found = index_.find(key); found != index_.end()) return found->second->second;
  if (entries_.size() == kCapacity) {
    evicted = std::move(entries_.back().second);
    index_.erase(entries_.back().first);
    entries_.pop_back();
  }
  entries_.emplace_front(key, plan);
  index_.emplace(key, entries_.begin());
  return plan;
}

std::size_t Registry::size() const {
  const std::lock_guard lock(mutex_);
  return entries_.size();
}

}  // namespace fuse8::plan
