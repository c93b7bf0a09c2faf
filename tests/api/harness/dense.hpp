// Between the tests' matrices and those of the FP64 references.
#pragma once

#include <cmath>

#include "harness/matrix.hpp"
#include "support/dense.hpp"

namespace fuse8::test {

inline reference::Dense to_dense(const Matrix& x) { return {x.shape().rows, x.shape().cols, x.values()}; }

// Relative, in the Frobenius norm. A NaN matches only a NaN.
inline double distance(const Matrix& got, const reference::Dense& wanted) {
  const std::vector<double> values = got.values();
  double difference = 0, size = 1e-6;
  for (std::size_t k = 0; k < values.size(); ++k) {
    if (std::isnan(values[k]) && std::isnan(wanted.values.at(k))) continue;
    difference += std::pow(values[k] - wanted.values.at(k), 2);
    size += std::pow(wanted.values[k], 2);
  }
  return std::isnan(difference) ? HUGE_VAL : std::sqrt(difference / size);
}

// What rounding a result to this dtype, after FP32 arithmetic, may add to that.
inline double rounding_distance(DType dtype) {
  return dtype == DType::F32 ? 2e-5 : dtype == DType::F16 ? 6e-4 : 5e-3;
}

// Every fifth is ignored.
inline Matrix& set_labels(Matrix& labels, Index classes) {
  Codes codes;
  for (Index i = 0; i <= labels.shape().rows; ++i) {
    codes.push_back(static_cast<std::uint32_t>(i % 5 == 3 ? -100 : (classes - 1 + 7919 * i) % classes));
  }
  return labels.set_codes(codes);
}

}  // namespace fuse8::test
