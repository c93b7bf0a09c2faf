// The steps between the casts, and the shapes of the scales.
#include <fmt/format.h>

#include <algorithm>
#include <cfloat>
#include <limits>

#include "harness/sources.hpp"
#include "harness/target.hpp"
#include "support/reference.hpp"

namespace fuse8::test {
namespace {

class Recipe : public OnTarget {};
FUSE8_RUN_ON(Recipe, Target::Cpu, Target::Cuda);

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInf = std::numeric_limits<double>::infinity();

void expect_scale_shape(Scaling scaling, Direction direction, Shape wanted, Index element_bytes) {
  const Trace trace(name(scaling));
  const ScaleShape shape = scale_shape(scaling, direction, 130, 645);
  EXPECT_EQ(shape.rows, wanted.rows);
  EXPECT_EQ(shape.cols, wanted.cols);
  EXPECT_EQ(shape.bytes, wanted.size() * element_bytes);
}

TEST(ScaleShapes, AreThoseThatCublasLtReads) {
  for (const Scaling scaling : {Scaling::PerTensor, Scaling::Current, Scaling::FromAmax}) {
    expect_scale_shape(scaling, Direction::Rowwise, {1, 1}, 4);
    expect_scale_shape(scaling, Direction::Columnwise, {1, 1}, 4);
  }
  expect_scale_shape(Scaling::Block1D, Direction::Rowwise, {6, 132}, 4);
  expect_scale_shape(Scaling::Block1D, Direction::Columnwise, {2, 648}, 4);
  expect_scale_shape(Scaling::Block2D, Direction::Rowwise, {2, 8}, 4);
  expect_scale_shape(Scaling::Block2D, Direction::Columnwise, {6, 4}, 4);
  for (const Scaling scaling : {Scaling::MXFP8, Scaling::MXFP8_2D}) {
    expect_scale_shape(scaling, Direction::Rowwise, {256, 24}, 1);
    expect_scale_shape(scaling, Direction::Columnwise, {8, 768}, 1);
  }
}

TEST_P(Recipe, AmaxThenFromAmaxEqualsCurrent) {
  for (const SourceSpec& spec : every_kind()) {
    for (const Shape shape : {Shape{144, 272}, Shape{131, 141}, Shape{0, 16}}) {
      const Trace trace(describe(spec) + " " + describe(shape));
      Arena arena(device());
      const TestSource source = make_source(arena, spec, shape);
      const TestOutput at_once(arena, {.scaling = Scaling::Current, .amax = 1e9F}, source.expected.shape);
      const TestOutput in_phases(arena, {.scaling = Scaling::FromAmax, .amax = 1e9F}, source.expected.shape);
      quantize(source.source, at_once.get());
      compute_amax(source.source, in_phases.get().amax);
      quantize(source.source, in_phases.get());
      at_once.check(source.expected);
      expect_same_bits(in_phases.snapshot(), at_once.snapshot());
      arena.expect_intact();
    }
  }
}

const std::vector<double>& awkward_amaxes() {
  static const std::vector<double> amaxes = {0,     1,     3,    448,  0.1,  1e-3, 1e-36,
                                             1e-38, 1e-44, 3e38, kInf, kNan, 7e4};
  return amaxes;
}

constexpr ScaleRule kRules[] = {{false, 0.0F}, {true, 0.0F}, {false, 0.01F}, {true, 5.0F}};

TEST_P(Recipe, FromAwkwardAmaxes) {
  Arena arena(device());
  const TestSource source = make_source(arena, {}, {5, 24});
  for (const double amax : awkward_amaxes()) {
    for (const ScaleRule rule : kRules) {
      const Trace trace(fmt::format("amax {}, floor {}", amax, rule.amax_epsilon));
      check_quantize(device(), source,
                     {.scaling = Scaling::FromAmax, .rule = rule, .amax = static_cast<float>(amax)});
    }
  }
}

TEST_P(Recipe, ComputeScale) {
  for (const Index count : {0, 1, 13, 1031}) {
    for (const DType fp8 : kFp8) {
      for (const ScaleRule rule : kRules) {
        const Trace trace(fmt::format("{} {} scales, floor {}, power of two {}", count, name(fp8),
                                      rule.amax_epsilon, rule.power_of_two));
        Arena arena(device());
        const Matrix& amax = arena.input("amax", DType::F32, {1, count}).set(awkward_amaxes());
        const Matrix& scale = arena.output("scale", DType::F32, {1, count});
        compute_scale({amax.view(), scale.view(), fp8, rule});

        Expected expected = exactly(amax);
        for (Approx& entry : expected.values) {
          entry.value = reference::scale_from_amax(static_cast<float>(entry.value), fp8, rule, FLT_MAX);
        }
        expect_values(scale, expected);
        arena.expect_intact();
      }
    }
  }
}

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
    if (next.value > FLT_MAX) next = {FLT_MAX};
  }
  return expected;
}

Snapshot check_update(Arena& arena, Shape shape, DelayedUpdate args, bool in_place) {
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
  update_delayed_scales(args);
  expect_values(new_history, rolled(history));
  expect_values(new_scale, next_scales(history, scale, args));
  arena.expect_intact();
  return arena.snapshot();
}

TEST_P(Recipe, UpdateDelayedScales) {
  const DelayedUpdate variants[] = {{.choice = AmaxChoice::Max},
                                    {.fp8 = DType::E5M2, .margin = 2},
                                    {.choice = AmaxChoice::MostRecent, .margin = 0.5F}};
  for (const Shape shape : {Shape{1, 7}, Shape{2, 7}, Shape{3, 1}, Shape{4, 0}, Shape{16, 300},
                            Shape{1024, 33}, Shape{2051, 6}}) {
    for (const DelayedUpdate& args : variants) {
      for (const bool in_place : {false, true}) {
        Arena arena(device());
        check_update(arena, shape, args, in_place);
      }
    }
  }
}

TEST_P(Recipe, UpdateAtAnyOffsetAndStride) {
  expect_same_bits_in_any_layout(device(), [](Arena& arena) {
    return check_update(arena, {16, 40}, {}, false);
  });
}

}  // namespace
}  // namespace fuse8::test
