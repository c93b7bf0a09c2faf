// FP64 results that carry a bound on the error of computing them in FP32.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "harness/matrix.hpp"

namespace fuse8::test {

// Twice the relative error of one FP32 rounding.
inline constexpr double kRounding = 0x1p-23;
// And twice the absolute error of one whose result is subnormal.
inline constexpr double kUnderflow = 0x1p-149;

// Errors add up in absolute terms, so a bound stays true where the values cancel.
struct Approx {
  double value = 0;
  double error = 0;
};

inline Approx rounded(double value, double error) {
  if (value == 0 && error == 0) return {value};
  return {value, error + kRounding * std::fabs(value) + kUnderflow};
}
inline Approx operator+(Approx a, Approx b) { return rounded(a.value + b.value, a.error + b.error); }
inline Approx operator-(Approx a, Approx b) { return rounded(a.value - b.value, a.error + b.error); }
inline Approx operator*(Approx a, Approx b) {
  return rounded(a.value * b.value, std::fabs(a.value) * b.error + (std::fabs(b.value) + b.error) * a.error);
}

// An FP32 sum in any order. Its roundings are a random walk, and the bound is eight standard deviations of
// the worst order: one term after another, all of one sign.
class Sum {
 public:
  void add(Approx term) {
    value_ += term.value;
    error_ += term.error;
    magnitude_ += std::fabs(term.value);
    count_ += 1;
  }
  [[nodiscard]] Approx total() const {
    return {value_, error_ + (4 + std::sqrt(count_)) * kRounding * magnitude_};
  }
  [[nodiscard]] Approx mean() const { return total() * rounded(1 / count_, 0); }

 private:
  double value_ = 0;
  double error_ = 0;
  double magnitude_ = 0;
  double count_ = 0;
};

// The FP32 values that a right implementation may hold.
struct Range {
  float low = 0;
  float high = 0;
};

inline Range range_of(Approx a) {
  const double error = std::isfinite(a.value) ? a.error : 0;
  if (error == 0) return {static_cast<float>(a.value), static_cast<float>(a.value)};  // Keeps -0.
  return {static_cast<float>(a.value - error), static_cast<float>(a.value + error)};
}

// Where a matrix of values comes from, which decides the finer rules of storing it.
enum class Origin : std::uint8_t {
  Exact,  // Every bit is known, the sign of zero included.
  Activation,
  Norm,
  Other,
};

struct Expected {
  Shape shape{};
  Origin origin = Origin::Other;
  DType input = DType::F32;  // The dtype of the high-precision input; F32 for FP8.
  std::vector<Approx> values{};
};

// The values that the test gave the matrix.
Expected exactly(const Matrix& matrix);

// One row of totals.
Expected totals(const std::vector<Sum>& sums);

// Each code must be the rounding of some value in its range.
void expect_roundings(const std::string& what, DType dtype, Index cols, const Codes& codes,
                      const std::vector<Range>& ranges, bool exact);

void expect_values(const Matrix& got, const Expected& expected);

}  // namespace fuse8::test
