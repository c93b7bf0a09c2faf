// The layer's inputs, and the same step in FP64 on the host, to compare with.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "support/reference.hpp"

namespace fuse8::example {

inline constexpr std::int64_t kTokens = 512;
inline constexpr std::int64_t kWidth = 384;
inline constexpr std::int64_t kHidden = 1280;
inline constexpr float kEpsilon = 1e-5F;

struct Matrix {
  std::int64_t rows;
  std::int64_t cols;
  std::vector<double> values;

  double operator()(std::int64_t i, std::int64_t j) const { return values[i * cols + j]; }
};

// The matrix of f(i, j), filled row by row.
template <class F>
Matrix tabulate(std::int64_t rows, std::int64_t cols, const F& f) {
  Matrix m{rows, cols, std::vector<double>(rows * cols)};
  for (std::int64_t i = 0; i < rows; ++i) {
    for (std::int64_t j = 0; j < cols; ++j) m.values[i * cols + j] = f(i, j);
  }
  return m;
}

inline Matrix transposed(const Matrix& m) {
  return tabulate(m.cols, m.rows, [&](auto i, auto j) { return m(j, i); });
}

inline Matrix product(const Matrix& a, const Matrix& b) {
  Matrix c{a.rows, b.cols, std::vector<double>(a.rows * b.cols)};
  for (std::int64_t i = 0; i < a.rows; ++i) {
    for (std::int64_t k = 0; k < a.cols; ++k) {
      const double factor = a(i, k);
      for (std::int64_t j = 0; j < b.cols; ++j) c.values[i * c.cols + j] += factor * b(k, j);
    }
  }
  return c;
}

inline Matrix times(const Matrix& a, const Matrix& b) {
  return tabulate(a.rows, a.cols, [&](auto i, auto j) { return a(i, j) * b(i, j); });
}

inline Matrix column_sums(const Matrix& m) {
  return product(tabulate(1, m.rows, [](auto, auto) { return 1.0; }), m);
}

inline Matrix row_means(const Matrix& m) {
  return product(m, tabulate(m.cols, 1, [&](auto, auto) { return 1 / static_cast<double>(m.cols); }));
}

inline double root_mean_square(const Matrix& m) {
  double sum = 0;
  for (const double value : m.values) sum += value * value;
  return std::sqrt(sum / static_cast<double>(m.values.size()));
}

inline double relative_error(const Matrix& got, const Matrix& exact) {
  const Matrix error =
      tabulate(exact.rows, exact.cols, [&](auto i, auto j) { return got(i, j) - exact(i, j); });
  return root_mean_square(error) / root_mean_square(exact);
}

// BF16 values. Each row, each column and each 128 x 128 block has a magnitude of its own, so that a scale
// read from the wrong place ruins the result.
inline Matrix random_matrix(std::int64_t rows, std::int64_t cols, double rms, std::mt19937& random) {
  std::uniform_real_distribution<double> octaves(0, 3);
  std::normal_distribution<double> normal;
  const auto magnitude = [&](auto, auto) { return std::exp2(octaves(random)); };
  const Matrix row = tabulate(rows, 1, magnitude);
  const Matrix column = tabulate(1, cols, magnitude);
  const Matrix block = tabulate((rows + 127) / 128, (cols + 127) / 128, magnitude);
  const Matrix m = tabulate(rows, cols, [&](auto i, auto j) {
    return normal(random) * row(i, 0) * column(0, j) * block(i / 128, j / 128);
  });
  const double gain = rms / root_mean_square(m);
  return tabulate(rows, cols,
                  [&](auto i, auto j) { return reference::round_to(DType::BF16, gain * m(i, j)); });
}

// y = gelu(layernorm(x) w1^T + b1) w2^T + b2, and the gradient dy that comes back.
struct Layer {
  Matrix x, gamma, beta, w1, b1, w2, b2, dy;
};

inline Layer random_layer() {
  std::mt19937 random(8);
  return {.x = random_matrix(kTokens, kWidth, 1, random),
          .gamma = random_matrix(1, kWidth, 1, random),
          .beta = random_matrix(1, kWidth, 0.1, random),
          .w1 = random_matrix(kHidden, kWidth, 0.03, random),
          .b1 = random_matrix(1, kHidden, 0.3, random),
          .w2 = random_matrix(kWidth, kHidden, 0.03, random),
          .b2 = random_matrix(1, kWidth, 0.3, random),
          .dy = random_matrix(kTokens, kWidth, 1e-3, random)};
}

// The output and the gradients, by name.
using Results = std::map<std::string, Matrix>;

inline Matrix linear(const Matrix& x, const Matrix& weight, const Matrix& bias) {
  const Matrix y = product(x, transposed(weight));
  return tabulate(y.rows, y.cols, [&](auto i, auto j) { return y(i, j) + bias(0, j); });
}

inline Results fp64_step(const Layer& in) {
  const auto narrow = [](const auto& f) { return tabulate(kTokens, kWidth, f); };
  const auto wide = [](const auto& f) { return tabulate(kTokens, kHidden, f); };

  const Matrix mu = row_means(in.x);
  const Matrix centered = narrow([&](auto i, auto j) { return in.x(i, j) - mu(i, 0); });
  const Matrix variance = row_means(times(centered, centered));
  const auto sigma = [&](std::int64_t i) { return std::sqrt(variance(i, 0) + kEpsilon); };
  const Matrix unit = narrow([&](auto i, auto j) { return centered(i, j) / sigma(i); });
  const Matrix z = narrow([&](auto i, auto j) { return unit(i, j) * in.gamma(0, j) + in.beta(0, j); });
  const Matrix h = linear(z, in.w1, in.b1);
  const Matrix a = wide([&](auto i, auto j) { return reference::activation(Activation::Gelu, h(i, j)); });

  const Matrix slope =
      wide([&](auto i, auto j) { return reference::activation_slope(Activation::Gelu, h(i, j)); });
  const Matrix dh = times(product(in.dy, in.w2), slope);
  const Matrix dz = product(dh, in.w1);
  const Matrix dunit = narrow([&](auto i, auto j) { return dz(i, j) * in.gamma(0, j); });
  const Matrix shift = row_means(dunit);
  const Matrix stretch = row_means(times(dunit, unit));
  const Matrix dx = narrow(
      [&](auto i, auto j) { return (dunit(i, j) - shift(i, 0) - unit(i, j) * stretch(i, 0)) / sigma(i); });

  return {{"y", linear(a, in.w2, in.b2)},           {"dx", dx},
          {"dgamma", column_sums(times(dz, unit))}, {"dbeta", column_sums(dz)},
          {"dw1", product(transposed(dh), z)},      {"db1", column_sums(dh)},
          {"dw2", product(transposed(in.dy), a)},   {"db2", column_sums(in.dy)}};
}

}  // namespace fuse8::example
