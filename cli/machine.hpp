// All that the benchmark needs from a device, apart from the operations under test.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cli/cases.hpp"
#include "support/buffer.hpp"
#include "support/dense.hpp"

namespace fuse8::cli {

using reference::Dense;
using Work = std::function<void()>;

inline std::size_t bytes_of(const ConstView& x) { return x.rows * x.cols * size_of(x.dtype); }

struct Method {
  std::size_t rotation_bytes;  // The buffer sets together exceed this, so that caches start cold.
  std::size_t calls;           // About this many make one replay.
  std::size_t replays;
  int copy_variants;
};

class Machine {
 public:
  virtual ~Machine() = default;

  // The rectangle that starts at (row, col). A Byte is an E8M0 scale.
  Dense read(const ConstView& view, int64_t row, int64_t col, Shape shape);

  // Fills a dense matrix with standard normal values, all below 6 in magnitude.
  virtual void fill_normal(const View& view, std::uint32_t seed) = 0;
  // Packs the view's elements into host memory, after all earlier work.
  virtual void fetch(const ConstView& view, void* host) = 0;
  // The candidates for the yardstick. The pointers and the size are multiples of 16.
  virtual void copy(int variant, void* to, const void* from, std::size_t bytes) = 0;
  // The seconds that each replay of `work` takes on the device, after one to warm up.
  virtual std::vector<double> replay(const Work& work) = 0;
  // How many kernels and memsets `work` enqueues.
  virtual std::size_t count_launches(const Work& work) = 0;
  virtual void launch_empty_kernel() = 0;

  Device device{};
  std::string name = "CPU";
  int processors = 0;    // SMs or threads.
  int cuda_runtime = 0;  // As CUDA numbers its versions.
  int cuda_driver = 0;
  void* stream = nullptr;  // Where all work goes.
  Method method{};
};

// "auto", "cpu", "cuda" or "cuda:N".
std::unique_ptr<Machine> open_machine(const std::string& name);
std::unique_ptr<Machine> make_cuda_machine(int index);  // In builds with CUDA only.

// Memory that only grows, since allocating for each measurement would take longer than measuring.
class Pool {
 public:
  Pool(Device device, std::size_t first_bytes) : buffer_(first_bytes, device) {}

  // Growing invalidates what earlier calls returned.
  std::byte* reserve(std::size_t bytes) {
    if (bytes > buffer_.size()) {
      const Device device = buffer_.device();
      buffer_ = support::Buffer(0, device);  // So that the old and the new need not fit together.
      buffer_ = support::Buffer(bytes + bytes / 8, device);
    }
    return buffer_.data();
  }

 private:
  support::Buffer buffer_;
};

inline double wall_seconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace fuse8::cli
