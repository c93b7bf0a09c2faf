#include "harness/recipes.hpp"

#include <fmt/format.h>

#include <cfloat>
#include <limits>

#include "harness/expected.hpp"
#include "support/reference.hpp"

namespace fuse8::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInf = std::numeric_limits<double>::infinity();

// Column 0 is idle, 1 has only NaN, 2 has Inf, 3 has an amax whose scale overflows, 4 has one NaN among
// numbers, and 5 is idle with an infinite scale.
void add_awkward_columns(Matrix& history, Matrix& scale) {
  const Shape shape = history.shape();
  std::vector<double> values = history.initial();
  for (Index i = 0; i < shape.rows; ++i) {
    double* const row = &values[i * shape.cols];
    row[0] = 0;
    row[1] = kNan;
    row[3] = 1e-40;
    row[5] = 0;
  }
  values[2] = kInf;
  values[4] = kNan;
  history.set(values);
  scale.set_element(0, 5, kInf);
}

Expected rolled(const Matrix& history) {
  const auto [length, count] = history.shape();
  const std::vector<double> old = history.initial();
  Expected expected = exactly(history);
  for (Index k = 0; k < length * count; ++k) {
    expected.values[k].value = k < count ? 0 : old[(k + count) % (length * count)];
  }
  return expected;
}

Expected next_scales(const Matrix& history, const Matrix& scale, const DelayedUpdate& args) {
  const Index count = history.shape().cols;
  const Index length = args.choice == AmaxChoice::Max ? history.shape().rows : 1;
  const std::vector<double> old = history.initial();
  const double target = reference::largest(args.fp8) * std::exp2(-double{args.margin});
  const bool whole_margin = args.margin == std::round(args.margin);
  Expected expected{scale.shape(), Origin::Other, DType::F32, exactly(scale).values};
  for (Index j = 0; j < count; ++j) {
    double amax = 0;
    for (Index i = 0; i < length; ++i) amax = std::fmax(amax, old[i * count + j]);
    Approx& next = expected.values[j];
    if (amax > 0 && std::isfinite(amax))
      next = {target / amax, whole_margin ? 0 : 4 * kRounding * target / amax};
    if (std::fabs(next.value) > FLT_MAX) next = {FLT_MAX};
  }
  return expected;
}

}  // namespace

void check_compute_scale(Arena& arena, const Matrix& amax, DType fp8, ScaleRule rule, Context context) {
  const Index count = amax.shape().cols;
  const Trace trace(fmt::format("{} {} scales, floor {}, power of two {}", count, name(fp8),
                                rule.amax_epsilon, rule.power_of_two));
  const Matrix& scale = arena.output("scale", DType::F32, {1, count});
  compute_scale({amax.view(), scale.view(), fp8, rule}, context);

  Expected expected = exactly(amax);
  for (Approx& entry : expected.values) {
    entry.value = reference::scale_from_amax(static_cast<float>(entry.value), fp8, rule, FLT_MAX);
  }
  expect_values(scale, expected);
  arena.expect_intact();
}

Snapshot check_update(Arena& arena, Shape shape, DelayedUpdate args, bool in_place, Context context) {
  const Trace trace(fmt::format("history {}, {}, choice {}, margin {}, in place {}", describe(shape),
                                name(args.fp8), static_cast<int>(args.choice), args.margin, in_place));
  Matrix& new_history = arena.output("new_history", DType::F32, shape);
  Matrix& new_scale = arena.output("new_scale", DType::F32, {1, shape.cols});
  Matrix& history = in_place ? new_history : arena.input("history", DType::F32, shape);
  Matrix& scale = in_place ? new_scale : arena.input("scale", DType::F32, {1, shape.cols});
  history.randomize(1, {.center = 8, .spread = 2});
  scale.randomize(2, {.center = 8, .spread = 2});
  if (shape.cols > 5) add_awkward_columns(history, scale);

  args.history = history.view();
  args.scale = scale.view();
  args.new_history = new_history.view();
  args.new_scale = new_scale.view();
  update_delayed_scales(args, context);
  expect_values(new_history, rolled(history));
  expect_values(new_scale, next_scales(history, scale, args));
  arena.expect_intact();
  return arena.snapshot();
}

}  // namespace fuse8::test
