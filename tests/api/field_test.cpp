// Faults that users have met in libraries of this kind, each with a result that was worked out by
// calculation. Graph replay and threads are in promises_test.cpp, the norms' awkward widths in norm_test.cpp,
// and the other operations' large offsets in offsets_test.cpp.
#include <algorithm>
#include <cfloat>

#include "harness/busy_card.hpp"
#include "harness/norms.hpp"
#include "harness/target.hpp"
#include "harness/transposes.hpp"

namespace fuse8::test {
namespace {

class Field : public OnTarget {};
FUSE8_RUN_ON(Field, Target::Cpu, Target::Cuda);

class Huge : public OnTarget {};
FUSE8_RUN_ON(Huge, Target::Cuda);

constexpr std::uint32_t kOne = 0x38;  // In E4M3.
constexpr OutputSpec kRowwiseF32{.dtype = DType::F32, .directions = Directions::Rows};

// A pattern that is shorter than the matrix repeats. The default tolerance suits six decimals.
void expect_near(const Matrix& got, const std::vector<double>& pattern, double tolerance = 1e-6) {
  Expected expected{got.shape()};
  for (Index k = 0; k < got.shape().size(); ++k) {
    expected.values.push_back({pattern[k % std::ssize(pattern)], tolerance});
  }
  expect_values(got, expected);
}

// F32 inputs, with gamma 1 and beta 0.
Forward plain_norm(Arena& arena, Shape shape, const std::vector<double>& x, const NormOptions& options = {},
                   const OutputSpec& z = kRowwiseF32) {
  Forward call(arena,
               {.shape = shape, .options = options, .dtype = DType::F32, .weights = DType::F32, .z = z});
  call.x->set(x);
  call.gamma->set({1.0});
  if (call.beta != nullptr) call.beta->set({0.0});
  return call;
}

Backward plain_backward(Arena& arena, const NormOptions& options, const std::vector<double>& x) {
  const Shape shape{1, std::ssize(x)};
  Backward call(
      arena,
      {.shape = shape, .options = options, .dtype = DType::F32, .weights = DType::F32, .dz = DType::F32});
  call.x->set(x);
  call.gamma->set({1.0});
  call.set_statistics();
  return call;
}

void expect_standardized_ramp(const Matrix& z) { expect_near(z, {-1.341635, -0.447212, 0.447212, 1.341635}); }

TEST_P(Huge, IndicesPassTwoToThe32) {
  constexpr Shape kShape{131104, 32768};
  const auto size = static_cast<std::size_t>(kShape.size());
  if (system_info().cuda_devices.at(0).memory_bytes < 5 * size) {
    GTEST_SKIP() << "it needs 20 GiB of GPU memory";
  }
  support::Buffer x(2 * size, device());
  support::Buffer outputs[] = {support::Buffer(size, device()), support::Buffer(size, device())};
  const std::uint16_t bf16_one = 0x3F80;
  x.fill(0);
  x.write(2 * size - 2, &bf16_one, 2);
  for (support::Buffer& output : outputs) output.fill(0x70);  // Not NaN, which an amax would skip.

  Arena arena(device());
  const Matrix& amax = arena.output("amax", DType::F32).set({0.0});
  quantize(Values{ConstView(x.data(), DType::BF16, kShape.rows, kShape.cols, device())},
           {.rowwise = View(outputs[0].data(), DType::E4M3, kShape.rows, kShape.cols, device()),
            .columnwise = View(outputs[1].data(), DType::E4M3, kShape.cols, kShape.rows, device()),
            .amax = amax.floats()});
  expect_near(amax, {1.0}, 0);

  for (support::Buffer& output : outputs) {
    std::uint8_t last = 0;
    output.read(size - 1, &last, 1);
    EXPECT_EQ(std::uint32_t{last}, kOne);
    // The rest must be zero. Each half is searched on the device, with indices that fit in 32 bits.
    last = 0;
    output.write(size - 1, &last, 1);
    for (const std::size_t start : {std::size_t{0}, size / 2}) {
      const ConstView half(output.data() + start, DType::E4M3, kShape.rows / 2, kShape.cols, device());
      compute_amax(Dequantized{half}, amax.floats());
      expect_near(amax, {0.0}, 0);
    }
  }
}

TEST_P(Field, GridLimits) {
  for (const Index rows : {65535, 65536, 65537}) {
    Arena arena(device());
    const Forward call = plain_norm(arena, {rows, 4}, {0, 1, 2, 3});
    call();
    expect_standardized_ramp(call.z.data());
    arena.expect_intact();
  }
}

TEST_P(Field, GridLimitsInTheOtherKernels) {
  const std::vector<Index> rows = {65535, 65536, 65537};
  check_in_batches(device(), ForwardSpec{.shape = {3, 4}}, rows);
  check_in_batches(device(), BackwardSpec{.shape = {3, 4}}, rows);
  check_norm(device(), BackwardSpec{.shape = {65537, 8}, .weights = DType::F32});
  Arena arena(device());
  check_quantize(arena, make_source(arena, {}, {65537, 4}), {.scaling = Scaling::Block1D}, SumsSpec{});
}

TEST_P(Field, AwkwardWidthsInCastsAndTransposes) {
  for (const Index width : {1, 3, 541, 1200, 3584, 65536, 131073}) {
    const Shape shape{2, width};
    for (const SourceSpec& spec : every_kind()) {
      const Trace trace(describe(spec));
      Arena arena(device());
      check_quantize(arena, make_source(arena, spec, shape), {}, SumsSpec{});
    }
    Arena arena(device());
    check_many(arena, DType::BF16, {shape, shape.transposed()}, {});
    check_transpose_dbias(arena, DType::E4M3, shape, true, {});
    check_swap(arena, DType::BF16, 2, 2, width);
  }
}

TEST_P(Field, WorkspaceOverrun) {
  for (const Shape shape : {Shape{68, 132}, Shape{33, 17}}) {
    Arena arena(device());
    const Matrix& x = arena.input("x", DType::BF16, shape).set({1.0});
    const TestOutput out(arena, {.scale = 1.0F}, shape);
    const TestSums dbias(arena, "dbias", {.dtype = DType::BF16}, shape.cols);
    prepare_dbias(arena, Values{x.view()}, out.get(), dbias.get())({});
    expect_near(dbias.matrix(), {static_cast<double>(shape.rows)}, 0);
    expect_codes(out.data(Direction::Columnwise), {kOne});
    arena.expect_intact();
  }
}

TEST_P(Field, DirtyMemory) {
  Arena arena(device());
  const Backward call = plain_backward(arena, {.kind = Norm::Rms}, {0, 0, 0, 0});
  call.dz->set({-1.0});
  call();
  expect_near(call.dgamma->matrix(), {0.0}, 0);
  expect_near(*call.dx, {-316.228}, 1e-3);
}

TEST_P(Field, Misalignment) {
  expect_same_bits_in_any_layout(device(), [](Arena& arena) {
    const Forward forward(arena, {.shape = {8, 1024}});
    const TestOutput cast(arena, {}, {8, 1024});
    forward();
    quantize(Values{forward.x->view()}, cast.get());
    forward.check();
    cast.check(exactly(*forward.x));
    return arena.snapshot();
  });
}

TEST_P(Field, EmptyExpert) {
  Arena arena(device());
  const Matrix& x = arena.input("x", DType::BF16, {0, 128});
  const TestOutput out(arena, {.amax = 3.0F}, x.shape());
  const TestSums dbias(arena, "dbias", {}, 128);
  prepare_dbias(arena, Values{x.view()}, out.get(), dbias.get())({});
  expect_codes(dbias.matrix(), {0});
  expect_near(out.amax(), {3.0}, 0);

  check_many(device(), DType::BF16, {{128, 128}, {384, 128}, {0, 128}, {512, 128}}, {.amax = 0.5F});
  EXPECT_NO_THROW(quantize_many({}, {}));
}

TEST_P(Field, CancellationInTheVariance) {
  Arena arena(device());
  const Forward call = plain_norm(arena, {1, 4}, {40000, 40001, 40002, 40003});
  call();
  expect_standardized_ramp(call.z.data());
  expect_near(*call.mu, {40001.5}, 0);
}

TEST_P(Field, CancellationInTheOutput) {
  Arena arena(device());
  const Forward call = plain_norm(arena, {1, 1}, {-3.0}, {.epsilon = 0.1F});
  call.gamma->set({1e20});
  call.beta->set({-1.0});
  call();
  expect_near(call.z.data(), {-1.0}, 0);
}

TEST_P(Field, ZeroCenteredGamma) {
  constexpr NormOptions kOptions{.kind = Norm::Rms, .epsilon = 0, .gamma_mode = GammaMode::ZeroCentered};
  Arena arena(device());
  const Forward forward = plain_norm(arena, {1, 2}, {3, 4}, kOptions);
  forward.gamma->set({1, -0.5});
  forward();
  expect_near(forward.z.data(), {1.697056, 0.565685});

  const Backward backward = plain_backward(arena, kOptions, {3, 4});
  backward.gamma->set({1, -0.5});
  backward.dz->set({1, 0});
  backward();
  expect_near(*backward.dx, {0.362039, -0.271529});
  expect_near(backward.dgamma->matrix(), {0.848528, 0});
}

TEST_P(Field, BatchDependence) {
  const std::vector<Index> batches = {3, 255, 256, 4096};
  const OutputSpec z{.dtype = DType::BF16, .directions = Directions::Rows};
  check_in_batches(device(), ForwardSpec{.shape = {1, 4096}, .z = z}, batches);
  check_in_batches(device(), BackwardSpec{.shape = {1, 4096}}, batches);
}

TEST_P(Field, AmaxAfterRounding) {
  for (const Directions directions : {Directions::Rows, Directions::Both}) {
    Arena arena(device());
    const Forward call = plain_norm(arena, {1, 2}, {3, 4}, {.kind = Norm::Rms, .epsilon = 0},
                                    {.dtype = DType::BF16, .directions = directions});
    call();
    expect_near(call.z.amax(), {1.1328125}, 0);
  }
}

TestOutput quantize_constant(Arena& arena, Shape shape, double value, const OutputSpec& spec) {
  const Matrix& x = arena.input("x", DType::BF16, shape).set({value});
  TestOutput out(arena, spec, shape);
  quantize(Values{x.view()}, out.get());
  return out;
}

TEST_P(Field, ScaleEdges) {
  Arena arena(device());
  const TestOutput tiny = quantize_constant(arena, {16, 16}, 0x1p-122, {.scaling = Scaling::Current});
  expect_codes(tiny.data(), {0x68});
  expect_near(tiny.scales(), {1.0 / FLT_MAX}, 0);

  const TestOutput zeros = quantize_constant(arena, {16, 16}, 0, {.scaling = Scaling::Current});
  expect_codes(zeros.data(), {0});
  expect_near(zeros.scales(), {1.0}, 0);
}

TEST_P(Field, E8M0Edges) {
  Arena arena(device());
  const TestOutput tiny = quantize_constant(arena, {1, 32}, 0x1p-120, {.scaling = Scaling::MXFP8});
  expect_codes(tiny.data(), {0x70});
  expect_codes(tiny.scales(), {0});

  // Row i holds ones, under the scale code i.
  Codes scale_codes;
  std::vector<double> wanted;
  for (int code = 0; code < 256; ++code) {
    scale_codes.insert(scale_codes.end(), 4, static_cast<std::uint32_t>(code));
    wanted.insert(wanted.end(), 32, code == 255 ? std::nan("") : std::ldexp(1.0, code - 127));
  }
  const Matrix& data = arena.input("data", DType::E4M3, {256, 32}).set_codes({kOne});
  const Matrix& scales = arena.input("scales", DType::Byte, {256, 4}).set_codes(scale_codes);
  const Matrix& out = arena.output("out", DType::F32, {256, 32});
  dequantize({.rowwise = data.view(), .scaling = Scaling::MXFP8, .rowwise_scale_inv = as_scales(scales)},
             out.view());
  expect_near(out, wanted, 0);
}

// 1/448 rounds up to 2^-8, so every scale in use is 119.
TEST_P(Field, ScalePadding) {
  for (const bool swizzled : {false, true}) {
    Arena arena(device());
    const TestOutput out =
        quantize_constant(arena, {96, 2880}, 1, {.scaling = Scaling::MXFP8, .swizzled = swizzled});
    for (const Direction direction : {Direction::Rowwise, Direction::Columnwise}) {
      constexpr Index kUsed = Index{96} * 2880 / 32;
      const Codes codes = out.scales(direction).codes();
      EXPECT_EQ(std::count(codes.begin(), codes.end(), 119U), kUsed);
      EXPECT_EQ(std::count(codes.begin(), codes.end(), 0U), std::ssize(codes) - kUsed);
    }
  }
}

#ifdef FUSE8_WITH_CUDA

class BusyField : public OnTarget {};
FUSE8_RUN_ON(BusyField, Target::Cuda);

// A block that waited for one that has not started would hang until the other kernel gave up.
TEST_P(BusyField, CallsFinishOnTheFewSmsThatAreLeft) {
  constexpr Shape kLarge{1100, 2048};  // Many more tiles than the free SMs hold.
  const Stream stream = make_stream(device());
  for (const int budget : {1, 8, 0}) {
    const Trace trace("SM budget " + std::to_string(budget));
    Arena arena(device());
    // Columnwise output takes the lookahead kernel, whose blocks wait for each other.
    const Forward forward(arena, {.shape = kLarge, .sm_budget = budget});
    const Backward backward(arena, {.shape = kLarge, .sm_budget = budget});
    const TestSource source = make_source(arena, {}, kLarge);
    const TestOutput out(arena, {}, kLarge);
    const TestSums dbias(arena, "dbias", {}, kLarge.cols);
    const Launch cast = prepare_dbias(arena, source.source, out.get(), dbias.get());
    const auto run = [&] {
      const Context context{.stream = stream.get(), .sm_budget = budget};
      forward(context);
      backward(context);
      cast(context);
      wait_for(stream);
    };
    run();  // CUDA may wait for the whole device when it first loads a kernel.
    arena.restore_outputs();
    {
      const BusyCard busy(4);
      if (!busy.spinning()) GTEST_SKIP() << "kernels do not run side by side here, as under a sanitizer";
      run();
      EXPECT_TRUE(busy.spinning()) << "the calls waited for the other stream's kernel";
    }
    forward.check();
    backward.check();
    out.check(source.expected);
    dbias.check(source.expected);
    arena.expect_intact();
  }
}

#endif

}  // namespace
}  // namespace fuse8::test
