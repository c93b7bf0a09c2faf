// The library keeps nothing that dies with a CUDA context, and creates none that it does not use.
#include <dlfcn.h>

#include <cstdlib>
#include <set>
#include <vector>

#include "cuda/context_scope.hpp"
#include "fuse8/system.hpp"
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

// As in CUDA, choosing a device creates its context.
struct TwoGpus {
  static inline int contexts[2] = {0, 1};
  static inline void* current = nullptr;
  static inline std::set<int> created;

  static void* context() { return current; }
  static int device() { return *static_cast<int*>(current); }
  static void set_context(void* context) { current = context; }
  static void set_device(int index) {
    current = &contexts[index];
    created.insert(index);
  }
};

TEST(ContextScope, ACallOnOneGpuLeavesTheOtherAndTheThreadAlone) {
  for (void* const before : {static_cast<void*>(nullptr), static_cast<void*>(&TwoGpus::contexts[0])}) {
    TwoGpus::current = before;
    {
      const cuda::ContextScope<TwoGpus> scope(1);
      EXPECT_EQ(TwoGpus::device(), 1);
    }
    EXPECT_EQ(TwoGpus::current, before);
    EXPECT_EQ(TwoGpus::created, std::set<int>{1});
  }
}

#ifdef FUSE8_WITH_CUDA
[[noreturn]] void find_a_pointer_with_no_context() {
  const int on_host = 0;
  const bool is_host = device_of(&on_host) == Device::cpu();
  using GetState = int (*)(int device, unsigned* flags, int* is_active);
  const auto get_state =
      reinterpret_cast<GetState>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuDevicePrimaryCtxGetState"));
  unsigned flags = 0;
  int is_active = 1;
  std::_Exit(is_host && get_state(0, &flags, &is_active) == 0 && is_active == 0 ? EXIT_SUCCESS
                                                                                : EXIT_FAILURE);
}

// The child process starts afresh, and must not run a fixture that uses the GPU.
TEST(ContextDeathTest, FindingAPointerCreatesNone) {
  if (!current_cuda_device()) GTEST_SKIP() << "needs a GPU";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(find_a_pointer_with_no_context(), ::testing::ExitedWithCode(0), "");
}
#endif

}  // namespace
}  // namespace fuse8::test
