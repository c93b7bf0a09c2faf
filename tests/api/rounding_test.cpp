// The edges of the formats: every 16-bit value, every tie, NaN, Inf, -0 and subnormals, and the amax rules.
#include <fmt/format.h>

#include <bit>
#include <limits>

#include "harness/sources.hpp"
#include "harness/target.hpp"
#include "support/reference.hpp"

namespace fuse8::test {
namespace {

class Rounding : public OnTarget {};
FUSE8_RUN_ON(Rounding, Target::Cpu, Target::Cuda);

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInf = std::numeric_limits<float>::infinity();

Codes every_code(DType dtype) {
  Codes codes(size_of(dtype) == 2 ? 65536 : 256);
  for (std::uint32_t code = 0; code < codes.size(); ++code) codes[code] = code;
  return codes;
}

// Two shapes with room for `count` elements: one that the GPU reads in vectors, and one that it cannot.
std::vector<Shape> shapes_for(std::size_t count) {
  const auto size = static_cast<Index>(count);
  return {{(size + 4095) / 4096 * 16, 256}, {size / 255 + 1, 255}};
}

std::vector<OutputSpec> unscaled_outputs() {
  std::vector<OutputSpec> outputs;
  for (const DType dtype : kFloats) outputs.push_back({.dtype = dtype, .scale = std::nullopt});
  return outputs;
}

void check_codes(Device device, DType dtype, const Codes& codes, const std::vector<OutputSpec>& outputs) {
  const Trace trace(fmt::format("from {}", name(dtype)));
  for (const Shape shape : shapes_for(codes.size())) {
    Arena arena(device);
    const Matrix& x = arena.input("x", dtype, shape).set_codes(codes);
    TestSource source = values_of(x);
    if (is_fp8(dtype)) source.source = Dequantized{x.view()};
    for (const OutputSpec& output : outputs) check_quantize(device, source, output);
  }
}

TEST_P(Rounding, EveryCodeIntoEveryFormat) {
  for (const DType dtype : {DType::F16, DType::BF16, DType::E4M3, DType::E5M2}) {
    check_codes(device(), dtype, every_code(dtype), unscaled_outputs());
  }
}

// Runs of codes make blocks of only subnormals, of only NaN, with Inf, and with scales that overflow.
TEST_P(Rounding, EveryCodeUnderEveryScaling) {
  for (const DType dtype : {DType::F16, DType::BF16}) {
    check_codes(device(), dtype, every_code(dtype), every_scaling());
  }
}

TEST_P(Rounding, EveryTieAndItsNeighbours) {
  for (const DType dtype : {DType::F16, DType::BF16, DType::E4M3, DType::E5M2}) {
    Codes codes;
    for (const double value : decode_all(dtype, every_code(dtype))) {
      if (!std::isfinite(value)) continue;
      const double tie = value + std::copysign(reference::spacing(dtype, value) / 2, value);
      const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(tie));
      for (const std::uint32_t code : {bits - 1, bits, bits + 1}) codes.push_back(code);
    }
    check_codes(device(), DType::F32, codes, {{.dtype = dtype, .scale = std::nullopt}});
  }
}

// In order of magnitude, so that blocks span every scale from the subnormals to Inf and NaN.
TEST_P(Rounding, TheWholeF32RangeUnderEveryScaling) {
  Codes codes = {0, 0x80000000U, 0x7F800000U, 0xFF800000U};
  codes.resize(128);
  for (std::uint32_t k = 0; k < 32768; ++k) codes.push_back((k << 31U) | (k * 65535U + k % 251U));
  check_codes(device(), DType::F32, codes, every_scaling());
}

// The exponent is rounded up, so it steps just past the format's largest value times a power of two.
TEST_P(Rounding, MxExponentsStepAtTheLargestValue) {
  for (const DType dtype : kFp8) {
    Codes codes;
    for (int exponent = -130; exponent <= 110; ++exponent) {
      const auto edge = static_cast<float>(std::ldexp(reference::largest(dtype), exponent));
      const auto bits = std::bit_cast<std::uint32_t>(edge);
      for (std::uint32_t code = bits - 2; code <= bits + 2; ++code) codes.insert(codes.end(), 32, code);
    }
    check_codes(device(), DType::F32, codes, {{.dtype = dtype, .scaling = Scaling::MXFP8}});
  }
}

TEST_P(Rounding, ActivationsOfEveryBf16Value) {
  constexpr Shape kShape{256, 256};
  constexpr OutputSpec kOutput{.dtype = DType::F32, .directions = Directions::Rows};
  Arena arena(device());
  const Matrix& x = arena.input("x", DType::BF16, kShape).set_codes(every_code(DType::BF16));
  const Matrix& ones = arena.input("grad", DType::BF16, kShape).set({1.0});
  for (const Activation f : kActivations) {
    const Trace trace(describe(SourceSpec{.kind = Kind::Activated, .f = f}));
    TestSource value{Activated{f, x.view()}, Expected{kShape}};
    TestSource slope{ActivationGrad{f, ones.view(), x.view()}, Expected{kShape}};
    for (const double input : x.initial()) {
      value.expected.values.push_back(activation(f, input));
      slope.expected.values.push_back(activation_slope(f, input));
    }
    check_quantize(device(), value, kOutput);
    check_quantize(device(), slope, kOutput);
  }
}

TEST_P(Rounding, NanAndInfStayInTheirColumnSums) {
  for (const Shape shape : {Shape{144, 144}, Shape{131, 141}}) {
    Arena arena(device());
    Matrix& x = arena.input("x", DType::BF16, shape).randomize(1);
    x.set_element(3, 0, kNan)
        .set_element(130, 9, -kInf)
        .set_element(0, 140, kInf)
        .set_element(129, 140, -kInf);
    for (const OutputSpec& output : main_outputs())
      check_quantize(device(), values_of(x), output, SumsSpec{});
  }
}

TEST_P(Rounding, AmaxMergesWithItsOldValue) {
  Arena arena(device());
  const TestSource random = make_source(arena, {}, {131, 141});
  const TestSource zeros = values_of(arena.input("zeros", DType::BF16, {16, 16}).set({-0.0}));
  for (const float before : {0.5F, 1000.0F, -1000.0F, kInf, kNan}) {
    const Trace trace(fmt::format("old amax {}", before));
    for (OutputSpec output : main_outputs()) {
      output.amax = before;
      check_quantize(device(), random, output);
      check_quantize(device(), zeros, output);
    }
  }
}

TEST_P(Rounding, AmaxSeesTheEdgesOfEveryTile) {
  for (const Shape shape : {Shape{144, 144}, Shape{131, 141}}) {
    for (const Index row : {Index{0}, Index{127}, Index{128}, shape.rows - 1}) {
      for (const Index col : {Index{0}, Index{127}, Index{128}, shape.cols - 1}) {
        const Trace trace(fmt::format("peak at [{}][{}]", row, col));
        Arena arena(device());
        const Matrix& x = arena.input("x", DType::BF16, shape).randomize(1).set_element(row, col, -100);
        check_quantize(device(), values_of(x), {});
      }
    }
  }
}

// Past the edge of the matrix a tile holds no values: sigmoid(0), or a norm's beta, must not count.
TEST_P(Rounding, TilePaddingReachesNoAmaxScaleOrSum) {
  for (const Shape shape : {Shape{16, 16}, Shape{5, 3}}) {
    Arena arena(device());
    const View x = arena.input("x", DType::F32, shape).set({-3.0}).view();
    const View ones = arena.input("gamma and beta", DType::F32, {1, shape.cols}).set({1.0}).view();
    const View rsigma = arena.input("rsigma", DType::F32, {1, shape.rows}).set({0.25}).view();
    const View mu = arena.input("mu", DType::F32, {1, shape.rows}).set({0.5}).view();
    TestSource sigmoid{Activated{Activation::Sigmoid, x}, Expected{shape}};
    sigmoid.expected.values.assign(shape.size(), activation(Activation::Sigmoid, -3));
    TestSource norm{Normalized{x, ones, ones, mu, rsigma}, Expected{shape}};
    norm.expected.values.assign(shape.size(), Approx{0.125});
    for (const OutputSpec& output : every_scaling()) {
      check_quantize(device(), sigmoid, output, SumsSpec{});
      check_quantize(device(), norm, output, SumsSpec{});
    }
  }
}

}  // namespace
}  // namespace fuse8::test
