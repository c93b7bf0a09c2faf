// The norms' sums and per-element formulas, on one run of a row.
#pragma once

#include "cpu/kernels.hpp"
#include "numerics/norm.hpp"

namespace fuse8::cpu::FUSE8_ISA {

// Term j goes to lane j % 32, whatever the vector width and alignment; the lanes are added up in double.
template <class Lane, class Term>
FUSE8_INLINE double sum_in_lanes(Index count, Term term) {
  constexpr Index kLanes = 32;
  Lane lanes[kLanes] = {};
  const Index tail = count & (kLanes - 1);
  const Index whole = count - tail;
  for (Index j = 0; j < whole; j += kLanes) {
    for (Index k = 0; k < kLanes; ++k) lanes[k] += static_cast<Lane>(term(j + k));
  }
  for (Index k = 0; k < tail; ++k) lanes[k] += static_cast<Lane>(term(whole + k));

  double totals[4] = {};
  for (Index first = 0; first < kLanes; first += 4) {
    for (Index k = 0; k < 4; ++k) totals[k] += static_cast<double>(lanes[first + k]);
  }
  return (totals[0] + totals[2]) + (totals[1] + totals[3]);
}

// Double lanes: rsigma magnifies an error in the mean, by hundreds on a nearly constant row.
inline double sum(const float* values, Index count) {
  return sum_in_lanes<double>(count, [=](Index j) { return values[j]; });
}

inline double sum_of_squares(const float* values, float centre, Index count) {
  return sum_in_lanes<float>(count, [=](Index j) { return (values[j] - centre) * (values[j] - centre); });
}

inline GradSums grad_sums(const float* x, const float* dz, const float* gamma, RowStatistics row,
                          Index count) {
  const auto d = [=](Index j) { return gamma[j] * dz[j]; };
  const auto dy = [=](Index j) { return d(j) * numerics::standardize(x[j], row.mu, row.rsigma); };
  return {sum_in_lanes<float>(count, d), sum_in_lanes<float>(count, dy)};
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
