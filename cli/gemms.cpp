#include "cli/gemms.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>

#include "cli/report.hpp"
#include "fuse8/system.hpp"

namespace fuse8::cli {
namespace {

struct Kind {
  const char* name;
  Scaling rows;
  Scaling weights;
  int64_t fast_depth;
};
constexpr Kind kKinds[] = {{"fast", Scaling::PerTensor, Scaling::PerTensor, INT32_MAX},
                           {"exact", Scaling::PerTensor, Scaling::PerTensor, 0},
                           {"block", Scaling::Block1D, Scaling::Block2D, 0}};

struct Layer {
  int64_t rows;
  int experts;
  int64_t inputs;
  int64_t outputs;
  // TFLOP/s of CUTLASS 4.2's own kernels on an H100 80GB HBM3, for each kind: forward and the weight's
  // gradient.
  int published[std::size(kKinds)][2];
};
constexpr Layer kLayers[] = {{65536, 128, 2048, 1536, {{1190, 768}, {832, 642}, {892, 549}}},
                             {65536, 128, 768, 2048, {{859, 759}, {651, 593}, {711, 519}}},
                             {16384, 8, 4096, 28672, {{1348, 1171}, {1014, 1014}, {1056, 829}}},
                             {65536, 16, 7168, 4096, {{1317, 1277}, {1094, 1065}, {1069, 836}}}};
constexpr Layer kSmallLayers[] = {{1024, 2, 144, 48, {}}};
constexpr double kTarget = 0.95;

// Groups of a half to one and a half times the mean, in multiples of 128 rows.
std::vector<std::int32_t> offsets_of(const Layer& layer) {
  const int64_t mean = layer.rows / layer.experts;
  std::vector<std::int32_t> offsets;
  for (int64_t k = 0; k <= layer.experts; ++k)
    offsets.push_back(static_cast<std::int32_t>(k * mean + k % 2 * (k * 3 % 5 - 2) * mean / 4));
  return offsets;
}

class Trial {
 public:
  Trial(Machine& machine, const Layer& layer, const Kind& kind, GroupedAlong along)
      : machine_(machine), offsets_(offsets_of(layer)), by_rows_(along == GroupedAlong::Rows) {
    const View offsets = matrix(DType::F32, 1, layer.experts + 1);
    support::copy_bytes(offsets.data, offsets_.data(), offsets_.size() * sizeof(std::int32_t),
                        machine.device);
    args_ = {{static_cast<const std::int32_t*>(offsets.data), layer.experts},
             along,
             by_rows_ ? operand(kind.rows, 1, layer.rows, layer.inputs)
                      : operand(kind.rows, 1, layer.outputs, layer.rows),
             by_rows_ ? operand(kind.weights, layer.experts, layer.outputs, layer.inputs)
                      : operand(kind.rows, 1, layer.inputs, layer.rows),
             by_rows_ ? matrix(DType::BF16, layer.rows, layer.outputs)
                      : matrix(DType::BF16, layer.experts * layer.outputs, layer.inputs)};
    args_.fast_accumulation_depth = kind.fast_depth;
  }

  // The median, in seconds.
  double time() {
    constexpr int kCalls = 4;
    const auto bytes = static_cast<int64_t>(grouped_gemm_workspace_size(args_));
    const Context context{machine_.stream,
                          {matrix(DType::Byte, 1, bytes).data, static_cast<std::size_t>(bytes)}};
    std::vector<double> seconds = machine_.replay([&] {
      for (int k = 0; k < kCalls; ++k) grouped_gemm(args_, context);
    });
    std::ranges::sort(seconds);
    return seconds[seconds.size() / 2] / kCalls;
  }

  // The first and the last element of each group's result, against FP64.
  void check() const {
    const int64_t cols = args_.out.cols, each = args_.a.data.rows;
    for (int group = 0; group < args_.groups.count; ++group) {
      const int64_t first = offsets_[group], count = offsets_[group + 1] - first;
      for (const int64_t last : {0, 1}) {
        const int64_t i = by_rows_ ? first + last * (count - 1) : last * (each - 1), j = last * (cols - 1);
        const auto line = [&](const View& x, int64_t row) {
          return machine_.read(x, row, by_rows_ ? 0 : first, {1, by_rows_ ? x.cols : count}).values;
        };
        const std::vector<double> a = line(args_.a.data, i),
                                  b = line(args_.b.data, by_rows_ ? group * cols + j : j);
        const double want = std::inner_product(a.begin(), a.end(), b.begin(), 0.0) * kScaleInv * kScaleInv;
        const double got = machine_.read(args_.out, by_rows_ ? i : group * each + i, j, {1, 1}).at(0, 0);
        // Of the sum's standard deviation, which is the size of a wrong one.
        if (!(std::fabs(got - want) <= 0.05 * std::sqrt(a.size()) * kScaleInv * kScaleInv))
          throw std::runtime_error(
              fmt::format("group {}'s result at ({}, {}) is {:.7g}, not {:.7g}", group, i, j, got, want));
      }
    }
  }

 private:
  static constexpr int kScaleByte = 0x3F;
  static constexpr auto kScaleInv = static_cast<double>(std::bit_cast<float>(0x01010101 * kScaleByte));

  View matrix(DType dtype, int64_t rows, int64_t cols) {
    return {memory_.emplace_back(rows * cols * size_of(dtype), machine_.device).data(), dtype, rows, cols,
            machine_.device};
  }

  Quantized operand(Scaling scaling, int count, int64_t rows, int64_t depth) {
    const ScaleShape each = scale_shape(scaling, Direction::Rowwise, rows, depth);
    const View data = matrix(DType::E4M3, count * rows, depth),
               scales = matrix(DType::F32, count * each.rows, each.cols);
    machine_.fill_normal(data, memory_.size());
    fill_bytes(scales.data, kScaleByte, count * each.bytes, machine_.device, {machine_.stream});
    return {format_of(scaling), data, {scales.data, scales.rows, scales.cols}};
  }

  Machine& machine_;
  std::vector<std::int32_t> offsets_;
  bool by_rows_;
  std::vector<support::Buffer> memory_;
  GroupedGemm args_;
};

}  // namespace

bool measure_gemms(Machine& machine, bool check) {
  Table table{{"Rows, experts, in -> out"}};
  for (const Kind& kind : kKinds) table[0].emplace_back(kind.name);
  std::string misses;
  for (const Layer& layer : machine.device.is_cuda() ? std::span<const Layer>(kLayers) : kSmallLayers) {
    Row row{fmt::format("{}, {}, {} -> {}", layer.rows, layer.experts, layer.inputs, layer.outputs)};
    for (std::size_t k = 0; k < std::size(kKinds); ++k) {
      double rates[2];
      for (const int which : {0, 1}) {
        Trial trial(machine, layer, kKinds[k], static_cast<GroupedAlong>(which));
        rates[which] = 2e-12 * static_cast<double>(layer.rows * layer.inputs * layer.outputs) / trial.time();
        trial.check();
        if (rates[which] >= kTarget * layer.published[k][which]) continue;
        misses += fmt::format("missed: {}, {}, {}: {:.0f} < {} of {}\n", row[0], kKinds[k].name,
                              which == 0 ? "forward" : "the weight's gradient", rates[which], kTarget,
                              layer.published[k][which]);
      }
      row.push_back(fmt::format("{:.4g} / {:.4g}", rates[0], rates[1]));
    }
    table.push_back(row);
  }
  fmt::print("{}: TFLOP/s of forward / the weight's gradient\n\n{}{}", machine.name, as_text(table),
             check ? misses : "");
  return !check || misses.empty();
}

}  // namespace fuse8::cli
