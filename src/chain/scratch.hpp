// Hands out parts of the caller's workspace, and takes each back when its last owner lets go. All the work of
// a pass is on one stream, so a part can be used again at once.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <vector>

#include "chain/plan.hpp"

namespace fuse8::chain {

constexpr std::size_t aligned_size(std::size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

using Block = std::shared_ptr<char>;

class Scratch {
 public:
  explicit Scratch(char* start) : start_(start) { taken_.reserve(16); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // The first gap that is large enough, so what lives longest should be taken first.
  Block take(std::size_t bytes) {
    const std::size_t size = aligned_size(std::max<std::size_t>(bytes, 1));
    std::size_t first = 0;
    auto next = taken_.begin();
    for (; next != taken_.end() && next->first - first < size; ++next) first = next->end;
    taken_.insert(next, {first, first + size});
    peak_ = std::max(peak_, first + size);
    return {start_ + first, [this, first](char* /*data*/) {
              std::erase_if(taken_, [first](const Range& range) { return range.first == first; });
            }};
  }

  [[nodiscard]] std::size_t peak() const { return peak_; }

 private:
  struct Range {
    std::size_t first;
    std::size_t end;
  };

  char* start_;
  std::vector<Range> taken_;  // In order.
  std::size_t peak_ = 0;
};

}  // namespace fuse8::chain
