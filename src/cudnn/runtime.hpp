// What a call into cuDNN needs from its thread: the right current device, and a handle.
#pragma once

#include <cuda_runtime_api.h>
#include <cudnn.h>

#include <cstddef>
#include <cstdint>

#include "fuse8/view.hpp"

namespace fuse8::cudnn {

// The graphs promise cuDNN this alignment for every tensor, scalars included.
inline constexpr std::size_t kTensorAlignment = 16;

inline bool is_aligned(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % kTensorAlignment == 0;
}

// Throws a DeviceError unless `status` is success.
void check(cudaError_t status, const char* what);

// Makes a device current for as long as it lives.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  // This thread's handle for the device, set to `stream`. cuDNN must have been loaded.
  [[nodiscard]] cudnnHandle_t handle(void* stream) const;

 private:
  int device_;
  int previous_ = 0;
};

}  // namespace fuse8::cudnn
