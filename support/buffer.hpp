// Memory on any device, for the command line tool and the tests.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "fuse8/view.hpp"

namespace fuse8::support {

// Owns `bytes` bytes, aligned to 256. Copies are synchronous and wait for all the device's streams.
class Buffer {
 public:
  Buffer() = default;
  Buffer(std::size_t bytes, Device device);

  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  [[nodiscard]] std::size_t size() const { return bytes_; }
  [[nodiscard]] Device device() const { return device_; }

  void fill(int byte);
  void write(std::size_t offset, const void* from, std::size_t bytes);
  void read(std::size_t offset, void* to, std::size_t bytes) const;

 private:
  std::unique_ptr<std::byte, void (*)(std::byte*)> memory_{nullptr, nullptr};
  std::size_t bytes_ = 0;
  Device device_{};
};

// Copies between any two places on `device` or the host, after all the device's work.
void copy_bytes(void* to, const void* from, std::size_t bytes, Device device);

// Waits for all the device's work, and throws if any of it failed.
void synchronize(Device device);

// Throws unless `status`, a cudaError_t, is success.
void check_cuda(int status, const char* what);

}  // namespace fuse8::support
