// The registry of cuDNN's plans, with plans that hold no graph.
#include "plan/registry.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <future>

namespace fuse8::plan {
namespace {

Registry::Plan plan_for(Registry& registry, std::int64_t cols) {
  return registry.get({.cols = cols}, [cols] {
    auto plan = std::make_unique<cudnn::Plan>();
    plan->workspace_bytes = cols;
    return plan;
  });
}

TEST(TheRegistry, DropsThePlanThatWasUsedLongestAgo) {
  Registry registry;
  const Registry::Plan used = plan_for(registry, 1), unused = plan_for(registry, 2);
  for (std::size_t k = 0; k < Registry::kCapacity; ++k) {
    plan_for(registry, 3 + static_cast<std::int64_t>(k));
    ASSERT_EQ(plan_for(registry, 1), used);
  }
  EXPECT_NE(plan_for(registry, 2), unused);
  EXPECT_EQ(unused->workspace_bytes, 2U) << "a running call keeps its plan";
}

TEST(TheRegistry, StaysBoundedUnderThreads) {
  Registry registry;
  const auto churn = [&](std::int64_t first) {
    std::size_t most = 0;
    for (std::int64_t cols = first; cols < first + 2 * std::int64_t{Registry::kCapacity}; ++cols) {
      EXPECT_EQ(plan_for(registry, cols)->workspace_bytes, static_cast<std::size_t>(cols));
      most = std::max(most, registry.size());
    }
    return most;
  };
  std::deque<std::future<std::size_t>> threads;
  for (const int first : {1, 1, 200, 5000}) threads.push_back(std::async(std::launch::async, churn, first));
  for (std::future<std::size_t>& thread : threads) EXPECT_EQ(thread.get(), Registry::kCapacity);
}

}  // namespace
}  // namespace fuse8::plan
