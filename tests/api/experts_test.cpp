// A chain's experts against FP64, and under any routing.
#include <algorithm>
#include <cmath>

#include "harness/chains.hpp"
#include "harness/draws.hpp"
#include "harness/target.hpp"

namespace fuse8::test {
namespace {

class Experts : public OnTarget {
 protected:
  static ChainSpec mlp(const Recipe& recipe) {
    return {.tokens = 150, .steps = {step::Experts{{4, 2, true}, 40}}, .options = {recipe, DType::BF16}};
  }

  // One layer on ones, whose expert e has weights of `factor` to the e. Rows after the counts are no
  // expert's.
  static void run_on_ones(const TestChain& chain, const std::vector<Index>& counts, double factor) {
    Codes indices;
    std::vector<double> weights, x;
    for (std::size_t e = 0; e < counts.size(); ++e) {
      indices.insert(indices.end(), counts[e], e);
      weights.insert(weights.end(), chain.inputs[2]->shape().size() / counts.size(), std::pow(factor, e));
    }
    x.resize(indices.size() * chain.spec.width, 1);
    x.resize(chain.inputs[0]->shape().size(), std::nan(""));
    indices.resize(chain.spec.tokens, counts.size());
    chain.inputs[0]->set(x);
    chain.inputs[1]->set_codes(indices);
    chain.inputs[2]->set(weights);
    chain.output_grads[0]->set({1});
    chain.forward();
    chain.backward();
  }

  // The matrix has runs of so many rows of one value.
  static void expect_runs(const Matrix& x, const std::vector<std::pair<Index, double>>& runs) {
    std::vector<double> wanted;
    for (const auto& [rows, value] : runs) wanted.insert(wanted.end(), rows * x.shape().cols, value);
    EXPECT_EQ(x.values(), wanted) << x.label();
  }
};
FUSE8_RUN_ON(Experts, Target::Cpu, Target::Cuda);

TEST_P(Experts, RandomOnesMatchFp64) {
  run_draws(200, [](Dice& dice) {
    const auto width = [&] { return dice.one_in(3) ? dice.between(4, 140) : dice.pick({16, 48, 136}); };
    const step::Mixture mixture{dice.pick({1, 3, 5}), dice.pick({1, 2, 3}), dice.one_in(2), dice.one_in(2)};
    ChainSpec spec{.tokens = dice.pick({0, 1, 40, 131, 131}), .width = width()};
    spec.options = {recipes_of_experts(device())[dice.below(4)], dice.pick(kHighPrecision)};
    if (dice.one_in(4)) spec.options.input_dtype = dice.pick(kHighPrecision);
    spec.has_states = dice.one_in(2);
    spec.has_addend = dice.one_in(3);
    spec.accumulates = dice.one_in(3);
    spec.routing =
        dice.pick({Choices::Uneven, Choices::Uneven, Choices::Even, Choices::OneExpert, Choices::NoExpert});
    const bool is_whole = dice.one_in(2), combines = dice.one_in(2), has_norm = dice.one_in(5);
    if (has_norm) spec.steps.emplace_back(step::Norm{Norm::Rms});
    if (is_whole) {
      spec.steps.emplace_back(step::Experts{
          mixture, width(), dice.pick({Activation::Silu, Activation::ExactGelu, Activation::Sigmoid}),
          dice.pick({Gate::None, Gate::Halves, Gate::Interleaved})});
      // Their results would overflow F16.
      if (spec.options.dtype == DType::F16 || spec.options.input_dtype == DType::F16)
        spec.options = {spec.options.recipe};
    } else {
      spec.steps.emplace_back(step::ExpertLinear{mixture, width(), combines});
      spec.width *= combines ? mixture.top_k : 1;
    }
    if (dice.one_in(3)) spec.steps.emplace_back(step::Add{is_whole});
    const auto inputs = static_cast<int>(Chain(spec.width, spec.steps).inputs().size());
    for (int place = dice.one_in(2) ? 0 : inputs; place < inputs; ++place) {
      if (dice.one_in(2)) spec.options.frozen.push_back(place);
    }
    const Trace trace(describe(spec));
    Arena arena(device(),
                {dice.pick({Layout{}, Layout{}, Layout{.offset = 1}, Layout{.gap = 3}, Layout{16, 16}})});
    const TestChain chain(arena, spec);
    const Snapshot first = chain.run();
    // A last bit of one GEMM can move a few of the next operand's values by a whole FP8 step.
    EXPECT_LT(chain.error(), !is_whole && !has_norm ? 0.01 : device().is_cuda() ? 0.12 : 0.03);
    for (Matrix* grad : chain.input_grads) {
      if (grad != nullptr) grad->restore();
    }
    expect_same_bits(chain.run(), first);
    arena.expect_intact();
  });
}

// Extents of whole blocks are read where they lie, and the others have short blocks within the stack.
TEST_P(Experts, StoredOnesMatchFp64) {
  run_draws(60, [](Dice& dice) {
    const auto width = [&] { return dice.pick({5, 48, 128, 136, 256}); };
    const step::Mixture mixture{dice.pick({1, 3}), dice.pick({1, 2}), dice.one_in(2), dice.one_in(2)};
    ChainSpec spec{.tokens = dice.pick({0, 1, 40, 131}), .width = width()};
    spec.options = {recipes_of_experts(device())[2]};
    const bool is_whole = dice.one_in(2), combines = dice.one_in(2);
    spec.steps = {is_whole ? Step{step::Experts{.mixture = mixture, .ffn = width(), .stored = true}}
                           : Step{step::ExpertLinear{mixture, width(), combines, true}}};
    spec.width *= !is_whole && combines ? mixture.top_k : 1;
    const Trace trace(describe(spec));
    Arena arena(device(), {dice.pick({Layout{}, Layout{}, Layout{.offset = 1}, Layout{.gap = 3}})});
    const TestChain chain(arena, spec);
    chain.forward();
    chain.backward();
    EXPECT_LT(chain.error(), !is_whole ? 0.01 : device().is_cuda() ? 0.12 : 0.03);
    arena.expect_intact();
  });
}

TEST_P(Experts, RaggedCountsAreExact) {
  for (const Recipe& recipe : recipes_of_experts(device())) {
    Arena arena(device());
    const TestChain chain(arena, {64, 24, {step::ExpertLinear{{4}, 40}}, {recipe, DType::F32}});
    run_on_ones(chain, {44, 0, 1, 19}, 2);
    expect_runs(*chain.outputs[0], {{44, 24}, {1, 96}, {19, 192}});
    expect_runs(*chain.input_grads[2], {{40, 44}, {40, 0}, {40, 1}, {40, 19}});
  }
}

TEST_P(Experts, RowsOfNoExpertAreNotRead) {
  for (const Recipe& recipe : recipes_of_experts(device())) {
    Arena arena(device());
    const TestChain chain(arena, {12, 32, {step::ExpertLinear{{2}, 16}}, {recipe, DType::F32}});
    run_on_ones(chain, {3, 5}, 1);
    expect_runs(*chain.outputs[0], {{8, 32}, {4, 0}});
    expect_runs(*chain.input_grads[2], {{16, 3}, {16, 5}});
  }
}

TEST_P(Experts, NoScaleSpansTwoWeights) {
  for (const Recipe& recipe : recipes_of_experts(device())) {
    Arena arena(device());
    const TestChain chain(arena, {2, 32, {step::ExpertLinear{{2}, 8}}, {recipe, DType::F32}});
    run_on_ones(chain, {1, 1}, 0x1p-40);
    expect_runs(*chain.outputs[0], {{1, 32}, {1, 0x1p-35}});
    expect_runs(*chain.input_grads[0], {{1, 8}, {1, 0x1p-37}});
  }
}

// Many weights for few tokens, so that their gradients have room for the other matrices of backward.
TEST_P(Experts, TheGradientsMemoryServesAsWorkspace) {
  for (const Recipe& recipe : recipes_of_experts(device())) {
    ChainSpec spec{20, 640, {step::Experts{{2, 2}, 128}}, {recipe}};
    spec.routing = Choices::Even;
    Arena arena(device());
    const TestChain chain(arena, spec);
    const Snapshot wanted = chain.run();
    spec.accumulates = true;
    const TestChain adding(arena, spec);
    EXPECT_LT(chain.chain.workspace_size(chain.args), adding.chain.workspace_size(adding.args));
    for (const int weight : {3, 4}) adding.input_grads[weight]->set({0});
    expect_same_bits(adding.run(), wanted);
  }
}

TEST_P(Experts, NoGuessChangesAResult) {
  ChainSpec spec = mlp(recipes_of_experts(device())[0]);
  spec.routing = Choices::Even;
  Arena arena(device());
  const Snapshot wanted = TestChain(arena, spec).run();
  spec.has_states = true;
  const TestChain chain(arena, spec);
  expect_same_bits(chain.run(), wanted);
  const std::vector<double> right = chain.scales[1]->values();
  for (const double guess : {0.0, -4.0, 1e30, std::nan(""), 2 * right[4]}) {
    // One expert's alone, and then all.
    chain.scales[1]->set(right).set_element(0, 4, guess);
    expect_same_bits(chain.run(), wanted);
    EXPECT_EQ(chain.scales[1]->values(), right);
    for (Matrix* scales : chain.scales) scales->set({guess});
    expect_same_bits(chain.run(), wanted);
  }
}

TEST_P(Experts, OverflowShows) {
  const auto is_finite = [](const Matrix* matrix) {
    return std::ranges::all_of(matrix->values(), [](double value) { return std::isfinite(value); });
  };
  for (const Recipe& recipe : recipes_of_experts(device())) {
    for (const double bad : {HUGE_VAL, std::nan("")}) {
      for (const int where : {0, 3, 5, -1}) {
        ChainSpec spec = mlp(recipe);
        spec.routing = Choices::Even;
        std::get<step::Experts>(spec.steps[0]).f = Activation::Relu;
        Arena arena(device());
        const TestChain chain(arena, spec);
        (where < 0 ? chain.output_grads[0] : chain.inputs[where])->set_element(5, 6, bad);
        chain.forward();
        chain.backward();
        EXPECT_EQ(is_finite(chain.outputs[0]), where < 0) << where;
        EXPECT_FALSE(is_finite(chain.input_grads[3]) && is_finite(chain.input_grads[5])) << where;
      }
    }
  }
}

TEST_P(Experts, AGraphReplaysWithOtherRouting) {
  if (!device().is_cuda()) GTEST_SKIP() << "graphs need a GPU";
  for (const Recipe& recipe : recipes_of_experts(device())) {
    ChainSpec spec = mlp(recipe);
    spec.has_states = true;
    Arena arena(device());
    const TestChain chain(arena, spec);
    const Stream stream = make_stream(device());
    const auto replay = capture(stream, [&] {
      chain.forward(stream.get());
      chain.backward(stream.get());
    });
    for (const Choices choices : {Choices::Even, Choices::OneExpert, Choices::NoExpert, Choices::Uneven}) {
      set_indices(*chain.inputs[1], 4, choices);
      support::synchronize(device());
      replay();
      EXPECT_LT(chain.error(), 0.12);
      const Snapshot replayed = chain.results();
      expect_same_bits(replayed, chain.run());
    }
  }
}

}  // namespace
}  // namespace fuse8::test
