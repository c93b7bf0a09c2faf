// What a call into cuDNN needs from its thread: the right current device, and a handle.
#pragma once

#include <cuda_runtime_api.h>
#include <cudnn.h>

#include <cstddef>
#include <cstdint>

#include "cuda/runtime.hpp"
#include "fuse8/view.hpp"

namespace fuse8::cudnn {

// The graphs promise cuDNN this alignment for every tensor, scalars included.
inline constexpr std::size_t kTensorAlignment = 16;

inline bool is_aligned(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % kTensorAlignment == 0;
}

// Throws a DeviceError unless `status` is success.
void check(cudaError_t status, const char* what);

// Makes a device current for as long as it lives, and lends that device's handle.
class DeviceScope {
 public:
  explicit DeviceScope(Device device) : scope_(device), device_(device.index()) {}

  // This thread's handle for the device, set to `stream`. cuDNN must have been loaded.
  [[nodiscard]] cudnnHandle_t handle(void* stream) const;

 private:
  cuda::DeviceScope scope_;
  int device_;
};

}  // namespace fuse8::cudnn
