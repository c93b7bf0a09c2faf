// Every source into every output.
#include <fmt/format.h>

#include <type_traits>

#include "harness/sources.hpp"
#include "harness/target.hpp"

namespace fuse8::test {
namespace {

class Quantize : public OnTarget {};
FUSE8_RUN_ON(Quantize, Target::Cpu, Target::Cuda);

// Both have whole and partial tiles. The first has 16-byte pitches in every dtype and direction, which on
// the GPU selects other kernels.
constexpr Shape kAlignedAndRagged[] = {{144, 272}, {131, 141}};

constexpr SumsSpec kSums[] = {
    {DType::F32, false}, {DType::BF16, false}, {DType::F32, true}, {DType::F16, false}, {DType::F32, false}};

void check_source(Device device, const SourceSpec& spec, Shape shape, const std::vector<OutputSpec>& outputs,
                  Context context = {}) {
  const Trace trace(describe(spec));
  Arena arena(device);
  const TestSource source = make_source(arena, spec, shape);
  std::size_t turn = 0;
  for (const OutputSpec& output : outputs) {
    check_quantize(device, source, output, std::nullopt, context);
    check_quantize(device, source, output, kSums[turn++ % std::size(kSums)], context);
  }
  arena.expect_intact();
}

void check_every_output(Device device, const SourceSpec& spec) {
  for (const Shape shape : kAlignedAndRagged) check_source(device, spec, shape, every_output());
}

void check_every_dtype_and_output(Device device, SourceSpec spec) {
  for (const DType dtype : kHighPrecision) {
    spec.dtype = dtype;
    spec.weights = dtype;
    spec.packed = dtype == DType::BF16;
    check_every_output(device, spec);
  }
}

TEST_P(Quantize, ValuesIntoEveryOutput) { check_every_dtype_and_output(device(), {.kind = Kind::Values}); }

TEST_P(Quantize, ActivatedIntoEveryOutput) {
  check_every_dtype_and_output(device(), {.kind = Kind::Activated});
}

TEST_P(Quantize, ActivationGradIntoEveryOutput) {
  check_every_dtype_and_output(device(), {.kind = Kind::ActivationGrad});
}

TEST_P(Quantize, GatedIntoEveryOutput) {
  check_every_dtype_and_output(device(), {.kind = Kind::Gated, .f = Activation::Silu});
}

TEST_P(Quantize, GatedGradIntoEveryOutput) {
  check_every_dtype_and_output(device(), {.kind = Kind::GatedGrad, .f = Activation::Silu});
}

TEST_P(Quantize, NormalizedIntoEveryOutput) {
  check_every_dtype_and_output(device(), {.kind = Kind::Normalized});
}

TEST_P(Quantize, DequantizedIntoEveryOutput) {
  check_every_output(device(),
                     {.kind = Kind::Dequantized, .dtype = DType::E4M3, .scaling = Scaling::Block1D});
  check_every_output(device(), {.kind = Kind::Dequantized, .dtype = DType::E5M2});
}

TEST_P(Quantize, EveryActivation) {
  for (const Activation f : kActivations) {
    for (const Kind kind : {Kind::Activated, Kind::ActivationGrad, Kind::Gated, Kind::GatedGrad}) {
      for (const DType dtype : kHighPrecision) {
        for (const Shape shape : {Shape{16, 144}, Shape{13, 131}}) {
          check_source(device(), {.kind = kind, .dtype = dtype, .f = f}, shape, {{.dtype = DType::F32}});
        }
      }
    }
  }
}

// In a gated gradient the halves meet inside a vector, a block or a tile, unless H is a multiple of its size.
TEST_P(Quantize, GatesOfAnyWidth) {
  for (const Index half : {1, 5, 8, 12, 32, 100, 128, 136}) {
    for (const bool packed : {false, true}) {
      const Shape shape{packed ? 48 : 34, half};
      check_source(device(), {.kind = Kind::Gated, .packed = packed}, shape, main_outputs());
      check_source(device(), {.kind = Kind::GatedGrad, .packed = packed}, shape, every_scaling());
    }
  }
}

TEST_P(Quantize, NormalizedWithAnyWeights) {
  for (const DType weights : kHighPrecision) {
    for (const GammaMode mode : kGammaModes) {
      for (const bool centered : {false, true}) {
        const SourceSpec spec{
            .kind = Kind::Normalized, .weights = weights, .gamma_mode = mode, .centered = centered};
        for (const Shape shape : {Shape{16, 144}, Shape{13, 131}}) {
          check_source(device(), spec, shape, {{.dtype = DType::F32}});
        }
      }
    }
  }
}

TEST_P(Quantize, DequantizedFromEveryScaling) {
  for (const OutputSpec& stored : every_scaling()) {
    if (!is_fp8(stored.dtype)) continue;
    for (const Direction direction : {Direction::Rowwise, Direction::Columnwise}) {
      const SourceSpec spec{.kind = Kind::Dequantized,
                            .dtype = stored.dtype,
                            .scaling = stored.scaling,
                            .direction = direction,
                            .swizzled = stored.swizzled};
      for (const Shape shape : kAlignedAndRagged)
        check_source(device(), spec, shape, {{.dtype = DType::F32}});
    }
  }
}

TEST_P(Quantize, AnyShape) {
  constexpr Shape kShapes[] = {{1, 1},     {1, 300},   {300, 1},   {3, 8},     {31, 33},  {32, 32},  {33, 31},
                               {127, 129}, {128, 128}, {136, 264}, {256, 384}, {5, 2056}, {1100, 24}};
  std::vector<OutputSpec> outputs = main_outputs();
  outputs.push_back({.directions = Directions::Rows});
  outputs.push_back({.scaling = Scaling::Block2D});
  outputs.push_back({.scaling = Scaling::MXFP8_2D, .swizzled = true});
  for (const SourceSpec& spec : every_kind()) {
    for (const Shape shape : kShapes) check_source(device(), spec, shape, outputs);
  }
}

TEST_P(Quantize, NoElements) {
  std::vector<OutputSpec> outputs = every_scaling();
  outputs.push_back({.amax = -2.0F});
  for (const SourceSpec& spec : every_kind()) {
    for (const Shape shape : {Shape{0, 128}, Shape{5, 0}}) check_source(device(), spec, shape, outputs);
  }
}

// With few SMs a block takes many tiles in turn.
TEST_P(Quantize, AnySmBudget) {
  for (const int budget : {1, 8, 10000}) {
    const Trace trace(fmt::format("SM budget {}", budget));
    const Shape shape = budget == 8 ? Shape{1168, 1040} : Shape{400, 392};
    check_source(device(), {}, shape, main_outputs(), {.sm_budget = budget});
    check_source(device(), {.kind = Kind::GatedGrad}, {391, 261}, {OutputSpec{}}, {.sm_budget = budget});
  }
}

TEST_P(Quantize, MoreTilesThanTheCardHolds) {
  check_source(device(), {}, {16, 128 * Index{1500}}, {OutputSpec{}});
  check_source(device(), {}, {128 * Index{1500} + 3, 8}, {OutputSpec{}});
}

TEST_P(Quantize, AnyOffsetAndStride) {
  const std::vector<OutputSpec> outputs = main_outputs();
  std::size_t turn = 0;
  for (const SourceSpec& spec : every_kind()) {
    // Plain values meet every family of scalings, and the other sources take them in turn.
    for (std::size_t k = 0; k < (spec.kind == Kind::Values ? outputs.size() : 1); ++k) {
      const OutputSpec& output = outputs[turn++ % outputs.size()];
      const Trace trace(describe(spec) + " into " + describe(output));
      expect_same_bits_in_any_layout(device(), [&](Arena& arena) {
        const TestSource source = make_source(arena, spec, {48, 144});
        const TestOutput out(arena, output, source.expected.shape);
        const TestSums dbias(arena, "dbias", {}, source.expected.shape.cols);
        prepare_dbias(arena, source.source, out.get(), dbias.get())({});
        out.check(source.expected);
        dbias.check(source.expected);
        return out.snapshot();
      });
    }
  }
}

TEST_P(Quantize, StrideZeroRepeatsARow) {
  for (const Shape shape : kAlignedAndRagged) {
    Arena arena(device());
    const Matrix& row = arena.input("row", DType::BF16, {1, shape.cols}).randomize(1);
    TestSource source = values_of(arena.input("rows", DType::BF16, shape).set_codes(row.codes()));
    source.source =
        Values{ConstView(row.view().data, DType::BF16, shape.rows, shape.cols, device()).with_stride(0)};
    for (const OutputSpec& output : main_outputs()) check_quantize(device(), source, output, SumsSpec{});
  }
}

TEST_P(Quantize, InPlace) {
  for (const Shape shape : kAlignedAndRagged) {
    Arena arena(device());
    const Matrix& x = arena.output("x", DType::BF16, shape).randomize(1);
    Expected expected{shape};
    for (const double value : x.initial()) expected.values.push_back(activation(Activation::Silu, value));
    quantize(Activated{Activation::Silu, x.view()}, {.rowwise = x.view()});
    expect_values(x, expected);
    arena.expect_intact();
  }
}

TEST_P(Quantize, OnlyAnAmaxOrOnlySums) {
  constexpr OutputSpec kAmax{.dtype = DType::F32, .directions = Directions::Neither};
  constexpr OutputSpec kNothing{.dtype = DType::F32, .directions = Directions::Neither, .amax = std::nullopt};
  for (const SourceSpec& spec : every_kind()) {
    for (const Shape shape : kAlignedAndRagged) {
      check_source(device(), spec, shape, {kAmax});
      Arena arena(device());
      check_quantize(device(), make_source(arena, spec, shape), kNothing, SumsSpec{});
    }
  }
}

TEST_P(Quantize, OptionalScalars) {
  const std::vector<OutputSpec> outputs = {{.scale = std::nullopt},
                                           {.amax = std::nullopt},
                                           {.scale_inv = false},
                                           {.scaling = Scaling::Current, .scale_inv = false},
                                           {.dtype = DType::BF16, .amax = std::nullopt}};
  for (const Shape shape : kAlignedAndRagged) check_source(device(), {}, shape, outputs);
}

TEST_P(Quantize, OneScaleInvForBothDirections) {
  Arena arena(device());
  const TestSource source = make_source(arena, {}, {40, 40});
  const TestOutput out(arena, {.scale = 4.0F}, {40, 40});
  Output shared = out.get();
  shared.columnwise_scale_inv = shared.rowwise_scale_inv;
  quantize(source.source, shared);
  EXPECT_EQ(out.scales().values()[0], 0.25);
  out.scales(Direction::Columnwise).expect_untouched();
}

TEST_P(Quantize, BlockScalesTakeTheCallersPadding) {
  constexpr Shape kShape{131, 141};
  for (const Scaling scaling : {Scaling::Block1D, Scaling::Block2D}) {
    Arena arena(device());
    const TestSource source = make_source(arena, {}, kShape);
    for (const Index padding : {-1, 7}) {
      check_quantize(device(), source, {.scaling = scaling, .scale_padding = padding});
    }
  }
}

TEST_P(Quantize, DequantizeUndoesEveryScaling) {
  std::size_t turn = 0;
  for (const Shape shape : kAlignedAndRagged) {
    for (const OutputSpec& spec : every_output()) {
      if (!is_fp8(spec.dtype)) continue;
      Arena arena(device());
      check_dequantize(arena, spec, shape, kHighPrecision[turn++ / 2 % 3]);
    }
  }
}

TEST_P(Quantize, DequantizeTakesTheOneScaleFromEitherDirection) {
  Arena arena(device());
  const View data = arena.input("data", DType::E4M3, {4, 4}).set({3.0}).view();
  const Scales scale_inv = as_scales(arena.input("scale_inv", DType::F32).set({0.5}));
  for (const Output& stored :
       {Output{.rowwise = data, .columnwise_scale_inv = scale_inv},
        Output{.columnwise = data, .scaling = Scaling::Current, .rowwise_scale_inv = scale_inv}}) {
    const Matrix& out = arena.output("out", DType::F32, {4, 4});
    dequantize(stored, out.view());
    EXPECT_EQ(out.values(), std::vector<double>(16, 1.5));
  }
}

TEST_P(Quantize, DequantizedTakesReadOnlyScales) {
  static_assert(std::is_convertible_v<Scales, ConstScales> && !std::is_convertible_v<ConstScales, Scales>);
  static_assert(Scales{.rows = 2}.cols == 1);
  Arena arena(device());
  const View data = arena.input("data", DType::E4M3, {4, 4}).set({3.0}).view();
  const float* scale_inv = arena.constant("scale_inv", 0.5);
  const Matrix& out = arena.output("out", DType::F32, {4, 4});
  quantize(Dequantized{.data = data, .scale_inv = {scale_inv}}, {.rowwise = out.view()});
  EXPECT_EQ(out.values(), std::vector<double>(16, 1.5));
}

TEST_P(Quantize, ManyIntoColumnsOfOneMatrixWithOneAmax) {
  Arena arena(device());
  const TestSource source = make_source(arena, {}, {40, 48});
  const ConstView x = std::get<Values>(source.source).x;
  const TestOutput whole(arena, {.directions = Directions::Rows, .scale_inv = false}, {40, 48});
  std::vector<ConstView> inputs;
  std::vector<Output> outputs;
  for (const Index first : {16, 0, 32}) {
    inputs.push_back(x.columns(first, 16));
    outputs.push_back(whole.get());
    outputs.back().rowwise = whole.get().rowwise.columns(first, 16);
  }
  quantize_many(inputs, outputs);
  whole.check(source.expected);
  arena.expect_intact();
}

TEST_P(Quantize, ManyTakesItsFormatFromTheFirstOutputWithData) {
  for (const DType dtype : {DType::E5M2, DType::BF16, DType::F32}) {
    Arena arena(device());
    const TestSource source = make_source(arena, {}, {40, 48});
    const ConstView x = std::get<Values>(source.source).x;
    const TestOutput out(arena, {.dtype = dtype}, {40, 48});
    const std::vector<ConstView> inputs = {ConstView(nullptr, x.dtype, 0, 0, device()), x, x};
    const std::vector<Output> outputs = {Output{}, Output{.amax = out.get().amax}, out.get()};
    quantize_many(inputs, outputs);
    out.check(source.expected);
    arena.expect_intact();
  }
}

TEST_P(Quantize, ManyIntoEveryOutput) {
  const std::vector<Shape> aligned = {{128, 64}, {0, 64}, {144, 272}, {16, 16}};
  const std::vector<Shape> ragged = {{0, 7}, {1, 1}, {131, 141}, {5, 0}, {32, 128}, {3, 260}, {0, 128}};
  std::size_t turn = 0;
  for (const OutputSpec& spec : every_output()) {
    // Dividing by 4 keeps the dtypes out of step with the three directions.
    const DType dtype = kHighPrecision[(turn + turn / 4) % 3];
    check_many(device(), dtype, aligned, spec);
    check_many(device(), dtype, ragged, spec);
    ++turn;
  }
}

TEST_P(Quantize, MoreTensorsThanOneLaunchTakes) {
  std::vector<Shape> shapes(300);
  for (Index k = 0; k < std::ssize(shapes); ++k) shapes[k] = {k % 7 * 5, k % 50 == 1 ? 136 : 1 + k % 11};
  for (const Scaling scaling : {Scaling::PerTensor, Scaling::Current, Scaling::MXFP8}) {
    check_many(device(), DType::BF16, shapes, {.scaling = scaling});
  }
}

}  // namespace
}  // namespace fuse8::test
