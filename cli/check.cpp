#include "cli/check.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/reference.hpp"

namespace fuse8::cli {
namespace {

// FP32 arithmetic with fast exponentials, relative to the terms. It moves an FP8 result by one code only very
// near a rounding boundary.
constexpr double kArithmeticError = 1e-4;
// No value made of normal inputs reaches the limit, and nearly all made of the outlier pass it.
constexpr double kOrdinaryLimit = 64;
constexpr double kOutlier = 96;
constexpr double kOutlierGamma = 4;

// `got` must be the rounding of something within `slack` of `want`. NaN never is.
void expect(std::string_view what, int64_t i, int64_t j, double got, DType dtype, double want, double slack) {
  if (!(std::fabs(got - want) <= slack + reference::spacing(dtype, std::fabs(want) + slack) / 2))
    throw Mismatch(fmt::format("{} at ({}, {}) is {:.7g}, not {:.7g}", what, i, j, got, want));
}

// Outputs start as NaN, which this returns if any is left.
double amax_of(const Dense& x) {
  return std::accumulate(x.values.begin(), x.values.end(), 0.0, [](double amax, double value) {
    return std::isnan(value) ? value : std::max(amax, std::fabs(value));
  });
}

// The first, the last and two in between.
std::array<int64_t, 4> sample_of(int64_t count) { return {0, count * 3 / 11, count * 9 / 13, count - 1}; }

struct Checker {
  Machine& machine;
  const Problem& p;
  const Operands& o;
  bool rounds_twice;

  [[nodiscard]] double slack(double want) const {
    const double second = reference::spacing(p.dtype, std::fabs(want) + (p.test.add ? 8 : 0));
    return kArithmeticError * (std::fabs(want) + p.term_size) +
           (rounds_twice && p.term_size > 0 ? second : 0);
  }
  [[nodiscard]] double element(const View& x, int64_t i, int64_t j) const {
    return x.present() ? machine.read(x, i, j, {1, 1}).at(0, 0) : 0;
  }

  void check_statistics(const Line& at) const {
    const Dense x = at(o.x), residual = at(o.add), y = at(o.sum.present() ? o.sum : o.x);
    for (int64_t j = 0; j < residual.cols; ++j)
      expect("the residual sum", at.index, j, y.at(0, j), p.dtype, x.at(0, j) + residual.at(0, j), 1e-5);
    const auto mean = [&](const auto& term) {
      return reference::sum(y.cols, term) / static_cast<double>(y.cols);
    };
    const double mu = o.mu.present() ? mean([&](int64_t j) { return y.at(0, j); }) : 0;
    const double rsigma =
        1 / std::sqrt(mean([&](int64_t j) { return std::pow(y.at(0, j) - mu, 2); }) + kEpsilon);
    expect("mu", 0, at.index, element(o.mu, 0, at.index), DType::F32, mu, kArithmeticError);
    expect("rsigma", 0, at.index, element(o.rsigma, 0, at.index), DType::F32, rsigma,
           kArithmeticError * rsigma);
  }

  // Returns the largest magnitude that it expected.
  [[nodiscard]] double check_data(Direction direction) const {
    const Output& out = o.out;
    const bool rowwise = direction == Direction::Rowwise, is_mx = out.scaling == Scaling::MXFP8;
    const View& data = rowwise ? out.rowwise : out.columnwise;
    if (!data.present()) return 0;
    const char* const what = rowwise ? "rowwise data" : "columnwise data";
    const bool transposed = !rowwise && !is_mx;
    const Scales& scales = rowwise ? out.rowwise_scale_inv : out.columnwise_scale_inv;
    const View stored(scales.data, is_mx ? DType::Byte : DType::F32, scales.rows, scales.cols, p.device);
    const Dense factors =
        scales.data == nullptr ? Dense{1, 1, {1.0}} : machine.read(stored, 0, 0, {scales.rows, scales.cols});
    const double largest = reference::largest(data.dtype);
    double amax = 0;
    for (const int64_t i : sample_of(transposed ? data.cols : data.rows)) {
      if (p.test.op == Op::NormForward) check_statistics({machine, i});
      const Dense want = p.expected({machine, i}, o), got = Line{machine, i, transposed}(data);
      for (int64_t j = 0; j < want.cols; ++j) {
        const double factor =
            factors.values[reference::scale_offset(out.scaling, direction, out.swizzled, scales, i, j)];
        const double target = want.at(0, j) / factor;  // Only a given scale may be too large.
        expect(what, i, j, got.values[j], data.dtype,
               out.scale != nullptr ? std::clamp(target, -largest, largest) : target,
               slack(want.at(0, j)) / factor);
      }
      amax = std::max(amax, amax_of(want));
    }
    if (std::isnan(amax_of(Line{machine, (transposed ? data.rows : data.cols) - 1, !transposed}(data))))
      throw Mismatch(fmt::format("the last column of the {} has a NaN, or is not all written", what));
    const Format format = format_of(out.scaling);
    Shape block{format.block_rows, format.block_cols};
    if (is_mx && !rowwise) std::swap(block.rows, block.cols);
    block = {std::min(block.rows, data.rows), std::min(block.cols, data.cols)};
    if (format.is_blockwise() && amax_of(machine.read(data, 0, 0, block)) < largest / 2)
      throw Mismatch(fmt::format("the first block of the {} uses under half of its range", what));
    return amax;
  }

  void check_amax(double sampled) const {
    const double amax = element({o.out.amax, DType::F32, 1, 1, p.device}, 0, 0);
    expect("amax", 0, 0, amax, DType::F32, std::clamp(amax, sampled, std::max(sampled, kOrdinaryLimit)),
           slack(sampled));
    const double want = o.out.scale != nullptr ? 1.0 / kScale : amax / reference::largest(p.out_dtype);
    expect("scale_inv", 0, 0, element({o.out.rowwise_scale_inv.data, DType::F32, 1, 1, p.device}, 0, 0),
           DType::F32, want, 1e-6 * want);
  }

  // The terms have random signs, so their errors add in quadrature. A worst-case bound would hide a lost row.
  void check_sums(const char* what, const View& sums,
                  const std::function<Dense(const Line&)>& terms_at) const {
    if (!sums.present()) return;
    const Dense got = Line{machine, 0}(sums);
    if (std::isnan(amax_of(got))) throw Mismatch(fmt::format("{} has a NaN, or is not all written", what));
    const double factor = p.test.op == Op::Transpose ? kScale : 1;
    for (const int64_t j : sample_of(sums.cols)) {
      const std::vector<double> terms = terms_at({machine, j, true}).values;
      const double squares =
          std::inner_product(terms.begin(), terms.end(), terms.begin(), static_cast<double>(terms.size()));
      expect(what, 0, j, got.at(0, j), sums.dtype, factor * std::reduce(terms.begin(), terms.end()),
             4 * kArithmeticError * std::sqrt(squares) * factor);
    }
  }

  void check() const {
    const double amax = std::max(check_data(Direction::Rowwise), check_data(Direction::Columnwise));
    if (o.out.amax != nullptr) check_amax(amax);
    if (!o.dgamma.present())
      return check_sums("dbias", o.dbias, [&](const Line& at) { return p.expected(at, o); });
    check_sums("dbeta", o.dbias, [&](const Line& at) { return at(o.grad); });
    const Dense mu = Line{machine, 0}(o.mu), rsigma = Line{machine, 0}(o.rsigma);
    check_sums("dgamma", o.dgamma, [&](const Line& at) {
      const Dense x = at(o.x), dz = at(o.grad);
      return reference::tabulate(x.rows, 1, [&](int64_t i, int64_t) {
        return (x.at(i, 0) - (mu.cols > 0 ? mu.at(0, i) : 0)) * rsigma.at(0, i) * dz.at(i, 0);
      });
    });
  }
};

void set_last_element(const View& view, double value) {
  if (!view.present()) return;
  std::array<std::byte, sizeof(float)> code{};
  reference::store(code.data(), view.dtype, 0, value);
  support::copy_bytes(view.columns((view.rows - 1) * view.row_stride + view.cols - 1, 0).data, code.data(),
                      size_of(view.dtype), view.device);
}

}  // namespace

void plant_outliers(const Problem& problem) {
  for (const Operands& o : problem.tensors) {
    // A padded matrix ends with padding.
    if (o.out.amax == nullptr || problem.test.is_routed()) continue;
    const View first_half = problem.test.is_gated() ? o.x.columns(0, o.x.cols / 2) : View{};
    for (const View& x : {o.x, first_half, o.grad}) set_last_element(x, kOutlier);
    set_last_element(o.gamma, kOutlierGamma);
  }
}

void check_outputs(Machine& machine, const Problem& problem, bool rounds_twice) {
  // MXFP8 rounds computed values to the input's dtype first, and so does a norm that adds in a second kernel.
  rounds_twice = rounds_twice || problem.test.scaling == Scaling::MXFP8 || problem.test.op == Op::NormThenAdd;
  for (const Operands& o : problem.tensors) Checker{machine, problem, o, rounds_twice}.check();
}

}  // namespace fuse8::cli
