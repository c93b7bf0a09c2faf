// The library keeps nothing that dies with a CUDA context.
#include <cstdlib>
#include <vector>

#include "harness/target.hpp"
#include "support/buffer.hpp"

namespace fuse8::test {
namespace {

class Contexts : public OnTarget {};
FUSE8_RUN_ON(Contexts, Target::Cuda);

// An F32 transpose needs more shared memory than a context allows at first. The arena is of no use here, as
// it keeps its buffers.
bool transposes_floats() {
  const Device gpu = Device::cuda();
  std::vector<float> values{1, 2, 3, 4, 5, 6};
  const std::size_t bytes = values.size() * sizeof(float);
  support::Buffer x(bytes, gpu);
  const support::Buffer out(bytes, gpu);
  x.write(0, values.data(), bytes);
  transpose({x.data(), DType::F32, 2, 3, gpu}, {out.data(), DType::F32, 3, 2, gpu});
  out.read(0, values.data(), bytes);
  return values == std::vector<float>{1, 4, 2, 5, 3, 6};
}

[[noreturn]] void run_across_a_reset() {
  const bool before = transposes_floats();
  reset_gpu();
  std::_Exit(before && transposes_floats() ? EXIT_SUCCESS : EXIT_FAILURE);
}

// In a process of its own, since other tests hold memory and cuDNN handles.
TEST_P(Contexts, CallsWorkAfterADeviceReset) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(run_across_a_reset(), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace fuse8::test
