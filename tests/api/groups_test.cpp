// Groups, routing and grouped GEMMs against FP64.
#include "harness/groups.hpp"

#include <numeric>

#include "harness/dense.hpp"
#include "harness/draws.hpp"
#include "harness/rotary.hpp"
#include "harness/target.hpp"

namespace fuse8::test {
namespace {

class Grouped : public OnTarget {};
FUSE8_RUN_ON(Grouped, Target::Cpu, Target::Cuda);

Placement draw_placement(Dice& dice) {
  return {dice.pick({Layout{}, Layout{}, Layout{}, Layout{.offset = 1}, Layout{.gap = 3}, Layout{16, 16}})};
}

Context draw_context(Dice& dice) { return {.sm_budget = dice.one_in(5) ? 1 : 0}; }

Index draw_width(Dice& dice) { return dice.one_in(4) ? dice.between(1, 150) : dice.pick({8, 64, 136, 256}); }

std::vector<int> draw_counts(Dice& dice) {
  std::vector<int> counts(dice.between(1, 4));
  for (int& count : counts) count = dice.pick({0, 0, 1, 44, 128, 129, 300});
  return counts;
}

RoutingSpec draw_routing(Dice& dice) {
  return {dice.pick({0, 1, 77, 150}), dice.pick({1, 2, 5}), dice.pick({1, 3, 4}),
          dice.pick({Choices::Uneven, Choices::Uneven, Choices::Even, Choices::OneExpert, Choices::NoExpert}),
          dice.pick(kHighPrecision)};
}

TEST_P(Grouped, AnySourceGoesIntoAnyFormat) {
  const std::vector<SourceSpec> kinds = every_kind();
  const std::vector<OutputSpec> outputs = every_output();
  run_draws(150, [&](Dice& dice) {
    SourceSpec spec = kinds[dice.one_in(4) ? 0 : dice.below(kinds.size())];
    if (spec.kind != Kind::Dequantized) spec.dtype = dice.pick(kHighPrecision);
    spec.f = dice.pick(kActivations);
    const Trace trace(describe(spec));
    const std::vector<int> counts = draw_counts(dice);
    const int first = dice.pick({0, 0, 3});
    Arena arena(device(), draw_placement(dice));
    const Shape shape{std::accumulate(counts.begin(), counts.end(), first + dice.pick({0, 5})),
                      draw_width(dice)};
    check_quantize_groups(arena, make_source(arena, spec, shape), counts, first,
                          outputs[dice.below(outputs.size())], draw_context(dice));
  });
}

TEST_P(Grouped, ARotaryGradientKeepsItsPositions) {
  Arena arena(device());
  const TestRotary rotary(arena, {{{24, 3, 2, 1}, 16}, 130, 65});
  check_quantize_groups(arena, rotary.gradient(), {70, 0, 55}, 2, {});
}

TEST_P(Grouped, ManyGroupsAreFound) {
  std::vector<int> counts(300);
  for (const int group : {3, 127, 128, 255, 299}) counts[group] = 1 + group / 2;
  Arena arena(device());
  check_quantize_groups(arena, make_source(arena, {}, {420, 8}), counts, 0, {});
}

TEST_P(Grouped, BadOffsetsReachNoOtherMemory) {
  for (const std::vector<int>& counts :
       {std::vector{400, -400, 400, -400, 400}, {-7, 20}, {1 << 30, 1 << 30, 5}}) {
    Arena arena(device());
    const Groups groups = make_groups(arena, counts);
    const TestOutput out(arena, {}, {padded_rows(400, groups.count), 128});
    quantize_groups(make_source(arena, {}, {400, 128}).source, groups, out.get());
    const Quantized columns = quantized_in(out.get(), Direction::Columnwise);
    GroupedGemm args{groups, GroupedAlong::Depth, columns, columns,
                     arena.output("dw", DType::BF16, {Index{128} * groups.count, 128}).view()};
    args.emulate = !has_grouped_gemm({}, {}, device());
    grouped_gemm(args, {.workspace = arena.workspace(grouped_gemm_workspace_size(args))});
    arena.expect_intact();
  }
}

TEST_P(Grouped, RoutingIsAStableSort) {
  for (const RoutingSpec& spec :
       {RoutingSpec{0, 2, 3}, {1, 1, 1}, {1000, 8, 32}, {700, 3, 333}, {9001, 8, 5}, {5, 1, Groups::kMost}}) {
    for (const Choices choices : {Choices::Uneven, Choices::OneExpert, Choices::NoExpert}) {
      Arena arena(device(), {{.gap = spec.tokens % 2}});
      TestRouting(arena, {spec.tokens, spec.top_k, spec.experts, choices}, {.sm_budget = spec.top_k % 2})
          .check_tables();
    }
  }
}

TEST_P(Grouped, RoutedSourcesMatchFp64) {
  std::vector<OutputSpec> outputs = every_output();
  std::erase_if(outputs, [](const OutputSpec& spec) { return is_mx(spec.scaling); });
  run_draws(300, [&](Dice& dice) {
    Arena arena(device(), draw_placement(dice));
    const RoutedSpec spec{
        dice.pick({RoutedKind::Gathered, RoutedKind::Activation, RoutedKind::ActivationGrad}),
        dice.one_in(3) ? dice.pick(kHighPrecision) : DType::BF16,
        draw_width(dice),
        dice.one_in(2),
        dice.one_in(2),
        dice.pick(kActivations),
        dice.pick({Gate::None, Gate::Halves, Gate::Interleaved}),
        dice.one_in(2)};
    TestRouting(arena, draw_routing(dice), draw_context(dice))
        .check(spec, outputs[dice.below(outputs.size())]);
  });
}

// Too many tokens for L2, and a last strip that is narrower.
TEST_P(Grouped, AGatherInStripsMatchesFp64) {
  Arena arena(device());
  TestRouting(arena, {2000, 1, 2}).check({.dtype = DType::F32, .features = 1352}, {});
}

TEST_P(Grouped, CombineMatchesFp64) {
  run_draws(150, [&](Dice& dice) {
    Arena arena(device(), draw_placement(dice));
    const CombineSpec spec{dice.one_in(3) ? dice.pick(kHighPrecision) : DType::BF16,
                           dice.pick(kHighPrecision),
                           dice.one_in(10) ? 2888 : draw_width(dice),
                           dice.one_in(2),
                           dice.one_in(2),
                           dice.one_in(2),
                           dice.one_in(2)};
    TestRouting(arena, draw_routing(dice), draw_context(dice)).check(spec);
  });
}

TEST_P(Grouped, GemmsMatchFp64) {
  const Format rows = format_of(Scaling::Block1D), squares = format_of(Scaling::Block2D);
  const std::pair<Format, Format> formats[] = {
      {{}, {}}, {{DType::E5M2}, {}}, {{}, {DType::E5M2}}, {rows, rows}, {rows, squares}};
  run_draws(150, [&](Dice& dice) {
    const auto [a, b] = dice.pick(formats);
    Arena arena(device());
    check_grouped_gemm(
        arena,
        {draw_counts(dice), dice.pick({GroupedAlong::Rows, GroupedAlong::Depth}), a, b, draw_width(dice),
         dice.pick({8, 72, 136, 256, 264}), dice.one_in(2), dice.pick({0, 128, 256, 4096}), dice.one_in(6)},
        draw_context(dice));
  });
}

// Enough tiles for blocks to walk down several columns side by side, and more groups than a warp looks at.
TEST_P(Grouped, LargeGemmsMatchFp64) {
  std::vector<int> many(70);
  for (const int group : {1, 31, 32, 69}) many[group] = 100 + group;
  for (const GemmSpec& spec : {GemmSpec{{9000, 8900}, GroupedAlong::Rows, {}, {}, 16, 512, true, 4096},
                               {{100, 0}, GroupedAlong::Depth, {}, {}, 4400, 512, false, 4096},
                               {many, GroupedAlong::Rows},
                               {many, GroupedAlong::Depth, {}, {}, 24, 40, false, 128}}) {
    Arena arena(device());
    check_grouped_gemm(arena, spec);
  }
}

// Terms of one sign are the worst case, since the tensor cores truncate. docs/recipes.md has the figures.
TEST_P(Grouped, FastAccumulationEndsAtItsDepth) {
  constexpr int kTerms = 32768;
  constexpr Index kSide = 16;
  Dice dice(1, 0);
  Arena arena(device());
  const Matrix& x =
      arena.dense_input("x", DType::E4M3, {kSide, kTerms})
          .set(reference::tabulate(kSide, kTerms, [&](Index, Index) { return dice.between(0, 448); }).values);
  const Quantized operand{{}, x.view(), as_scales(arena.dense_input("scale", DType::F32, {}).set({1}))};
  const reference::Dense values = to_dense(x);
  const reference::Dense wanted = reference::tabulate(kSide, kSide, [&](Index i, Index j) {
    const double* const row = &values.values[i * kTerms];
    return std::inner_product(row, row + kTerms, &values.values[j * kTerms], 0.0);
  });
  for (const auto& [depth, most] : {std::pair{0, 0.004}, {512, 0.01}, {2048, 0.045}}) {
    const Matrix& out = arena.dense_output("out", DType::BF16, {kSide, kSide});
    GroupedGemm args{make_groups(arena, {kTerms}), GroupedAlong::Depth, operand, operand, out.view()};
    args.fast_accumulation_depth = depth;
    args.emulate = !has_grouped_gemm({}, {}, device());
    grouped_gemm(args, {.workspace = arena.workspace(grouped_gemm_workspace_size(args))});
    EXPECT_LT(distance(out, wanted), most) << "at a depth of " << depth;
  }
}

}  // namespace
}  // namespace fuse8::test
