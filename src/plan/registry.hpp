// The process's cuDNN plans. When it is full, the plan that was used longest ago makes room.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "cudnn/backend.hpp"
#include "plan/key.hpp"

namespace fuse8::plan {

class Registry {
 public:
  // Shared, so that a plan outlives its eviction for as long as a call is using it.
  using Plan = std::shared_ptr<const cudnn::Plan>;
  static constexpr std::size_t kCapacity = 512;

  static Registry& instance();

  // `make` runs outside the lock, as cuDNN can take a second. Of two threads that race, the first one wins.
  template <class Make>
  Plan get(const Key& key, Make&& make) {
    Plan plan = find(key);
    return plan ? plan : insert(key, make());
  }

  std::size_t size() const;

 private:
  using Entries = std::list<std::pair<Key, Plan>>;

  Plan find(const Key& key);
  Plan insert(const Key& key, Plan plan);

  mutable std::mutex mutex_;
  Entries entries_;  // The most recently used comes first.
  std::unordered_map<Key, Entries::iterator, KeyHash> index_;
};

}  // namespace fuse8::plan
