// Chains against FP64, and that nothing they remember can change a result.
#include <algorithm>
#include <cmath>

#include "harness/chains.hpp"
#include "harness/draws.hpp"
#include "harness/losses.hpp"
#include "harness/rotary.hpp"
#include "harness/target.hpp"

namespace fuse8::test {
namespace {

class Chains : public OnTarget {
 protected:
  static Recipe per_tensor(Recipe recipe) {
    recipe.emulate = every_recipe(device())[0].emulate;
    return recipe;
  }

  // A GPU's GEMM sums in less than FP32, which moves a few of the next operand's values by a whole FP8 step.
  static double tolerance() { return device().is_cuda() ? 0.12 : 0.01; }
};
FUSE8_RUN_ON(Chains, Target::Cpu, Target::Cuda);

constexpr double kInf = HUGE_VAL;

Index draw_width(Dice& dice) { return dice.one_in(2) ? dice.pick({16, 48, 128, 256}) : dice.between(8, 150); }

ChainSpec draw_chain(Dice& dice, Device device) {
  ChainSpec spec{.tokens = dice.one_in(20) ? 0 : draw_width(dice), .width = draw_width(dice)};
  spec.options.recipe = every_recipe(device)[dice.below(5)];
  spec.options.dtype = dice.pick(kHighPrecision);
  if (dice.one_in(4)) spec.options.input_dtype = dice.pick(kHighPrecision);
  spec.has_states = dice.one_in(2);
  spec.has_caches = dice.one_in(2);
  spec.has_addend = dice.one_in(3);
  spec.accumulates = dice.one_in(3);
  Index width = spec.width;
  // One linear step, so that no rounding to FP8 depends on another and the tolerance can be tight.
  const std::size_t count = 1 + dice.below(4), linear_at = dice.below(count + 1);
  for (std::size_t k = 0; k < count; ++k) {
    if (k == linear_at) {
      auto& linear = std::get<step::Linear>(spec.steps.emplace_back(
          step::Linear{{}, dice.one_in(2), dice.one_in(4), dice.pick({1.0F, 1.0F, -0.3F})}));
      linear.outputs.resize(linear.transposed ? 1 : 1 + dice.below(3));
      const bool in_blocks = dice.one_in(4);
      width = 0;
      for (Index& size : linear.outputs)
        width += size = in_blocks ? 128 : dice.one_in(3) ? spec.width : draw_width(dice);
    } else if (dice.one_in(3)) {
      const Norm kind = dice.pick({Norm::Layer, Norm::Rms});
      spec.steps.emplace_back(step::Norm{kind, 0.01F, kind == Norm::Layer && dice.one_in(2),
                                         dice.pick({GammaMode::Plain, GammaMode::ZeroCentered}),
                                         dice.one_in(3)});
    } else if (dice.one_in(2)) {
      const bool gated = width % 2 == 0 && width > 8 && dice.one_in(2);
      spec.steps.emplace_back(
          step::Activation{dice.pick({Activation::Gelu, Activation::Silu, Activation::Sigmoid}), gated});
      width /= gated ? 2 : 1;
    } else {
      spec.steps.emplace_back(step::Add{width == spec.width && dice.one_in(2)});
    }
  }
  const auto inputs = static_cast<int>(Chain(spec.width, spec.steps).inputs().size());
  for (int place = dice.one_in(2) ? 0 : inputs; place < inputs; ++place) {
    if (dice.one_in(2)) spec.options.frozen.push_back(place);
  }
  return spec;
}

bool is_f32(const ChainSpec& spec) {
  return spec.options.dtype == DType::F32 && spec.options.input_dtype.value_or(DType::F32) == DType::F32;
}

bool rounds_twice(const ChainSpec& spec, Device device) {
  return spec.steps.size() > 1 && (device.is_cuda() || !is_f32(spec));
}

TEST_P(Chains, RandomOnesMatchFp64) {
  run_draws(300, [](Dice& dice) {
    const ChainSpec spec = draw_chain(dice, device());
    const Trace trace(describe(spec));
    Arena arena(device(),
                {dice.pick({Layout{}, Layout{}, Layout{.offset = 1}, Layout{.gap = 3}, Layout{16, 16}})});
    const TestChain chain(arena, spec);
    const Snapshot first = chain.run();
    EXPECT_LT(chain.error(), rounds_twice(spec, device()) ? 0.12 : 0.01);
    // Now with guesses that are right, and with weights in the caches.
    for (Matrix* grad : chain.input_grads) {
      if (grad != nullptr) grad->restore();
    }
    expect_same_bits(chain.run(), first);
    arena.expect_intact();
  });
}

TEST_P(Chains, AdaptersAndStoredWeightsMatchFp64) {
  run_draws(200, [](Dice& dice) {
    ChainSpec spec = draw_chain(dice, device());
    const bool stored = dice.one_in(2);
    if (stored) spec.options.recipe = every_recipe(device())[3];
    for (Step& step : spec.steps) {
      auto* const linear = std::get_if<step::Linear>(&step);
      if (linear == nullptr) continue;
      linear->stored = stored;
      linear->adapters.resize(stored && dice.one_in(2) ? 0 : linear->outputs.size());
      for (step::Adapter& adapter : linear->adapters)
        adapter = {dice.pick<Index>({0, 3, 16, 20}), dice.pick({0.25F, -0.1F}), dice.one_in(3)};
    }
    const Trace trace(describe(spec));
    Arena arena(device(), {dice.pick({Layout{}, Layout{}, Layout{.offset = 1}, Layout{.gap = 3}})});
    const TestChain chain(arena, spec);
    chain.forward();
    chain.backward();
    EXPECT_LT(chain.error(), rounds_twice(spec, device()) ? 0.12 : is_f32(spec) ? 0.01 : 0.03);
    arena.expect_intact();
  });
}

TEST_P(Chains, LastStepsMatchFp64) {
  run_draws(200, [](Dice& dice) {
    ChainSpec spec{.tokens = dice.one_in(20) ? 0 : dice.pick({5, 48, 131, 300}), .width = draw_width(dice)};
    spec.options = {every_recipe(device())[dice.below(5)], dice.pick(kHighPrecision)};
    spec.classes = draw_width(dice);
    const step::Rotate rotate = draw_rotate(dice);
    const Step last =
        dice.pick<Step>({rotate, step::Loss{draw_loss_options(dice)},
                         step::LinearLoss{spec.classes, dice.one_in(2), draw_loss_options(dice)}});
    const Index width = std::holds_alternative<step::Rotate>(last) ? rotate.heads.cols()
                        : std::holds_alternative<step::Loss>(last) ? spec.classes
                                                                   : spec.width;
    const bool has_linear = width < 600 && dice.one_in(2);
    spec.width = has_linear ? spec.width : width;
    if (has_linear) spec.steps.emplace_back(step::Linear{{width}, dice.one_in(2)});
    spec.steps.push_back(last);
    for (int place = 0; place < std::ssize(Chain(spec.width, spec.steps).inputs()); ++place) {
      if (dice.one_in(5)) spec.options.frozen.push_back(place);
    }
    const Trace trace(describe(spec) + ", " + describe(RotarySpec{rotate}));
    Arena arena(device(), {dice.pick({Layout{}, Layout{}, Layout{.offset = 1}, Layout{16, 16}})});
    const TestChain chain(arena, spec);
    const Snapshot first = chain.run();
    EXPECT_LT(chain.error(), has_linear ? 0.12 : spec.options.dtype == DType::F32 ? 1e-4 : 0.03);
    chain.backward();
    expect_same_bits(chain.results(), first);
    arena.expect_intact();
  });
}

TEST_P(Chains, BackwardUsesItsOwnForwardsWeightsWhateverTheCacheHolds) {
  for (const Recipe& recipe : every_recipe(device())) {
    ChainSpec spec = gated_block(recipe);
    spec.has_states = spec.has_caches = true;
    Arena arena(device());
    const TestChain chain(arena, spec), other(arena, spec);
    const Snapshot wanted = chain.run();
    other.inputs[3]->randomize(77);
    ChainForward between = other.args.forward;
    between.states = chain.states;
    chain.forward();
    chain.chain.forward(between, {.workspace = other.workspace});
    chain.backward();
    expect_same_bits(chain.results(), wanted);
    expect_same_bits(chain.run(), wanted);
  }
}

TEST_P(Chains, ABlockMatchesFp64AtAnyTokenCount) {
  for (const Recipe& recipe : every_recipe(device())) {
    for (const Index tokens : {0, 3, 128, 131}) {
      ChainSpec spec = gated_block(recipe);
      spec.tokens = tokens;
      const Trace trace(describe(spec));
      Arena arena(device());
      const TestChain chain(arena, spec);
      const Snapshot first = chain.run();
      EXPECT_LT(chain.error(), tolerance());
      chain.backward();
      expect_same_bits(chain.results(), first);
      arena.expect_intact();
    }
  }
}

TEST_P(Chains, NoGuessChangesASpeculativeResult) {
  ChainSpec spec = gated_block(per_tensor(Recipe::speculative()));
  Arena arena(device());
  const Snapshot wanted = TestChain(arena, spec).run();
  spec.has_states = true;
  const TestChain chain(arena, spec);
  expect_same_bits(chain.run(), wanted);
  const std::vector<double> right = chain.scales[1]->values();
  EXPECT_EQ(std::fmod(std::log2(right[2]), 4), 0) << "a gradient's scale moves in steps of 2^4";
  for (const double guess :
       {0.0, -4.0, 1e-40, 1e30, kInf, std::nan(""), 2 * right[0], right[0] / 2, right[1]}) {
    for (Matrix* scales : chain.scales) scales->set({guess});
    expect_same_bits(chain.run(), wanted);
    EXPECT_EQ(chain.scales[1]->values(), right);
  }
}

TEST_P(Chains, ADelayedScaleIsUsedOnlyIfItFits) {
  Arena arena(device());
  const TestChain chain(
      arena,
      {1, 2, {step::Linear{{1}}}, {.recipe = per_tensor(Recipe::delayed()), .dtype = DType::F32}, true});
  chain.inputs[0]->set({7, 0});
  chain.inputs[1]->set({1, 0});
  // Under its own scale of 64 the input is exact. Under 60 it is 420, which rounds to 416.
  for (const auto& [guess, y] :
       {std::pair{60.0, 416.0 / 60}, {7.5, 416.0 / 60}, {3.75, 7}, {120, 7}, {1, 7}, {kInf, 7}}) {
    chain.scales[0]->set({guess, 448, 1});
    chain.forward();
    EXPECT_NEAR(chain.outputs[0]->values()[0], y, 1e-3) << "with the guess " << guess;
    EXPECT_EQ(chain.scales[0]->values()[0], guess);
  }
  chain.output_grads[0]->set({-3});
  chain.amaxes[0]->set({0, 2, 0});
  chain.backward();
  EXPECT_EQ(chain.amaxes[0]->values(), (std::vector<double>{7, 2, 3}));
}

TEST_P(Chains, WeightsThatGrowBeforeBackwardDoNotClip) {
  for (const Recipe& recipe : every_recipe(device())) {
    Arena arena(device());
    const TestChain chain(arena, {.steps = {step::Linear{{32}}}, .options = {recipe, DType::F32}});
    chain.forward();
    chain.inputs[1]->randomize(7, {.spread = 100});
    chain.backward();
    const Snapshot late{chain.input_grads[0]->save()};
    chain.forward();
    chain.backward();
    expect_same_bits(late, {chain.input_grads[0]->save()});
  }
}

TEST_P(Chains, ACacheNoticesOneChangedWeight) {
  for (const Recipe& recipe : every_recipe(device())) {
    ChainSpec spec = gated_block(recipe);
    Arena arena(device());
    const TestChain plain(arena, spec);
    spec.has_states = spec.has_caches = true;
    const TestChain cached(arena, spec);
    expect_same_bits(cached.run(), plain.run());
    for (const TestChain* chain : {&plain, &cached}) chain->inputs[4]->set_element(39, 47, 5);
    expect_same_bits(cached.run(), plain.run());

    // While the weights stay, the kept copy is what counts.
    const std::size_t size = cached.chain.weight_cache_size(1);
    fill_bytes(static_cast<char*>(cached.states[1].weight_cache) + 256, 0, size - 256, device());
    EXPECT_NE(cached.run()[0].codes, plain.run()[0].codes);
  }
}

TEST_P(Chains, OverflowShows) {
  const auto is_finite = [](const Matrix* matrix) {
    return std::ranges::all_of(matrix->values(), [](double value) { return std::isfinite(value); });
  };
  for (const Recipe& recipe : every_recipe(device())) {
    for (const double bad : {kInf, std::nan("")}) {
      for (const int where : {0, 1, 2}) {
        Arena arena(device());
        const TestChain chain(
            arena, {.steps = {step::Linear{{32}}, step::Activation{Activation::Relu}, step::Linear{{32}}},
                    .options = {recipe, DType::F32}});
        const Trace trace(describe(chain.spec) + " in tensor " + std::to_string(where));
        (where == 2 ? chain.output_grads[0] : chain.inputs[where])->set_element(5, 6, bad);
        chain.forward();
        chain.backward();
        EXPECT_EQ(is_finite(chain.outputs[0]), where == 2);
        EXPECT_FALSE(is_finite(chain.input_grads[2]));
      }
    }
  }
}

TEST_P(Chains, AGraphReplaysWithNewValues) {
  if (!device().is_cuda()) GTEST_SKIP() << "graphs need a GPU";
  for (const Recipe& recipe : every_recipe(device())) {
    ChainSpec spec = gated_block(recipe);
    spec.has_states = spec.has_caches = true;
    Arena arena(device());
    const TestChain chain(arena, spec);
    const Stream stream = make_stream(device());
    const auto replay = capture(stream, [&] {
      chain.forward(stream.get());
      chain.backward(stream.get());
    });
    for (const float spread : {1.0F, 100.0F}) {
      chain.inputs[3]->randomize(9, {.spread = spread});
      support::synchronize(device());
      replay();
      const Snapshot replayed = chain.results();
      expect_same_bits(replayed, chain.run());
    }
  }
}

TEST(ChainPlans, SaveLittleAndInProportion) {
  const std::vector<Step> mlp{step::Norm{.kind = Norm::Rms}, step::Linear{{512}}, step::Activation{},
                              step::Linear{{128}}};
  const Chain chain(128, mlp);
  // rsigma, the activation's input in BF16, and its output in FP8.
  EXPECT_EQ(chain.saved_size(1280) - chain.saved_size(0), 1280 * (4 + 2 * 512 + 512));
  EXPECT_EQ(chain.saved_size(1153), chain.saved_size(1280));
  EXPECT_EQ(Chain(128, mlp, {.training = false}).saved_size(1280), 0);

  const Chain last_weight_alone(128, mlp, {.frozen = {0, 1, 2}});
  EXPECT_EQ(last_weight_alone.saved_size(128) - last_weight_alone.saved_size(0), 128 * 512);
  EXPECT_TRUE(std::ranges::none_of(last_weight_alone.inputs(), &ChainTensor::read_by_backward));

  // With adapters on stored weights: rsigma, the activation's input, and each x A^T.
  const auto adapted = [](Index size) {
    return step::Linear{.outputs = {size}, .stored = true, .adapters = {{16}}};
  };
  const Chain lora(128, {mlp[0], adapted(512), mlp[2], adapted(128)}, {Recipe::block()});
  EXPECT_EQ(lora.saved_size(128) - lora.saved_size(0), 128 * (4 + 2 * 512 + 2 * 2 * 16));
}

TEST(Formats, AreWhatScalingsStandFor) {
  for (const Scaling scaling :
       {Scaling::PerTensor, Scaling::Block1D, Scaling::Block2D, Scaling::MXFP8, Scaling::MXFP8_2D}) {
    EXPECT_EQ(scaling_of(format_of(scaling, DType::E5M2)), scaling);
  }
  EXPECT_EQ(format_of(Scaling::Current), format_of(Scaling::PerTensor));
  EXPECT_THROW(scaling_of({DType::E4M3, 1, 64}), ArgumentError);

  const float x[2] = {3, -6};
  float y[2] = {}, scale_inv[4] = {};
  std::uint8_t codes[2] = {};
  const Quantized q{format_of(Scaling::Block1D), {codes, DType::E4M3, 1, 2, {}}, {scale_inv, 1, 4}};
  quantize(Values{{x, DType::F32, 1, 2, {}}}, output_to(q));
  quantize(values_of(quantized_in(output_to(q), Direction::Rowwise)), {.rowwise = {y, DType::F32, 1, 2, {}}});
  EXPECT_EQ(codes[1], 0xFE);
  EXPECT_FLOAT_EQ(y[0], 3);
}

}  // namespace
}  // namespace fuse8::test
