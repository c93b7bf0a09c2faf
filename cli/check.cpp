#include "cli/check.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <string_view>
#include <vector>

#include "cli/expected.hpp"
#include "support/reference.hpp"

namespace fuse8::cli {
namespace {

using std::int64_t;

// FP32 arithmetic with fast exponentials, relative to an `Expected`'s size. It moves an FP8 result by one
// code only very near a rounding boundary.
constexpr double kArithmeticError = 1e-4;
// The rounding of a scale's inverse and of the product with the scale.
constexpr double kScalingError = 1e-6;

// No value made of normal inputs reaches the limit, and nearly all made of the outlier pass it.
constexpr double kOrdinaryLimit = 64;
constexpr double kOutlier = 96;
constexpr double kOutlierGamma = 4;

struct Interval {
  double low = 0;
  double high = 0;
};

// Whether `got` is the rounding of something within `slack` of `want`. NaN never is.
bool rounds_to(double got, DType dtype, double want, double slack) {
  if (is_fp8(dtype)) want = std::clamp(want, -reference::largest(dtype), reference::largest(dtype));
  return std::fabs(got - want) <= slack + reference::spacing(dtype, std::fabs(want) + slack) / 2;
}

[[noreturn]] void mismatch(std::string_view what, int64_t i, int64_t j, double got, double want) {
  throw Mismatch(fmt::format("{} at ({}, {}) is {:.7g}, not {:.7g}", what, i, j, got, want));
}

float read_float(const void* pointer, Device device) {
  float value = 0;
  support::copy_bytes(&value, pointer, sizeof value, device);
  return value;
}

void set_last_element(const View& view, double value) {
  if (!view.present()) return;
  std::array<std::byte, sizeof(float)> code{};
  reference::store(code.data(), view.dtype, 0, value);
  const int64_t last = (view.rows - 1) * view.row_stride + view.cols - 1;
  support::copy_bytes(static_cast<std::byte*>(view.data) + last * size_of(view.dtype), code.data(),
                      static_cast<std::size_t>(size_of(view.dtype)), view.device);
}

// One direction of an output, with its inverse scales on the host.
class Stored {
 public:
  Stored(const Output& out, Direction direction)
      : rowwise(direction == Direction::Rowwise),
        data(rowwise ? out.rowwise : out.columnwise),
        out_(out),
        direction_(direction),
        scales_(rowwise ? out.rowwise_scale_inv : out.columnwise_scale_inv) {
    if (scales_.data == nullptr) return;
    bytes_.resize(static_cast<std::size_t>(scales_.rows * scales_.cols) * (is_mx() ? 1 : sizeof(float)));
    support::copy_bytes(bytes_.data(), scales_.data, bytes_.size(), data.device);
  }

  [[nodiscard]] bool transposed() const { return !rowwise && !is_mx(); }

  // The extents of the values that share a block scale.
  [[nodiscard]] Shape block() const {
    const int64_t side = is_mx() ? 32 : 128;
    if (out_.scaling == Scaling::Block2D) return {side, side};
    return rowwise ? Shape{1, side} : Shape{side, 1};
  }

  [[nodiscard]] double scale_inv(int64_t i, int64_t j) const {
    if (bytes_.empty()) return 1;
    const auto offset = static_cast<std::size_t>(
        reference::scale_offset(out_.scaling, direction_, out_.swizzled, scales_, i, j));
    if (is_mx()) return reference::e8m0_value(bytes_[offset]);
    float value = 0;
    std::memcpy(&value, &bytes_[offset * sizeof value], sizeof value);
    return static_cast<double>(value);
  }

  // The inverse scale that the recipe derives from this amax.
  [[nodiscard]] double scale_inv_for(double amax, bool power_of_two) const {
    const auto rounded = static_cast<float>(amax);
    if (is_mx()) return reference::e8m0_value(reference::e8m0_from_amax(rounded, data.dtype));
    const float cap = std::numeric_limits<float>::max();
    return 1 / static_cast<double>(
                   reference::scale_from_amax(rounded, data.dtype, {.power_of_two = power_of_two}, cap));
  }

  bool rowwise;
  View data;

 private:
  [[nodiscard]] bool is_mx() const { return out_.scaling == Scaling::MXFP8; }

  Output out_;
  Direction direction_;
  Scales scales_;
  std::vector<std::uint8_t> bytes_;
};

class Checker {
 public:
  Checker(Machine& machine, const Case& c, const Operands& o, Leeway leeway)
      : machine_(machine), case_(c), o_(o), shape_(shape_of(o.out)), leeway_(leeway) {
    if (o.out.rowwise.present()) stored_.emplace_back(o.out, Direction::Rowwise);
    if (o.out.columnwise.present()) stored_.emplace_back(o.out, Direction::Columnwise);
  }

  void check(const std::vector<Patch>& patches) {
    for (const View* sums : {&o_.dbias, &o_.dgamma}) check_written(*sums);
    for (const Patch& patch : patches) {
      if (case_.op == Op::NormBackward) {
        check_norm_backward(patch);
      } else {
        check_patch(patch);
      }
    }
    if (o_.out.amax != nullptr) check_tensor_scale();
  }

 private:
  [[nodiscard]] double slack(const Expected& e) const {
    const double arithmetic = kArithmeticError * e.size;
    if (!leeway_.rounds_twice || e.size == 0) return arithmetic;
    return arithmetic + reference::spacing(o_.x.dtype, e.size + arithmetic) / 2;
  }

  // Widens `amax` to where the largest magnitude may lie, once `area` counts too.
  void widen(Interval& amax, const Grid<Expected>& want, const Patch& area) const {
    area.for_each([&](int64_t i, int64_t j) {
      const double error = slack(want(i, j));
      amax.low = std::max(amax.low, std::fabs(want(i, j).value) - error);
      amax.high = std::max(amax.high, std::fabs(want(i, j).value) + error);
    });
  }

  // Inputs of later steps come first, so that the message names the cause.
  void check_patch(const Patch& patch) {
    if (o_.sum.present()) check_residual_sum(patch);
    if (case_.op == Op::NormForward && patch.cols == shape_.cols) check_statistics(patch.row);
    const Grid<Expected> want = expected_values(machine_, case_, o_, patch);
    for (const Stored& stored : stored_) {
      if (case_.has_block_scales()) check_block_scales(stored, want);
      check_data(stored, want);
    }
    if (o_.out.amax != nullptr) widen(amax_, want, patch);
    if (case_.dbias && patch.rows == shape_.rows) {
      check_sums("dbias", o_.dbias, want, case_.op == Op::Transpose ? static_cast<double>(kScale) : 1.0);
    }
  }

  void check_norm_backward(const Patch& patch) {
    if (patch.cols == shape_.cols) check_data(stored_.front(), expected_values(machine_, case_, o_, patch));
    if (patch.rows != shape_.rows) return;
    check_sums("dgamma", o_.dgamma, expected_dgamma_terms(machine_, o_, patch), 1);
    if (o_.dbias.present()) check_sums("dbeta", o_.dbias, exact_values(machine_, o_.grad, patch), 1);
  }

  void check_data(const Stored& stored, const Grid<Expected>& want) {
    const bool transposed = stored.transposed();
    const Grid<double> got = fetch(machine_, stored.data, transposed ? want.patch.transposed() : want.patch);
    want.patch.for_each([&](int64_t i, int64_t j) {
      const double scale = 1 / stored.scale_inv(i, j);
      const double target = want(i, j).value * scale;
      const double value = transposed ? got(j, i) : got(i, j);
      if (!rounds_to(value, stored.data.dtype, target,
                     slack(want(i, j)) * scale + kScalingError * std::fabs(target))) {
        mismatch(stored.rowwise ? "rowwise data" : "columnwise data", i, j, value, target);
      }
    });
  }

  // The blocks that lie wholly within the patch.
  void check_block_scales(const Stored& stored, const Grid<Expected>& want) const {
    const Patch& patch = want.patch;
    const Shape block = stored.block();
    const auto round_up = [](int64_t n, int64_t step) { return (n + step - 1) / step * step; };
    for (int64_t i = round_up(patch.row, block.rows); i < patch.row + patch.rows; i += block.rows) {
      for (int64_t j = round_up(patch.col, block.cols); j < patch.col + patch.cols; j += block.cols) {
        const Patch area{i, std::min(block.rows, shape_.rows - i), j, std::min(block.cols, shape_.cols - j)};
        if (i + area.rows > patch.row + patch.rows || j + area.cols > patch.col + patch.cols) continue;
        Interval amax;
        widen(amax, want, area);
        check_block_scale(stored, i, j, amax);
      }
    }
  }

  void check_block_scale(const Stored& stored, int64_t i, int64_t j, Interval amax) const {
    const double got = stored.scale_inv(i, j);
    const double lowest = stored.scale_inv_for(amax.low, !leeway_.any_scale) * (1 - kScalingError);
    const double highest = stored.scale_inv_for(amax.high, true);
    // A block that may be all zeros may have that block's scale, which is out of order with the rest.
    const bool in_range = amax.low > 0 ? got >= lowest && got <= highest
                                       : got <= highest || got == stored.scale_inv_for(0, true);
    int exponent = 0;
    if (!in_range || (!leeway_.any_scale && std::frexp(got, &exponent) != 0.5)) {
      mismatch(stored.rowwise ? "rowwise scale_inv" : "columnwise scale_inv", i, j, got, highest);
    }
  }

  void check_tensor_scale() const {
    const auto amax = static_cast<double>(read_float(o_.out.amax, o_.x.device));
    const double highest = std::max(amax_.high, kOrdinaryLimit);
    if (std::isnan(amax) || amax < amax_.low || amax > highest) {
      throw Mismatch(fmt::format("amax is {:.7g}, not within [{:.7g}, {:.7g}]", amax, amax_.low, highest));
    }
    const Stored& stored = stored_.front();
    const double want = case_.scaling == Scaling::Current ? stored.scale_inv_for(amax, false)
                                                          : 1 / static_cast<double>(kScale);
    if (!rounds_to(stored.scale_inv(0, 0), DType::F32, want, kScalingError * want)) {
      mismatch("scale_inv", 0, 0, stored.scale_inv(0, 0), want);
    }
  }

  void check_residual_sum(const Patch& patch) {
    const Grid<Expected> want = expected_residual_sum(machine_, o_, patch);
    const Grid<double> got = fetch(machine_, o_.sum, patch);
    patch.for_each([&](int64_t i, int64_t j) {
      const double target = want(i, j).value;
      if (!rounds_to(got(i, j), o_.sum.dtype, target, kScalingError * std::fabs(target))) {
        mismatch("the residual sum", i, j, got(i, j), target);
      }
    });
  }

  void check_statistic(std::string_view what, const View& vector, int64_t row, const Expected& want) {
    const double got = fetch(machine_, vector, {0, 1, row, 1}).cells.front();
    if (!rounds_to(got, vector.dtype, want.value, kArithmeticError * want.size)) {
      mismatch(what, 0, row, got, want.value);
    }
  }

  void check_statistics(int64_t row) {
    const RowStatistics want = expected_statistics(machine_, case_, o_, row);
    if (o_.mu.present()) check_statistic("mu", o_.mu, row, want.mu);
    check_statistic("rsigma", o_.rsigma, row, want.rsigma);
  }

  // The terms have random signs, so their errors add in quadrature. A worst-case bound would hide a lost row.
  void check_sums(std::string_view what, const View& sums, const Grid<Expected>& terms, double factor) {
    const Patch& patch = terms.patch;
    const Grid<double> got = fetch(machine_, sums, patch.per_column());
    for (int64_t j = patch.col; j < patch.col + patch.cols; ++j) {
      double sum = 0;
      double squares = 0;
      for (int64_t i = 0; i < patch.rows; ++i) {
        const double size = std::max(terms(i, j).size, std::fabs(terms(i, j).value));
        sum += terms(i, j).value;
        squares += size * size;
      }
      const double error = 2 * kArithmeticError * std::sqrt(squares) * factor;
      if (!rounds_to(got(0, j), sums.dtype, sum * factor, error))
        mismatch(what, 0, j, got(0, j), sum * factor);
    }
  }

  // Outputs start as NaN, so this finds any column that was skipped.
  void check_written(const View& sums) {
    if (!sums.present()) return;
    const Grid<double> got = fetch(machine_, sums, {0, 1, 0, sums.cols});
    for (int64_t j = 0; j < sums.cols; ++j) {
      if (std::isnan(got(0, j))) throw Mismatch(fmt::format("the sum of column {} is NaN or unwritten", j));
    }
  }

  Machine& machine_;
  const Case& case_;
  const Operands& o_;
  Shape shape_;
  Leeway leeway_;
  std::vector<Stored> stored_;
  Interval amax_;
};

}  // namespace

void plant_outliers(const Case& c, const BufferSet& set) {
  for (const Operands& o : set.tensors) {
    if (o.out.amax == nullptr) continue;
    set_last_element(o.x, kOutlier);
    if (c.is_gated()) set_last_element(o.a(), kOutlier);
    set_last_element(o.grad, kOutlier);
    set_last_element(o.gamma, kOutlierGamma);
  }
}

void check_outputs(Machine& machine, const Case& c, const BufferSet& set, Leeway leeway) {
  // MXFP8 rounds computed values to the input's dtype first.
  // So does a norm that adds in a second kernel.
  if (c.scaling == Scaling::MXFP8 || c.op == Op::NormThenAdd) leeway.rounds_twice = true;
  for (const Operands& o : set.tensors) {
    const Shape shape = shape_of(o.out);
    // Many tensors share one budget.
    const bool last = &o == &set.tensors.back();
    Checker(machine, c, o, leeway)
        .check(last ? choose_patches(c, shape) : std::vector<Patch>{last_tile(c, shape)});
  }
}

}  // namespace fuse8::cli
