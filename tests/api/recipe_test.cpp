// The steps between the casts, and the shapes of the scales.
#include <fmt/format.h>

#include <limits>

#include "harness/recipes.hpp"
#include "harness/sources.hpp"
#include "harness/target.hpp"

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

TEST(ScaleShapes, AreRefusedWhereTheirSizeWouldOverflow) {
  constexpr Index kHuge = Index{1} << 40;
  EXPECT_THROW(scale_shape(Scaling::MXFP8, Direction::Rowwise, kHuge, kHuge), ArgumentError);
  EXPECT_THROW(scale_shape(Scaling::Block1D, Direction::Rowwise, std::numeric_limits<Index>::max(), 0),
               ArgumentError);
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
        Arena arena(device());
        const Matrix& amax = arena.input("amax", DType::F32, {1, count}).set(awkward_amaxes());
        check_compute_scale(arena, amax, fp8, rule);
      }
    }
  }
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
