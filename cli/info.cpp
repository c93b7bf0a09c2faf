#include <fmt/core.h>

#include <cstdlib>

#include "cli/commands.hpp"
#include "fuse8/system.hpp"

namespace fuse8::cli {

int run_info() {
  const SystemInfo system = system_info();
  fmt::print("fuse8 {}\n\nBack ends\n", system.version);
  fmt::print("  cpu     {} instructions\n", system.cpu_instructions);
  if (system.cuda_architectures.empty()) {
    fmt::print("  cuda    not in this build\n");
  } else {
    fmt::print("  cuda    compiled for {}\n", system.cuda_architectures);
  }
  if (const std::size_t cudnn = system.cudnn_version; cudnn != 0) {
    fmt::print("  cudnn   {}.{}.{}\n", cudnn / 10000, cudnn / 100 % 100, cudnn % 100);
  } else {
    fmt::print("  cudnn   missing: {}\n", system.cudnn_missing);
  }

  fmt::print("\nDevices\n  cpu     {} threads\n", system.cpu_threads);
  for (const CudaDevice& device : system.cuda_devices) {
    fmt::print("  cuda:{}  {}, sm_{}, {} SMs, {} GiB\n", device.index, device.name, device.compute_capability,
               device.sm_count, device.memory_bytes >> 30U);
  }
  if (system.cuda_devices.empty()) fmt::print("  cuda    none found\n");
  return EXIT_SUCCESS;
}

}  // namespace fuse8::cli
