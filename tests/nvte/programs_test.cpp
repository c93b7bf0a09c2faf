// What needs a process of its own: a C caller, environment variables and LD_PRELOAD.
#include <array>
#include <cstdio>
#include <filesystem>
#include <string>

#include "harness.hpp"

namespace nvte_test {
namespace {

// Runs a command beside this executable, expects it to succeed, and returns all that it printed.
std::string run(const std::string& command) {
  const std::string folder = std::filesystem::read_symlink("/proc/self/exe").parent_path().string();
  std::FILE* pipe = popen(("cd '" + folder + "' && " + command + " 2>&1").c_str(), "r");
  if (pipe == nullptr) return "popen failed";
  std::string printed;
  std::array<char, 256> line{};
  while (std::fgets(line.data(), static_cast<int>(line.size()), pipe) != nullptr) printed += line.data();
  EXPECT_EQ(pclose(pipe), 0) << command << " printed:\n" << printed;
  return printed;
}

// AddressSanitizer would otherwise insist on being loaded first.
std::string preloaded(const std::string& command, const std::string& more_libraries = "") {
  return "ASAN_OPTIONS=\"$ASAN_OPTIONS:verify_asan_link_order=0\" LD_PRELOAD=../lib/libfuse8_overlay.so" +
         more_libraries + " " + command;
}

std::string drive(const std::string& scenario, const std::string& environment = "FUSE8_LOG=1") {
  return run(environment + " " +
             preloaded("./fuse8_overlay_driver ../lib/libfuse8_stand_in_host.so " + scenario));
}

int occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (std::size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

TEST(CProgram, RunsAndGetsErrorsThroughItsHandler) {
  const std::string printed = run("./fuse8_nvte_c_program");
  expect_contains(printed, "error: nvte_transpose: output is null");
  expect_contains(printed, "gamma + 1 = 1.0630");
}

TEST(CProgram, TakesItsSwitchesFromTheEnvironment) {
  expect_contains(run("NVTE_NORM_FWD_USE_CUDNN=1 NVTE_ZERO_CENTERED_GAMMA_IN_WTYPE=1 ./fuse8_nvte_c_program"),
                  "gamma + 1 = 1.0625");
  expect_contains(run("NVTE_NORM_FWD_USE_CUDNN= NVTE_ZERO_CENTERED_GAMMA_IN_WTYPE=1 ./fuse8_nvte_c_program"),
                  "gamma + 1 = 1.0630");
  expect_contains(run("! NVTE_NORM_FWD_USE_CUDNN=yes ./fuse8_nvte_c_program"),
                  "NVTE_NORM_FWD_USE_CUDNN is 'yes'");
}

TEST(Overlay, LeavesAProgramOnFuse8Alone) {
  const std::string printed = run("FUSE8_LOG=1 " + preloaded("./fuse8_nvte_c_program"));
  expect_contains(printed, "nvte_cast_transpose: 0 served, 1 passed on");
  EXPECT_EQ(occurrences(printed, "error:"), 1);
}

TEST(Overlay, ServesAHostThatIsLoadedLate) {
  for (const char* scenario : {"served", "served global"}) {
    const std::string printed = drive(scenario);
    expect_contains(printed, "libtransformer_engine.so is not loaded");
    expect_contains(printed, "fuse8 overlay: nvte_quantize_v2: 2 served, 0 passed on");
    expect_contains(printed, "fuse8 overlay: nvte_quantize_dbias: 2 served, 0 passed on");
    EXPECT_EQ(occurrences(printed, "host: nvte_"), 0) << printed;
  }
}

TEST(Overlay, LogsOnlyWhenAsked) {
  EXPECT_EQ(occurrences(drive("served", "FUSE8_LOG=0"), "fuse8 overlay:"), 0);
}

TEST(Overlay, AsksAnOldHostOnlyOnceForWhatItLacks) {
  const std::string printed = drive("served", "FUSE8_LOG=1 STAND_IN_VERSION=old");
  expect_contains(printed, "nvte_quantize_v2: 2 served, 0 passed on");
  EXPECT_EQ(occurrences(printed, "host: no config field 10\n"), 1) << printed;
}

TEST(Overlay, PassesStochasticRoundingOnWithTheHostsOwnError) {
  const std::string printed = drive("stochastic");
  expect_contains(printed, "refused: the host cannot round stochastically\n");
  expect_contains(printed, "nvte_quantize_v2: 0 served, 1 passed on");
}

TEST(Overlay, PassesNvfp4OnAndServesWhatTheHostCallsMeanwhile) {
  const std::string printed = drive("nvfp4");
  expect_contains(printed, "nvte_quantize: 0 served, 1 passed on");
  expect_contains(printed, "nvte_quantize_v2: 0 served, 1 passed on");
  expect_contains(printed, "nvte_transpose: 1 served, 0 passed on");
  expect_contains(printed, "host: transposed to 1 3 2 4");
  EXPECT_EQ(occurrences(printed, "host: nvte_quantize_dbias"), 2) << printed;
}

TEST(Overlay, PassesOnWhatOnlyANewerHostUnderstands) {
  const std::string printed = drive("unknown", "FUSE8_LOG=1 STAND_IN_VERSION=new");
  expect_contains(printed, "nvte_quantize_v2: 1 served, 5 passed on");
}

TEST(Overlay, PassesOnWhatItRefusesUnlessItSizedTheWorkspace) {
  const std::string printed = drive("refused");
  expect_contains(printed, "nvte_quantize_v2: 0 served, 1 passed on");
  EXPECT_EQ(occurrences(printed, "host: nvte_quantize_v2"), 1) << printed;
  expect_contains(printed, "refused: nvte_quantize_dbias: input has a scale");
  expect_contains(printed, "nvte_quantize_dbias: 2 served, 2 passed on");
}

// The stand-in driver leaves fuse8 without a device, in every build and on every machine.
std::string drive_with_gpus(int count, const std::string& scenario) {
  return run("FUSE8_LOG=1 STAND_IN_GPUS=" + std::to_string(count) + " " +
             preloaded("./fuse8_overlay_driver ../lib/libfuse8_stand_in_host.so " + scenario,
                       ":../lib/libfuse8_stand_in_driver.so"));
}

TEST(Overlay, PassesEverythingOnWhenOnlyTheHostCanUseTheGpu) {
  const std::string printed = drive_with_gpus(1, "unchecked");
  expect_contains(printed, "nvte_quantize_v2: 0 served, 1 passed on");
  expect_contains(printed, "nvte_quantize_dbias: 0 served, 2 passed on");
}

TEST(Overlay, ServesHostMemoryWhenTheDriverFindsNoGpu) {
  expect_contains(drive_with_gpus(0, "served"), "nvte_quantize_v2: 2 served, 0 passed on");
}

TEST(Overlay, SwitchesReachBothLibraries) {
  const std::string printed = drive("switches");
  expect_contains(printed, "host: nvte_enable_cudnn_norm_fwd 1");
  expect_contains(printed, "host: nvte_enable_cudnn_norm_bwd 0");
  expect_contains(printed, "host: nvte_enable_zero_centered_gamma_in_weight_dtype 1");
  expect_contains(printed, "gamma + 1 = 1.0625");
}

}  // namespace
}  // namespace nvte_test
