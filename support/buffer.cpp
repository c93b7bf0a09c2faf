#include "support/buffer.hpp"

#ifdef FUSE8_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#include <cstring>
#include <new>
#include <stdexcept>
#include <string>

namespace fuse8::support {
namespace {

constexpr std::align_val_t kAlignment{256};

#ifdef FUSE8_WITH_CUDA
std::byte* device_allocate(std::size_t bytes, Device device) {
  void* memory = nullptr;
  check_cuda(cudaSetDevice(device.index()), "cudaSetDevice");
  check_cuda(cudaMalloc(&memory, bytes), "cudaMalloc");
  return static_cast<std::byte*>(memory);
}
void device_free(std::byte* memory) { cudaFree(memory); }
void device_fill(void* to, int byte, std::size_t bytes) {
  check_cuda(cudaMemset(to, byte, bytes), "cudaMemset");
}
void device_copy(void* to, const void* from, std::size_t bytes) {
  check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "cudaMemcpy");
}
void device_wait(Device device) {
  check_cuda(cudaSetDevice(device.index()), "cudaSetDevice");
  check_cuda(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
}
const char* describe(int status) { return cudaGetErrorString(static_cast<cudaError_t>(status)); }
#else
[[noreturn]] void no_cuda() { throw std::runtime_error("this build has no CUDA"); }
std::byte* device_allocate(std::size_t, Device) { no_cuda(); }
void device_free(std::byte*) {}
void device_fill(void*, int, std::size_t) { no_cuda(); }
void device_copy(void*, const void*, std::size_t) { no_cuda(); }
void device_wait(Device) { no_cuda(); }
const char* describe(int) { no_cuda(); }
#endif

}  // namespace

Buffer::Buffer(std::size_t bytes, Device device) : bytes_(bytes), device_(device) {
  if (device.is_cuda()) {
    memory_ = {device_allocate(bytes, device), device_free};
  } else {
    memory_ = {static_cast<std::byte*>(::operator new(bytes, kAlignment)),
               [](std::byte* memory) { ::operator delete(memory, kAlignment); }};
  }
}

void Buffer::fill(int byte) {
  if (bytes_ == 0) return;
  if (device_.is_cuda()) {
    device_wait(device_);
    device_fill(data(), byte, bytes_);
    device_wait(device_);
  } else {
    std::memset(data(), byte, bytes_);
  }
}

void Buffer::write(std::size_t offset, const void* from, std::size_t bytes) {
  copy_bytes(data() + offset, from, bytes, device_);
}

void Buffer::read(std::size_t offset, void* to, std::size_t bytes) const {
  copy_bytes(to, data() + offset, bytes, device_);
}

void copy_bytes(void* to, const void* from, std::size_t bytes, Device device) {
  if (bytes == 0) return;
  if (device.is_cuda()) {
    device_wait(device);
    device_copy(to, from, bytes);
    device_wait(device);
  } else {
    std::memcpy(to, from, bytes);
  }
}

void synchronize(Device device) {
  if (device.is_cuda()) device_wait(device);
}

void check_cuda(int status, const char* what) {
  if (status != 0) throw std::runtime_error(std::string(what) + ": " + describe(status));
}

}  // namespace fuse8::support
