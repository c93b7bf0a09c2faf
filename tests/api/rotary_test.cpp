// Rotary embedding against FP64 and against values worked out by hand.
#include "harness/rotary.hpp"

#include <gmock/gmock.h>

#include "harness/dense.hpp"
#include "harness/target.hpp"

namespace fuse8::test {
namespace {

using ::testing::DoubleNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;
using ::testing::ThrowsMessage;

class Rotary : public OnTarget {
 protected:
  static void run(const TestRotary::Call& call) {
    call.launch({});
    call.check();
  }

  // One head of q, with a row of the tables for each token.
  static std::vector<double> rotated(Shape shape, const std::vector<double>& q,
                                     const std::vector<double>& angles) {
    Arena arena(device());
    std::vector<double> cos, sin;
    for (const double angle : angles) {
      cos.push_back(std::cos(angle));
      sin.push_back(std::sin(angle));
    }
    const Shape table{shape.rows, std::ssize(angles) / shape.rows};
    const Matrix& out = arena.output("q", DType::F32, shape);
    rotary_forward({.heads = {static_cast<int>(shape.cols), 1},
                    .rotation = {2 * static_cast<int>(table.cols), Pairing::Halves,
                                 arena.input("cos", DType::F32, table).set(cos).view(),
                                 arena.input("sin", DType::F32, table).set(sin).view()},
                    .x = arena.input("x", DType::F32, shape).set(q).view(),
                    .q = out.view()});
    return out.values();
  }
};
FUSE8_RUN_ON(Rotary, Target::Cpu, Target::Cuda);

TEST_P(Rotary, EachSequenceHasItsOwnPositions) {
  EXPECT_THAT(rotated({4, 2}, {1, 0}, {0, 1, 3, 0}),
              Pointwise(DoubleNear(1e-6), {1.0, 0.0, 0.540302, 0.841471, -0.989992, 0.141120, 1.0, 0.0}));
}

TEST_P(Rotary, PartOfAHeadTurns) {
  EXPECT_THAT(rotated({1, 8}, {1, 2, 3, 4, 5, 6, 7, 8}, {M_PI / 2, M_PI}),
              Pointwise(DoubleNear(1e-6), {-3.0, -2.0, 1.0, -4.0, 5.0, 6.0, 7.0, 8.0}));
}

TEST_P(Rotary, RandomCallsMatchFp64) {
  run_draws(250, [](Dice& dice) {
    RotarySpec spec{draw_rotate(dice),         0,
                    dice.between(1, 50),       dice.pick(kHighPrecision),
                    dice.pick(kHighPrecision), dice.pick(kHighPrecision)};
    spec.rows = spec.positions * dice.between(dice.one_in(20) ? 0 : 1, 3);
    const Trace trace(describe(spec));
    Arena arena(device(), {dice.pick({Layout{}, Layout{}, Layout{}, Layout{.offset = 1}, Layout{16, 16}})});
    const TestRotary rotary(arena, spec);
    run(rotary.forward());
    if (spec.step.heads.groups == 1) run(rotary.in_place());
    if (spec.step.norm != NormSpan::None) run(rotary.norm_backward());
    const std::vector<OutputSpec> outputs = every_output();
    check_quantize(arena, rotary.gradient(), outputs[dice.below(outputs.size())],
                   dice.one_in(3) ? std::optional(SumsSpec{}) : std::nullopt);
  });
}

// More rows than shares, the widest head and the widest span.
TEST_P(Rotary, LargeCallsMatchFp64) {
  for (const RotarySpec& spec :
       {RotarySpec{{.heads = {128, 16, 8, 8}, .width = 128, .norm = NormSpan::Head}, 900, 450},
        RotarySpec{{.heads = {512, 2, 1, 1}, .width = 512, .norm = NormSpan::Head}},
        RotarySpec{{.heads = {128, 64, 8, 8}, .width = 64, .norm = NormSpan::AllHeads}, 240}}) {
    const Trace trace(describe(spec));
    Arena arena(device());
    const TestRotary rotary(arena, spec);
    run(rotary.forward());
    run(rotary.norm_backward());
    arena.expect_intact();
  }
}

TEST_P(Rotary, AlignmentChangesNoBit) {
  for (const Pairing pairing : {Pairing::Halves, Pairing::Interleaved}) {
    expect_same_bits_in_any_layout(device(), [&](Arena& arena) {
      const TestRotary rotary(
          arena, {{.heads = {40, 3, 2, 1}, .width = 32, .pairing = pairing, .norm = NormSpan::Head}});
      rotary.forward().launch({});
      rotary.norm_backward().launch({});
      quantize(rotary.gradient().source, {.rowwise = arena.output("dx", DType::F32, {24, 240}).view()});
      return arena.snapshot();
    });
  }
}

TEST_P(Rotary, RefusesWhatDoesNotFit) {
  Arena arena(device());
  const View table = arena.input("table", DType::F32, {3, 4}).randomize(1).view();
  const View x = arena.input("x", DType::BF16, {6, 24}).randomize(2).view();
  const RotaryForward good{.heads = {8, 2, 1},
                           .rotation = {8, Pairing::Halves, table, table},
                           .x = x,
                           .q = arena.output("q", DType::BF16, {6, 16}).view(),
                           .k = arena.output("k", DType::BF16, {6, 8}).view()};
  const auto refuses = [&](const char* message, const std::function<void(RotaryForward&)>& spoil) {
    RotaryForward args = good;
    spoil(args);
    EXPECT_THAT([&] { rotary_forward(args); }, ThrowsMessage<ArgumentError>(HasSubstr(message)));
  };
  refuses("heads.size is 0", [](RotaryForward& args) { args.heads.size = 0; });
  refuses("x has 24 columns, but its heads need 32", [](RotaryForward& args) { args.heads.values = 1; });
  refuses("the rotated width is 7", [](RotaryForward& args) { args.rotation.width = 7; });
  refuses("cos has 4 columns, but it needs 3 or 6", [](RotaryForward& args) { args.rotation.width = 6; });
  refuses("divides the 4 tokens", [](RotaryForward& args) { args.x.rows = args.q.rows = args.k.rows = 4; });
  refuses("q_gamma is missing", [](RotaryForward& args) { args.norm.span = NormSpan::Head; });
  refuses("overlaps x", [&](RotaryForward& args) { args.k = x.columns(0, 8); });
  arena.expect_nothing_written();
}

}  // namespace
}  // namespace fuse8::test
