// What this build and this machine have.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "fuse8/context.hpp"
#include "fuse8/export.hpp"
#include "fuse8/view.hpp"

namespace fuse8 {

struct CudaDevice {
  int index = 0;
  std::string name;
  int compute_capability = 0;  ///< 90 for an H100.
  int sm_count = 0;
  std::size_t memory_bytes = 0;
};

struct SystemInfo {
  std::string version;
  std::string cuda_architectures;  ///< Those compiled in; empty in a build for the CPU alone.
  std::vector<CudaDevice> cuda_devices;
  std::string cpu_instructions;  ///< "avx2" or "baseline".
  int cpu_threads = 0;
  std::size_t cudnn_version = 0;  ///< 91900 for 9.19.0; 0 when cuDNN is missing.
  std::string cudnn_missing;      ///< Why, when it is.
};

/// It tries to load cuDNN, and never throws for what is missing.
FUSE8_API SystemInfo system_info();

/// The CUDA device of memory that CUDA allocated or registered; the CPU for anything else.
FUSE8_API Device device_of(const void* pointer);

/// This thread's current CUDA device; nothing without a usable GPU.
FUSE8_API std::optional<Device> current_cuda_device();

/// False for a CUDA device that is missing, or for which this build has no kernels. It never throws.
FUSE8_API bool can_run_on(Device device);

/// As in `CudaDevice`; 0 for the CPU.
FUSE8_API int compute_capability(Device device);

/// Sets `bytes` bytes of the device's memory to `value`, in stream order. It ignores `context.noop`.
FUSE8_API void fill_bytes(void* data, int value, std::size_t bytes, Device device,
                          const Context& context = {});

}  // namespace fuse8
