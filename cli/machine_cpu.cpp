#include <algorithm>
#include <cstring>
#include <map>
#include <random>

#include "cli/machine.hpp"
#include "support/reference.hpp"

namespace fuse8::cli {
namespace {

// Inputs repeat this many random values, as encoding each afresh would dwarf the measurement.
// It is prime, so that no usual width makes two rows alike.
constexpr std::int64_t kPeriod = 65521;

class CpuMachine final : public Machine {
 public:
  explicit CpuMachine(int threads) {
    info_.name = "CPU";
    info_.processors = std::max(threads, 1);
    // Less than on a GPU: the caches are smaller and each byte takes a hundred times as long.
    info_.method = {.rotation_bytes = 64'000'000, .calls = 3, .replays = 5};
    info_.copy_variants = 1;
  }

  void fill_normal(const View& view, std::uint32_t seed) override {
    const std::vector<std::byte>& values = normal_values(view.dtype);
    const auto element = static_cast<std::size_t>(size_of(view.dtype));
    const std::size_t bytes = static_cast<std::size_t>(view.rows * view.cols) * element;
    std::size_t from = std::size_t{seed} * 7919 * element % values.size();
    for (std::size_t done = 0; done < bytes; from = 0) {
      const std::size_t run = std::min(bytes - done, values.size() - from);
      std::memcpy(static_cast<std::byte*>(view.data) + done, values.data() + from, run);
      done += run;
    }
  }

  void fetch(const ConstView& view, void* host) override {
    const std::int64_t element = size_of(view.dtype);
    for (std::int64_t i = 0; i < view.rows; ++i) {
      std::memcpy(static_cast<std::byte*>(host) + i * view.cols * element,
                  static_cast<const std::byte*>(view.data) + i * view.row_stride * element,
                  static_cast<std::size_t>(view.cols * element));
    }
  }

  void copy(int /*variant*/, void* to, const void* from, std::size_t bytes) override {
    const auto threads = static_cast<std::size_t>(info_.processors);
#pragma omp parallel for num_threads(info_.processors) schedule(static)
    for (std::size_t k = 0; k < threads; ++k) {
      const std::size_t first = bytes * k / threads;
      std::memcpy(static_cast<std::byte*>(to) + first, static_cast<const std::byte*>(from) + first,
                  bytes * (k + 1) / threads - first);
    }
  }

  std::vector<double> replay(const Work& work) override {
    work();
    std::vector<double> seconds(info_.method.replays);
    for (double& time : seconds) time = wall_seconds(work);
    return seconds;
  }

  std::size_t count_launches(const Work& /*work*/) override { return 0; }
  void launch_empty_kernel() override {}

 private:
  const std::vector<std::byte>& normal_values(DType dtype) {
    std::vector<std::byte>& values = values_[dtype];
    if (values.empty()) {
      values.resize(static_cast<std::size_t>(kPeriod * size_of(dtype)));
      std::normal_distribution<double> normal;
      for (std::int64_t k = 0; k < kPeriod; ++k) {
        reference::store(values.data(), dtype, k, std::clamp(normal(random_), -5.0, 5.0));
      }
    }
    return values;
  }

  std::mt19937 random_;
  std::map<DType, std::vector<std::byte>> values_;
};

}  // namespace

std::unique_ptr<Machine> make_cpu_machine(int threads) { return std::make_unique<CpuMachine>(threads); }

}  // namespace fuse8::cli
