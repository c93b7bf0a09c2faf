#include "support/reference.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <stdexcept>

namespace fuse8::reference {
namespace {

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Format {
  int exponent_bits;
  int mantissa_bits;
  double largest;

  [[nodiscard]] int lowest_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  [[nodiscard]] std::uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
  [[nodiscard]] int exponent_of(double value) const {
    return value == 0 ? lowest_exponent() : std::max(std::ilogb(value), lowest_exponent());
  }
};

Format format_of(DType dtype) {
  switch (dtype) {
    case DType::F32:
      return {8, 23, 0x1.fffffep127};
    case DType::F16:
      return {5, 10, 65504};
    case DType::BF16:
      return {8, 7, 0x1.fep127};
    case DType::E4M3:
      return {4, 3, 448};
    case DType::E5M2:
      return {5, 2, 57344};
    default:
      throw std::invalid_argument("the reference needs a floating-point dtype");
  }
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double normal_cdf(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }

// GELU's tanh argument, doubled: (1 + tanh(u)) / 2 is sigmoid(2u), which FP64 resolves in the far tail too.
double gelu_argument(double x) { return 2 * x * (0.79788456 + 0.03567741 * x * x); }

}  // namespace

double largest(DType dtype) { return format_of(dtype).largest; }

double spacing(DType dtype, double value) {
  const Format format = format_of(dtype);
  const double magnitude = std::fmin(std::fabs(value), format.largest);
  return std::ldexp(1.0, format.exponent_of(magnitude) - format.mantissa_bits);
}

double round_to(DType dtype, double value) {
  if (std::isnan(value)) return kNan;
  const double step = spacing(dtype, value);
  const double rounded = std::nearbyint(value / step) * step;
  if (std::fabs(rounded) <= largest(dtype)) return rounded;
  return std::copysign(is_fp8(dtype) ? largest(dtype) : kInf, value);
}

double decode(DType dtype, std::uint32_t code) {
  const Format format = format_of(dtype);
  const std::uint32_t one = 1U << format.mantissa_bits;
  const std::uint32_t magnitude = code % format.sign();
  const int field = static_cast<int>(magnitude / one);
  const std::uint32_t significand = magnitude % one + (field == 0 ? 0 : one);
  double value =
      std::ldexp(significand, std::max(field, 1) - 1 + format.lowest_exponent() - format.mantissa_bits);
  if (value > format.largest) value = magnitude % one == 0 ? kInf : kNan;
  return (code & format.sign()) != 0 ? -value : value;
}

std::uint32_t encode(DType dtype, double value) {
  const Format format = format_of(dtype);
  if (std::isnan(value)) return format.sign() - 1;
  const std::uint32_t sign = std::signbit(value) ? format.sign() : 0;
  const double magnitude = std::fabs(round_to(dtype, value));
  if (std::isinf(magnitude)) return sign + format.sign() - (1U << format.mantissa_bits);
  const auto binades = static_cast<std::uint32_t>(format.exponent_of(magnitude) - format.lowest_exponent());
  return sign + (binades << format.mantissa_bits) +
         static_cast<std::uint32_t>(magnitude / spacing(dtype, magnitude));
}

double load(const void* data, DType dtype, std::int64_t index) {
  std::uint32_t code = 0;
  std::memcpy(&code, static_cast<const char*>(data) + index * size_of(dtype), size_of(dtype));
  return decode(dtype, code);
}

void store(void* data, DType dtype, std::int64_t index, double value) {
  const std::uint32_t code = encode(dtype, value);
  std::memcpy(static_cast<char*>(data) + index * size_of(dtype), &code, size_of(dtype));
}

double activation(Activation f, double x) {
  switch (f) {
    case Activation::Gelu:
      return x * sigmoid(gelu_argument(x));
    case Activation::QuickGelu:
      return x * sigmoid(1.702 * x);
    case Activation::Silu:
      return x * sigmoid(x);
    case Activation::Relu:
      return x > 0 ? x : 0;
    case Activation::SquaredRelu:
      return x > 0 ? x * x : 0;
    case Activation::Sigmoid:
      return sigmoid(x);
    case Activation::ExactGelu:
      return x * normal_cdf(x);
    case Activation::ClampedSwish:
      return activation(Activation::QuickGelu, x > 7 ? 7 : x);
  }
  throw std::invalid_argument("unknown activation");
}

double activation_slope(Activation f, double x) {
  const auto bell = [](double u) { return sigmoid(u) * sigmoid(-u); };
  switch (f) {
    case Activation::Gelu:
      return x * bell(gelu_argument(x)) * 2 * (0.79788456 + 0.1070322243 * x * x) + sigmoid(gelu_argument(x));
    case Activation::QuickGelu:
      return 1.702 * x * bell(1.702 * x) + sigmoid(1.702 * x);
    case Activation::Silu:
      return x * bell(x) + sigmoid(x);
    case Activation::Relu:
      return x > 0 ? 1 : 0;
    case Activation::SquaredRelu:
      return x > 0 ? 2 * x : 0;
    case Activation::Sigmoid:
      return bell(x);
    case Activation::ExactGelu:
      return normal_cdf(x) + x * std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
    case Activation::ClampedSwish:
      return x > 7 ? 0 : activation_slope(Activation::QuickGelu, x);
  }
  throw std::invalid_argument("unknown activation");
}

double gate(Activation f, double b) {
  return f == Activation::ClampedSwish ? std::clamp(b, -7.0, 7.0) + 1 : b;
}

double gate_slope(Activation f, double b) {
  return f == Activation::ClampedSwish && std::fabs(b) > 7 ? 0 : 1;
}

float scale_from_amax(float amax, DType fp8, ScaleRule rule, float cap) {
  if (amax < rule.amax_epsilon) amax = rule.amax_epsilon;
  if (amax == 0 || !std::isfinite(amax)) return 1;
  double scale = round_to(DType::F32, largest(fp8) / amax);
  if (std::isinf(scale)) scale = cap;
  return static_cast<float>(rule.power_of_two ? std::ldexp(1.0, std::ilogb(scale)) : scale);
}

int e8m0_from_amax(float amax, DType fp8) {
  const double ratio = round_to(DType::F32, amax * round_to(DType::F32, 1 / largest(fp8)));
  return static_cast<int>(std::clamp(std::ceil(std::log2(ratio)) + 127, 0.0, 254.0));
}

double e8m0_value(int code) { return code == 255 ? kNan : std::ldexp(1.0, code - 127); }

std::int64_t scale_offset(Scaling scaling, Direction direction, bool swizzled, const Scales& scales,
                          std::int64_t row, std::int64_t col) {
  const bool rowwise = direction == Direction::Rowwise;
  const auto at = [&](std::int64_t i, std::int64_t j) { return i * scales.cols + j; };
  const auto swizzle = [](std::int64_t p, std::int64_t k, std::int64_t n) {
    return 512 * (n * (p / 128) + k / 4) + 16 * (p % 32) + 4 * (p % 128 / 32) + k % 4;
  };
  switch (scaling) {
    case Scaling::Block1D:
      return rowwise ? at(col / 128, row) : at(row / 128, col);
    case Scaling::Block2D:
      return rowwise ? at(row / 128, col / 128) : at(col / 128, row / 128);
    case Scaling::MXFP8:
    case Scaling::MXFP8_2D:
      if (!swizzled) return rowwise ? at(row, col / 32) : at(row / 32, col);
      return rowwise ? swizzle(row, col / 32, scales.cols / 4) : swizzle(col, row / 32, scales.rows / 4);
    default:
      return 0;
  }
}

}  // namespace fuse8::reference
