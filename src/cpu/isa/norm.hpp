// The norms' sums and per-element formulas, on one run of a row.
#pragma once

#include "cpu/isa/convert.hpp"
#include "cpu/kernels.hpp"
#include "numerics/norm.hpp"

namespace fuse8::cpu::FUSE8_ISA {

// Term j of a sum goes to lane j % 32, whatever the vector width and alignment; the lanes are added up in
// double.
inline constexpr Index kLanes = 32;

FUSE8_INLINE double add_lanes(const float* lanes) {
  double totals[4] = {};
  for (Index first = 0; first < kLanes; first += 4) {
    for (Index k = 0; k < 4; ++k) totals[k] += static_cast<double>(lanes[first + k]);
  }
  return (totals[0] + totals[2]) + (totals[1] + totals[3]);
}

template <class Term>
FUSE8_INLINE double sum_in_lanes(Index count, Term term) {
  float lanes[kLanes] = {};
  const Index tail = count & (kLanes - 1);
  const Index whole = count - tail;
  for (Index j = 0; j < whole; j += kLanes) {
    for (Index k = 0; k < kLanes; ++k) lanes[k] += term(j + k);
  }
  for (Index k = 0; k < tail; ++k) lanes[k] += term(whole + k);
  return add_lanes(lanes);
}

FUSE8_INLINE void fetch(const Upcoming& upcoming, Index j) {
  __builtin_prefetch(upcoming.first.start + j * upcoming.first.element_size, 0, 2);
  __builtin_prefetch(upcoming.second.start + j * upcoming.second.element_size, 0, 2);
}

// Calls body(j, lane) for each element.
template <class Body>
FUSE8_INLINE void in_lanes(Index count, const Upcoming& upcoming, Body body) {
  const Index whole = count - count % kLanes;
  for (Index j = 0; j < whole; j += kLanes) {
    fetch(upcoming, j);
#pragma omp simd
    for (Index k = 0; k < kLanes; ++k) body(j + k, k);
  }
  for (Index j = whole; j < count; ++j) body(j, j - whole);
}

// One pass, about a pivot near the mean: the mean of the run's first values.
template <DType kType>
Moments moments_of(const void* x, Index count, bool centered, const Upcoming& upcoming) {
  const Index sampled = count < 2 * kLanes ? count : 2 * kLanes;
  const double sample =
      centered ? sum_in_lanes(sampled, [=](Index j) { return decode_one<kType>(x, j); }) : 0.0;
  const auto pivot = static_cast<float>(sample / static_cast<double>(sampled));
  float sums[kLanes] = {};
  float squares[kLanes] = {};
  const auto add = [&](Index lane, float value) {
    sums[lane] += value - pivot;
    squares[lane] = numerics::mad(value - pivot, value - pivot, squares[lane]);
  };
  const Index whole = count - count % kLanes;
  for (Index j = 0; j < whole; j += kLanes) {
    fetch(upcoming, j);
    float values[kLanes];
    for (Index k = 0; k < kLanes; k += 8) decode_eight<kType>(x, j + k, values + k);
#pragma omp simd
    for (Index k = 0; k < kLanes; ++k) add(k, values[k]);
  }
  for (Index j = whole; j < count; ++j) add(j - whole, decode_one<kType>(x, j));
  return {pivot, add_lanes(sums), add_lanes(squares)};
}

inline Moments moments(DType dtype, const void* x, Index count, bool centered, const Upcoming& upcoming) {
  if (dtype == DType::BF16) return moments_of<DType::BF16>(x, count, centered, upcoming);
  if (dtype == DType::F16) return moments_of<DType::F16>(x, count, centered, upcoming);
  return moments_of<DType::F32>(x, count, centered, upcoming);
}

inline GradSums grad_sums(const float* x, const float* dz, const float* gamma, RowStatistics row,
                          float* dgamma, float* dbeta, Index count, const Upcoming& upcoming) {
  float sum_d[kLanes] = {};
  float sum_dy[kLanes] = {};
  in_lanes(count, upcoming, [&](Index j, Index lane) {
    const float grad = dz[j];
    const float y = numerics::standardize(x[j], row.mu, row.rsigma);
    const float d = gamma[j] * grad;
    sum_d[lane] += d;
    sum_dy[lane] = numerics::mad(d, y, sum_dy[lane]);
    dgamma[j] = numerics::mad(grad, y, dgamma[j]);
    dbeta[j] += grad;
  });
  return {add_lanes(sum_d), add_lanes(sum_dy)};
}

template <DType kRounding>
void add_one(float* gamma, Index count) {
  for (Index j = 0; j < count; ++j) {
    gamma[j] = numerics::effective_gamma(gamma[j], GammaMode::ZeroCenteredRounded, kRounding);
  }
}

inline void apply_gamma_mode(GammaMode mode, DType dtype, float* gamma, Index count) {
  if (mode == GammaMode::Plain) return;
  if (mode == GammaMode::ZeroCentered || dtype == DType::F32) {
    add_one<DType::F32>(gamma, count);
  } else if (dtype == DType::F16) {
    add_one<DType::F16>(gamma, count);
  } else {
    add_one<DType::BF16>(gamma, count);
  }
}

template <DType kType>
void normalize_from(const void* __restrict x, const float* __restrict gamma, const float* __restrict beta,
                    RowStatistics row, float* __restrict z, Index count) {
  const auto output = [=](float value, Index j) {
    return numerics::norm_output(value, row.mu, row.rsigma, gamma[j], beta[j]);
  };
  Index j = 0;
  for (; j + 8 <= count; j += 8) {
    float values[8];
    decode_eight<kType>(x, j, values);
#pragma omp simd
    for (Index k = 0; k < 8; ++k) z[j + k] = output(values[k], j + k);
  }
  for (; j < count; ++j) z[j] = output(decode_one<kType>(x, j), j);
}

inline void normalize(DType dtype, const void* x, const float* gamma, const float* beta, RowStatistics row,
                      float* z, Index count) {
  if (dtype == DType::BF16) return normalize_from<DType::BF16>(x, gamma, beta, row, z, count);
  if (dtype == DType::F16) return normalize_from<DType::F16>(x, gamma, beta, row, z, count);
  normalize_from<DType::F32>(x, gamma, beta, row, z, count);
}

inline void input_grad(float* x, const float* dz, const float* gamma, RowStatistics row, float mean_d,
                       float mean_dy, Index count, const Upcoming& upcoming) {
  in_lanes(count, upcoming, [=](Index j, Index /*lane*/) {
    const float y = numerics::standardize(x[j], row.mu, row.rsigma);
    x[j] = numerics::norm_input_grad(gamma[j] * dz[j], y, mean_d, mean_dy, row.rsigma);
  });
}

}  // namespace fuse8::cpu::FUSE8_ISA
