// Calls into CUDA whose failures become the library's errors.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "core/fail.hpp"
#include "cuda/backend.hpp"

namespace fuse8::cuda {

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  if (status == cudaErrorNoKernelImageForDevice) {
    fail<UnsupportedError>("{}: this build has kernels for {} only, which this GPU cannot run", what,
                           architectures());
  }
  fail<DeviceError>("{}: CUDA reports {}: {}", what, cudaGetErrorName(status), cudaGetErrorString(status));
}

inline void check(CUresult status, const char* what) { check(static_cast<cudaError_t>(status), what); }

inline constexpr unsigned kDriverApi = 12000;

// The library does not link the driver, so that it loads without one.
template <class Function>
Function* driver_function(const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kDriverApi, cudaEnableDefault, nullptr), name);
  if (address == nullptr) fail<DeviceError>("{}: the NVIDIA driver has no such function", name);
  return reinterpret_cast<Function*>(address);
}

}  // namespace fuse8::cuda
