// The CPU as a machine, and the choice of one.
#include "cli/machine.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <random>

#include "fuse8/system.hpp"
#include "support/reference.hpp"

namespace fuse8::cli {
namespace {

class CpuMachine final : public Machine {
 public:
  explicit CpuMachine(int threads) {
    processors = std::max(threads, 1);
    // Less than on a GPU: the caches are smaller and each byte takes a hundred times as long.
    method = {.rotation_bytes = 64'000'000, .calls = 3, .replays = 5, .copy_variants = 1};
  }

  // It repeats its values, as encoding each afresh would dwarf the measurement. The period is prime, so that
  // no usual width makes two rows alike.
  void fill_normal(const View& view, std::uint32_t seed) override {
    constexpr int64_t kPeriod = 65521;
    const int64_t size = size_of(view.dtype), count = view.rows * view.cols;
    const auto [known, is_new] = values_.try_emplace(view.dtype, 2 * kPeriod * size);
    std::byte* const values = known->second.data();
    for (int64_t k = 0; is_new && k < 2 * kPeriod; ++k)
      reference::store(values, view.dtype, k, std::clamp(normal_(random_), -5.0, 5.0));
    for (int64_t done = 0; done < count; done += kPeriod) {
      std::memcpy(static_cast<std::byte*>(view.data) + done * size,
                  values + int64_t{seed} * 7919 % kPeriod * size, std::min(count - done, kPeriod) * size);
    }
  }

  void fetch(const ConstView& view, void* host) override {
    const int64_t size = size_of(view.dtype);
    for (int64_t i = 0; i < view.rows; ++i)
      std::memcpy(static_cast<std::byte*>(host) + i * view.cols * size,
                  view.columns(i * view.row_stride, 0).data, view.cols * size);
  }

  void copy(int /*variant*/, void* to, const void* from, std::size_t bytes) override {
    const auto threads = static_cast<std::size_t>(processors);
#pragma omp parallel for num_threads(processors) schedule(static)
    for (std::size_t k = 0; k < threads; ++k) {
      const std::size_t first = bytes * k / threads;
      std::memcpy(static_cast<std::byte*>(to) + first, static_cast<const std::byte*>(from) + first,
                  bytes * (k + 1) / threads - first);
    }
  }

  std::vector<double> replay(const Work& work) override {
    work();
    std::vector<double> seconds(method.replays);
    for (double& time : seconds) time = wall_seconds(work);
    return seconds;
  }

  std::size_t count_launches(const Work& /*work*/) override { return 0; }
  void launch_empty_kernel() override {}

 private:
  std::mt19937 random_;
  std::normal_distribution<double> normal_;
  std::map<DType, std::vector<std::byte>> values_;
};

}  // namespace

Dense Machine::read(const ConstView& view, int64_t row, int64_t col, Shape shape) {
  ConstView part = view.columns(row * view.row_stride + col, shape.cols);
  part.rows = shape.rows;
  std::vector<std::byte> bytes(bytes_of(part));
  fetch(part, bytes.data());
  return reference::tabulate(shape.rows, shape.cols, [&](int64_t i, int64_t j) {
    const int64_t k = i * shape.cols + j;
    return view.dtype == DType::Byte ? reference::e8m0_value(std::to_integer<int>(bytes[k]))
                                     : reference::load(bytes.data(), view.dtype, k);
  });
}

std::unique_ptr<Machine> open_machine(const std::string& name) {
  const SystemInfo system = system_info();
  if (name == "cpu" || (name == "auto" && system.cuda_devices.empty()))
    return std::make_unique<CpuMachine>(system.cpu_threads);
  const std::string full = name == "auto" || name == "cuda" ? "cuda:0" : name;
  const auto index = parse_integers(full.starts_with("cuda:") ? full.substr(5) : "", ':');
  if (index.size() != 1 || index[0] < 0)
    throw std::invalid_argument(fmt::format("'{}' is no device: give auto, cpu, cuda or cuda:N", name));
#ifdef FUSE8_WITH_CUDA
  if (index[0] < std::ssize(system.cuda_devices)) return make_cuda_machine(static_cast<int>(index[0]));
#endif
  throw std::runtime_error(
      fmt::format("there is no CUDA device {}: this build finds {}", index[0], system.cuda_devices.size()));
}

}  // namespace fuse8::cli
