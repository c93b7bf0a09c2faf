// The norms' sums and per-element formulas, on one run of a row.
#pragma once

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

// One pass, about a pivot near the mean: the mean of the run's first values. Meanwhile `upcoming` is on its
// way from memory.
inline Moments moments(const float* values, Index count, bool centered, const Upcoming& upcoming) {
  const Index sampled = count < 4 * kLanes ? count : 4 * kLanes;
  const double sample = centered ? sum_in_lanes(sampled, [=](Index j) { return values[j]; }) : 0.0;
  const auto pivot = static_cast<float>(sample / static_cast<double>(sampled));
  float sums[kLanes] = {};
  float squares[kLanes] = {};
  const auto add = [&](Index first, Index lanes) {
    for (Index k = 0; k < lanes; ++k) {
      const float deviation = values[first + k] - pivot;
      sums[k] += deviation;
      squares[k] = numerics::mad(deviation, deviation, squares[k]);
    }
  };
  const Index whole = count - count % kLanes;
  for (Index j = 0; j < whole; j += kLanes) {
    __builtin_prefetch(upcoming.read + j * upcoming.read_size, 0, 2);
    __builtin_prefetch(upcoming.write + j * upcoming.write_size, 0, 2);
    add(j, kLanes);
  }
  add(whole, count - whole);
  return {pivot, add_lanes(sums), add_lanes(squares)};
}

inline GradSums grad_sums(const float* x, const float* dz, const float* gamma, RowStatistics row,
                          Index count) {
  const auto d = [=](Index j) { return gamma[j] * dz[j]; };
  const auto dy = [=](Index j) { return d(j) * numerics::standardize(x[j], row.mu, row.rsigma); };
  return {sum_in_lanes(count, d), sum_in_lanes(count, dy)};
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

inline void normalize(float* __restrict x, const float* __restrict gamma, const float* __restrict beta,
                      RowStatistics row, Index count) {
  for (Index j = 0; j < count; ++j) x[j] = numerics::norm_output(x[j], row.mu, row.rsigma, gamma[j], beta[j]);
}

inline void input_grad(float* __restrict x, const float* __restrict dz, const float* __restrict gamma,
                       RowStatistics row, float mean_d, float mean_dy, Index count) {
  for (Index j = 0; j < count; ++j) {
    const float y = numerics::standardize(x[j], row.mu, row.rsigma);
    x[j] = numerics::norm_input_grad(gamma[j] * dz[j], y, mean_d, mean_dy, row.rsigma);
  }
}

inline void add_gamma_grad(float* __restrict dgamma, const float* __restrict x, const float* __restrict dz,
                           RowStatistics row, Index count) {
  for (Index j = 0; j < count; ++j) {
    dgamma[j] = numerics::mad(dz[j], numerics::standardize(x[j], row.mu, row.rsigma), dgamma[j]);
  }
}

}  // namespace fuse8::cpu::FUSE8_ISA
