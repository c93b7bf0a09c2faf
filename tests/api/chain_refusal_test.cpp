// A chain refuses a wrong plan or call with a message that says what to change, and writes nothing.
#include <gmock/gmock.h>

#include "harness/chains.hpp"
#include "harness/target.hpp"

namespace fuse8::test {
namespace {

template <class E = ArgumentError>
void expect_refusal(const std::string& message, const std::function<void()>& call) {
  EXPECT_THAT(call, ::testing::ThrowsMessage<E>(::testing::HasSubstr(message)));
}

TEST(ChainPlans, AreRefusedWithTheReason) {
  const auto refused = [](const std::string& message, const std::vector<Step>& steps,
                          const ChainOptions& options = {}) {
    expect_refusal(message, [&] { return Chain(7, steps, options); });
  };
  const step::Linear linear{{8}};
  refused("chain: steps is empty", {});
  refused("mine: step 0's input has 7 features, but a gated activation needs an even",
          {step::Activation{.gated = true}}, {.name = "mine"});
  refused("step 1's input has 8 features, but a skip needs the chain's 7", {linear, step::Add{.skip = true}});
  refused("step 0's outputs has 0 entries", {step::Linear{}});
  refused("step 0's outputs has -1, but no width", {step::Linear{{-1}}});
  refused("needs one for a transposed weight", {step::Linear{{8, 8}, false, true}});
  refused("stored is set and the recipe's weights are PerTensor",
          {step::Linear{.outputs = {8}, .stored = true}});
  refused("stored is set and the recipe's weights are PerTensor", {step::Experts{.ffn = 8, .stored = true}});
  refused("adapters has 1 entries, but it needs none or one for each of the 2",
          {step::Linear{.outputs = {8, 8}, .adapters = {{4}}}});
  refused("adapter 0 has rank -1", {step::Linear{.outputs = {8}, .adapters = {{-1}}}});
  refused("bias is set, but RMSNorm has none", {step::Norm{.kind = Norm::Rms, .bias = true}});
  refused("epsilon is -1", {step::Norm{.epsilon = -1}});
  refused("f is 9", {step::Activation{static_cast<Activation>(9)}});
  refused("dtype is E4M3, but it must be F32, F16 or BF16", {linear}, {.dtype = DType::E4M3});
  refused("frozen has 2, but the inputs are 0 to 1", {linear}, {.frozen = {2}});
  refused("a chain takes at most", std::vector<Step>(64, linear));
  refused("gradient has exponent_step 9", {linear}, {.recipe = {.gradient = {.exponent_step = 9}}});
  refused("weight is cast to BF16", {linear}, {.recipe = {.weight = {{DType::BF16}}}});
  refused("a GEMM needs blocks of one length", {linear},
          {.recipe = {.weight = {format_of(Scaling::Block2D)}}});
  refused("at most one E5M2", {linear}, {.recipe = {.input = {{DType::E5M2}}, .gradient = {{DType::E5M2}}}});
  refused("no GEMM reads", {linear}, {.recipe = {.input = {format_of(Scaling::MXFP8)}}});
  refused("only one scale for the tensor can be delayed", {linear},
          {.recipe = {.input = {format_of(Scaling::Block1D), 0, true}}});
  refused("experts is 0, but it must be from 1 to 4096", {step::Experts{{.experts = 0}, 8}});
  refused("top_k is 0", {step::ExpertLinear{{.top_k = 0}, 8}});
  refused("first weight takes 7 features to 0", {step::Experts{}});
  for (const Recipe& recipe : {Recipe::delayed(), Recipe::mxfp8()})
    refused("experts need current, speculative or block scaling", {step::Experts{{}, 8}}, {.recipe = recipe});
}

class ChainCalls : public OnTarget {
 protected:
  static void refused(const std::string& message, bool in_backward,
                      const std::function<void(TestChain&)>& spoil) {
    ChainSpec spec = gated_block(every_recipe(device())[0]);
    spec.options.frozen = {1};
    Arena arena(device());
    TestChain chain(arena, spec);
    spoil(chain);
    expect_refusal(message, [&] { in_backward ? chain.backward() : chain.forward(); });
    arena.expect_nothing_written();
  }
};
FUSE8_RUN_ON(ChainCalls, Target::Cpu, Target::Cuda);

TEST_P(ChainCalls, AreRefusedWithNothingWritten) {
  refused("inputs has 1 entries, but the chain needs 9", false,
          [](TestChain& c) { c.args.forward.inputs = c.args.forward.inputs.first(1); });
  refused("step 3's weight is [48, 31], but it must be [48, 32]", false,
          [](TestChain& c) { --c.input_views[7].cols; });
  refused("step 1's weight 1 is BF16, but it must be F32 like step 1's weight 0", false,
          [](TestChain& c) { c.input_views[4].dtype = DType::BF16; });
  refused("the output is F16, but the chain was planned for F32", false,
          [](TestChain& c) { c.output_views[0].dtype = DType::F16; });
  refused("overlaps the input", false, [](TestChain& c) { c.output_views[0] = c.inputs[0]->view(); });
  refused("saved has 16 bytes, but it needs", false, [](TestChain& c) { c.args.forward.saved.bytes = 16; });
  refused("workspace has 16 bytes, but it needs", true, [](TestChain& c) { c.workspace.bytes = 16; });
  refused("the input is missing; it must be [40, 48]", true, [](TestChain& c) { c.input_views[0] = {}; });
  refused("the gradient of step 0's beta is missing", true, [](TestChain& c) { c.input_grad_views[2] = {}; });
  refused("the gradient of step 0's gamma is given, but it must be left out", true,
          [](TestChain& c) { c.input_grad_views[1] = c.input_grad_views[2]; });
  const LinearState one{};
  refused("states has 1 entries, but the chain needs 2", false, [&](TestChain& c) {
    c.args.forward.states = {&one, 1};
  });
}

TEST_P(ChainCalls, NameTheGemmThatAGpuLacks) {
  if (!device().is_cuda() || compute_capability(device()) >= 100)
    GTEST_SKIP() << "needs a GPU before Blackwell";
  Arena arena(device());
  const TestChain chain(arena, gated_block(Recipe::mxfp8()));
  expect_refusal<UnsupportedError>(
      "has no GEMM for MXFP8 scaling, which needs compute capability 10.0 or more", [&] { chain.forward(); });
  arena.expect_nothing_written();
}

}  // namespace
}  // namespace fuse8::test
