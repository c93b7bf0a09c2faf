// A short pass over every CUDA kernel, for compute-sanitizer and AddressSanitizer. Each buffer is an
// allocation of its own exact size, and outputs and workspaces start uninitialised. So what is unaligned here
// has an odd width, not an offset.
#include <algorithm>
#include <set>
#include <sstream>

#include "harness/chains.hpp"
#include "harness/losses.hpp"
#include "harness/norms.hpp"
#include "harness/recipes.hpp"
#include "harness/rotary.hpp"
#include "harness/target.hpp"
#include "harness/transposes.hpp"
#include "plan/inspect.hpp"

namespace fuse8::test {
namespace {

class EveryKernel : public OnTarget {
 protected:
  static Arena bare_arena() { return Arena(device(), {.layout = {.bare = true}}); }

  static void SetUpTestSuite() {
    detail::observe_launches([](const char* kernel) { launched.emplace(kernel); });
  }

  // The build lists the `__global__` functions, so a new one fails this until a test here reaches it.
  static void TearDownTestSuite() {
    detail::observe_launches(nullptr);
    const int on_each_target =
        ::testing::UnitTest::GetInstance()->current_test_suite()->total_test_count() / 2;
    if (run_on_gpu < on_each_target) return;
    std::istringstream families(FUSE8_KERNEL_FAMILIES);
    for (std::string family; families >> family;) {
      if (family == "finish_output") continue;  // It only ever follows cuDNN's kernels.
      const std::string mangled = std::to_string(family.size()) + family;
      const auto is_of_family = [&](const std::string& name) {
        return name.find(mangled) != std::string::npos;
      };
      EXPECT_TRUE(std::ranges::any_of(launched, is_of_family)) << family << " was not launched";
    }
  }

  void TearDown() override { run_on_gpu += GetParam() == Target::Cuda && !IsSkipped() ? 1 : 0; }

 private:
  static inline std::set<std::string> launched;
  static inline int run_on_gpu = 0;
};
FUSE8_RUN_ON(EveryKernel, Target::Cpu, Target::Cuda);

// How a kernel reads: aligned in one of three dtypes, or unaligned, where the dtype is a branch.
struct Access {
  DType dtype;
  Index short_by;  // Of a width of whole vectors.
};
constexpr Access kAccesses[] = {
    {DType::BF16, 0}, {DType::F16, 0}, {DType::F32, 0}, {DType::BF16, 3}, {DType::F32, 3}};

// A whole tile, and a partial one on each side.
Shape four_tiles(Access access) { return {130, 144 - access.short_by}; }

// One output for each kind of sink. With the turn they go through the branches within each.
std::vector<OutputSpec> sinks(std::size_t turn) {
  constexpr Scaling kOneScale[] = {Scaling::PerTensor, Scaling::Current};
  constexpr Scaling kBlocks[] = {Scaling::Block1D, Scaling::MXFP8, Scaling::Block2D, Scaling::MXFP8_2D};
  const Scaling blocks = kBlocks[turn % 4];
  return {{.dtype = kFp8[turn / 2 % 2], .scaling = kOneScale[turn % 2]},
          {.dtype = kHighPrecision[turn % 3]},
          {.scaling = blocks, .swizzled = is_mx(blocks) && turn % 3 == 0}};
}

TEST_P(EveryKernel, Tiles) {
  std::size_t turn = 0;
  for (SourceSpec spec : every_kind()) {
    for (const Access access : kAccesses) {
      const bool fp8 = spec.kind == Kind::Dequantized;
      if (fp8 && access.dtype != DType::BF16) continue;
      if (!fp8) spec.dtype = access.dtype;
      if (access.dtype == DType::F32) spec.f = Activation::ClampedSwish;  // Its set has kernels of its own.
      const Trace trace(describe(spec));
      Arena inputs = bare_arena();
      const TestSource source = make_source(inputs, spec, four_tiles(access));
      std::size_t sink = 0;
      for (const OutputSpec& output : sinks(turn++)) {
        std::optional<SumsSpec> dbias;
        if ((turn + sink++) % 3 == 0) dbias = SumsSpec{};
        Arena arena = bare_arena();
        check_quantize(arena, source, output, dbias);
      }
    }
  }
}

// A dense matrix with an odd pitch is taken as rows of one tile's width, and a short last row.
TEST_P(EveryKernel, FlatTiles) {
  Arena arena = bare_arena();
  check_quantize(arena, make_source(arena, {}, {3, 5501}), {.directions = Directions::Rows});
}

// With one SM each block takes several tiles or batches of rows, and so reuses its shared memory.
TEST_P(EveryKernel, SeveralItemsForEachBlock) {
  constexpr Context kOneSm{.sm_budget = 1};
  for (const Shape shape : {Shape{1160, 16}, Shape{1160, 13}}) {
    Arena arena = bare_arena();
    const TestSource source = make_source(arena, {}, shape);
    for (const OutputSpec& output : sinks(0)) {
      check_quantize(arena, source, output, SumsSpec{}, kOneSm);
      check_norm(arena, ForwardSpec{.shape = shape, .z = output, .sm_budget = 1});
    }
    check_many(arena, DType::BF16, {shape, shape}, {}, kOneSm);
    check_transpose_dbias(arena, DType::E4M3, shape, true, {}, kOneSm);
    check_norm(arena, BackwardSpec{.shape = shape, .sm_budget = 1});
    check_norm(arena, BackwardSpec{.shape = {20, 2032 + shape.cols}, .add = true, .sm_budget = 1});
  }
}

TEST_P(EveryKernel, Lists) {
  std::size_t turn = 0;
  for (const Access access : kAccesses) {
    const Shape small{3, 8 - access.short_by};
    for (OutputSpec output : sinks(turn++)) {
      Arena arena = bare_arena();
      check_many(arena, access.dtype, {small, four_tiles(access)}, output);
      if (access.dtype != DType::BF16) continue;
      // A long list differs only in the size of its arguments.
      output.directions = Directions::Rows;
      Arena long_list = bare_arena();
      check_many(long_list, access.dtype, std::vector<Shape>(33, small), output);
    }
  }
}

// Several rows for 8 and 16 lanes, and then each number of vectors for part of a warp and for segments. Few
// aligned rows with no residual have a kernel of their own, which the knob turns off.
TEST_P(EveryKernel, NormRows) {
  std::size_t turn = 0;
  for (const Access access : kAccesses) {
    for (const Shape shape : {Shape{35, 40}, Shape{35, 72}, Shape{9, 136}, Shape{9, 168}, Shape{9, 232},
                              Shape{5, 1048}, Shape{3, 2040}, Shape{3, 2600}, Shape{2, 24584}}) {
      for (const int few_rows : {0, -1}) {
        detail::set_knob("few_rows", few_rows);
        Arena arena = bare_arena();
        check_norm(arena, ForwardSpec{.shape = {shape.rows, shape.cols - access.short_by},
                                      .options = {.kind = kNorms[turn % 2]},
                                      .dtype = access.dtype,
                                      .z = {.dtype = kFloats[turn / 2 % 5], .directions = Directions::Rows},
                                      .residual = turn % 3 == 0 ? Residual::SumOverX : Residual::None});
      }
      ++turn;
    }
  }
}

// Three geometries of the statistics, each with every sink. The sum is in place because a tile reads it
// in whole words, which for an unaligned row cover bytes that the next row has yet to write. So small a
// matrix reaches the lookahead kernel only under an SM budget.
TEST_P(EveryKernel, NormTiles) {
  constexpr Shape kShapes[] = {{130, 72}, {130, 264}, {5, 1048}};
  std::size_t turn = 0;
  for (const Access access : kAccesses) {
    std::size_t sink = 0;
    for (const OutputSpec& z : sinks(turn++)) {
      const Shape shape = kShapes[(turn + sink++) % 3];
      for (const int sm_budget : {0, 2}) {
        Arena arena = bare_arena();
        check_norm(arena, ForwardSpec{.shape = {shape.rows, shape.cols - access.short_by},
                                      .options = {.kind = kNorms[(turn + sink) % 2]},
                                      .dtype = access.dtype,
                                      .z = z,
                                      .residual = sink == 1 ? Residual::SumOverX : Residual::None,
                                      .sm_budget = sm_budget});
      }
    }
  }
}

// Each staging, and the general kernel with its sums on chip and off it.
TEST_P(EveryKernel, NormBackward) {
  for (const Access access : kAccesses) {
    const Index wide = access.dtype == DType::F32 ? 8200 : 16392;
    for (const Shape shape : {Shape{37, 40}, Shape{37, 72}, Shape{19, 136}, Shape{19, 264}, Shape{7, 1048},
                              Shape{2, wide}, Shape{2, 20488}, Shape{2, 30008}}) {
      for (const Norm kind : kNorms) {
        if (shape.cols > wide && kind == Norm::Rms) continue;  // The general kernel serves both.
        Arena arena = bare_arena();
        check_norm(arena, BackwardSpec{.shape = {shape.rows, shape.cols - access.short_by},
                                       .options = {.kind = kind},
                                       .dtype = access.dtype,
                                       .dz = access.dtype,
                                       .accumulate = kind == Norm::Rms,
                                       .add = shape.cols < wide && kind == Norm::Layer});
      }
    }
  }
}

TEST_P(EveryKernel, Transposes) {
  for (const Shape shape : {Shape{144, 144}, Shape{131, 141}}) {
    Arena arena = bare_arena();
    for (const DType dtype : {DType::Byte, DType::BF16, DType::F32}) check_transpose(arena, dtype, shape);
    check_transpose_dbias(arena, DType::E4M3, shape, true, {});
  }
  for (const Index row_bytes : {48, 12, 6, 3}) {
    Arena arena = bare_arena();
    check_swap(arena, DType::Byte, 3, 5, row_bytes);
  }
}

TEST_P(EveryKernel, Rotary) {
  std::size_t turn = 0;
  for (const Access access : kAccesses) {
    for (const NormSpan norm : {NormSpan::None, NormSpan::Head, NormSpan::AllHeads}) {
      const Pairing pairing = turn % 2 == 0 ? Pairing::Halves : Pairing::Interleaved;
      const Heads heads{24 - static_cast<int>(access.short_by), 3, 2, 1};
      Arena arena = bare_arena();
      const TestRotary rotary(arena, {{heads, 16, pairing, turn % 4 < 2, norm}, 130, 65, access.dtype});
      for (const auto& call :
           {rotary.forward(), norm == NormSpan::None ? rotary.in_place() : rotary.norm_backward()}) {
        call.launch({});
        call.check();
      }
      check_quantize(arena, rotary.gradient(), sinks(turn)[turn % 3]);
      ++turn;
    }
  }
}

TEST_P(EveryKernel, Losses) {
  for (const Access access : kAccesses) {
    Arena arena = bare_arena();
    TestLoss(arena, access.dtype, {5, 8208 - access.short_by},
             {.soft_cap = access.dtype == DType::F16 ? 9.0F : 0.0F})
        .check();
  }
}

TEST_P(EveryKernel, Recipes) {
  Arena arena = bare_arena();
  const Matrix& amax = arena.input("amax", DType::F32, {1, 131}).randomize(1, {.center = 8, .spread = 2});
  check_compute_scale(arena, amax, DType::E4M3, {});
  for (const bool in_place : {false, true}) check_update(arena, {131, 11}, {}, in_place);
}

TEST_P(EveryKernel, Sums) {
  for (const Index width : {48, 45}) {
    Arena arena = bare_arena();
    const TestChain chain(arena, {.width = width, .steps = {step::Add{}}});
    const Snapshot first = chain.run();
    expect_same_bits(chain.run(), first);
  }
}

// Emulated, since cuBLASLt's FP8 kernels read the padding of their operands, whose results are dropped.
TEST_P(EveryKernel, Chains) {
  for (Recipe recipe : every_recipe(device())) {
    recipe.emulate = true;
    ChainSpec spec = gated_block(recipe);
    spec.steps.back() = step::Norm{Norm::Rms};
    spec.steps.emplace_back(step::Add{.skip = true});
    spec.has_states = spec.has_statistics = true;
    spec.has_caches = recipe.input.exponent_step > 0;
    Arena arena = bare_arena();
    const TestChain chain(arena, spec);
    const Snapshot first = chain.run();
    expect_same_bits(chain.run(), first);
  }
}

TEST_P(EveryKernel, StoredWeightsWithAdapters) {
  for (const Index first : {128, 24}) {
    ChainSpec spec{.steps = {step::Linear{
                       .outputs = {first, 40}, .stored = true, .adapters = {{3}, {16, 1, first == 24}}}}};
    spec.options.recipe = Recipe::block();
    spec.options.recipe.emulate = true;
    Arena arena = bare_arena();
    const TestChain chain(arena, spec);
    const Snapshot results = chain.run();
    expect_same_bits(chain.run(), results);
  }
}

TEST_P(EveryKernel, StoredExperts) {
  ChainSpec spec{.width = 128, .steps = {step::Experts{.mixture = {3, 2}, .ffn = 72, .stored = true}}};
  spec.options.recipe = Recipe::block();
  spec.options.recipe.emulate = true;
  Arena arena = bare_arena();
  const TestChain chain(arena, spec);
  const Snapshot results = chain.run();
  expect_same_bits(chain.run(), results);
}

TEST_P(EveryKernel, Groups) {
  std::size_t turn = 0;
  for (const Access access : kAccesses) {
    const Index width = 136 - access.short_by;
    for (const OutputSpec& output : sinks(2 * turn++)) {
      Arena arena = bare_arena();
      check_quantize_groups(arena, make_source(arena, {.dtype = access.dtype}, {140, width}), {130, 0, 7}, 0,
                            output);
    }
  }
}

TEST_P(EveryKernel, Routing) {
  std::size_t turn = 0;
  for (const Index width : {136, 21}) {
    for (const RoutedKind kind : {RoutedKind::Gathered, RoutedKind::Activation, RoutedKind::ActivationGrad}) {
      for (const Gate gate : {Gate::None, Gate::Halves, Gate::Interleaved}) {
        Arena arena = bare_arena();
        const TestRouting routing(arena, {});
        const bool is_first = gate == Gate::None;
        routing.check({kind, DType::BF16, width, is_first, is_first, Activation::Silu, gate, true},
                      sinks(0)[turn++ % 2 * 2]);
        routing.check(CombineSpec{DType::BF16, DType::F32, width, is_first, true, true, true});
      }
    }
  }
}

TEST_P(EveryKernel, Experts) {
  for (Recipe recipe : recipes_of_experts(device())) {
    recipe.emulate = true;
    Arena arena = bare_arena();
    const TestChain chain(
        arena, {.steps = {step::Experts{{3, 2, true}, 24}}, .options = {recipe}, .has_states = true});
    const Snapshot first = chain.run();
    expect_same_bits(chain.run(), first);
  }
}

// The sanitizers see neither the results nor the tensor maps that CUTLASS's kernels write. So this arena
// starts dirty, nothing here reads a result on the device, and the chains above are emulated.
TEST_P(EveryKernel, GroupedGemms) {
  const Format rows = format_of(Scaling::Block1D);
  for (const GroupedAlong along : {GroupedAlong::Rows, GroupedAlong::Depth}) {
    Arena arena(device());
    check_grouped_gemm(arena, {{130, 0, 7}, along, {}, {}, 24, 40, false, 128});
    check_grouped_gemm(arena, {{130, 0, 7}, along, rows, rows, 24, 40, true});
  }
}

}  // namespace
}  // namespace fuse8::test
