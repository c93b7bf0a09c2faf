// The library keeps nothing that dies with a CUDA context.
#include <cstdlib>

#include "harness/operations.hpp"
#include "harness/target.hpp"

namespace fuse8::test {
namespace {

class Contexts : public OnTarget {};
FUSE8_RUN_ON(Contexts, Target::Cuda);

Snapshot run_once(const Operation& operation) {
  Arena arena(Device::cuda());
  operation.prepare(arena)({});
  return arena.snapshot();
}

[[noreturn]] void run_across_a_reset() {
  std::vector<Snapshot> before;
  for (const Operation& operation : every_operation()) before.push_back(run_once(operation));
  reset_gpu();
  std::size_t k = 0;
  for (const Operation& operation : every_operation()) expect_same_bits(run_once(operation), before[k++]);
  std::exit(::testing::Test::HasFailure() ? EXIT_FAILURE : EXIT_SUCCESS);
}

// In a process of its own, since other tests hold memory and cuDNN handles.
TEST_P(Contexts, CallsWorkAfterADeviceReset) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(run_across_a_reset(), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace fuse8::test
