#include "fuse8/system.hpp"

#include <cstring>

#include "core/fail.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "cudnn/backend.hpp"
#include "ops/trace.hpp"

namespace fuse8 {

SystemInfo system_info() {
  const cudnn::Library& library = cudnn::library();
  return {.version = FUSE8_VERSION,
          .cuda_architectures = cuda::architectures(),
          .cuda_devices = cuda::devices(),
          .cpu_instructions = cpu::instruction_set(),
          .cpu_threads = cpu::thread_count(),
          .cudnn_version = library.version,
          .cudnn_missing = library.missing};
}

Device device_of(const void* pointer) { return cuda::device_of(pointer); }

std::optional<Device> current_cuda_device() { return cuda::current_device(); }

bool can_run_on(Device device) { return !device.is_cuda() || cuda::has_kernels_for(device); }

int compute_capability(Device device) {
  if (!device.is_cuda()) return 0;
  cuda::engine("compute_capability", device);
  return cuda::compute_capability(device);
}

void fill_bytes(void* data, int value, std::size_t bytes, Device device, const Context& context) {
  if (bytes == 0) return;
  if (data == nullptr) fail("fill_bytes: data is null, but it needs memory for {} bytes", bytes);
  const ops::Trace trace("fill_bytes");
  if (device.is_cuda()) {
    cuda::engine("fill_bytes", device);
    cuda::fill_bytes(data, value, bytes, device, context);
  } else {
    std::memset(data, value, bytes);
  }
}

}  // namespace fuse8
