// What a profiler sees.
#include <fmt/format.h>

#include <cstdlib>
#include <filesystem>

#include "fuse8/system.hpp"
#include "harness/operations.hpp"

namespace fuse8::test {
namespace {

[[noreturn]] void run_under_the_recorder(const std::vector<Operation>& operations) {
  const std::filesystem::path recorder =
      std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../lib/libfuse8_nvtx_recorder.so";
  setenv("NVTX_INJECTION64_PATH", recorder.c_str(), 1);
  for (const Operation& operation : operations) {
    Arena arena(Device::cpu());
    operation.prepare(arena)({});
  }
  char byte = 0;
  fill_bytes(&byte, 1, 1, Device::cpu());
  std::_Exit(0);
}

// NVTX looks for a profiler once, so the calls run in a new process.
TEST(NvtxDeathTest, EachCallIsOneRangeWithItsFunctionsName) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const std::vector<Operation> operations = every_operation();
  std::string ranges;
  for (const Operation& operation : operations) ranges += fmt::format("<{}>", operation.function);
  ranges += "<fill_bytes>";
  EXPECT_EXIT(run_under_the_recorder(operations), ::testing::ExitedWithCode(0), ranges);
}

}  // namespace
}  // namespace fuse8::test
