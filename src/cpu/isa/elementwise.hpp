// Activations, arithmetic and maxima on runs of FP32 values.
#pragma once

#include <cstdint>

#include "cpu/kernels.hpp"
#include "numerics/activations.hpp"

namespace fuse8::cpu::FUSE8_ISA {

inline void activation_value(Activation f, float* values, Index count) {
  numerics::visit_activation(f, [=](const auto& function) {
    for (Index j = 0; j < count; ++j) values[j] = function.value(values[j]);
  });
}

inline void activation_slope(Activation f, float* values, Index count) {
  numerics::visit_activation(f, [=](const auto& function) {
    for (Index j = 0; j < count; ++j) values[j] = function.slope(values[j]);
  });
}

inline void add(float* __restrict values, const float* __restrict terms, Index count) {
  for (Index j = 0; j < count; ++j) values[j] += terms[j];
}

inline void multiply(float* __restrict values, const float* __restrict factors, Index count) {
  for (Index j = 0; j < count; ++j) values[j] *= factors[j];
}

inline void multiply_all(float* values, float factor, Index count) {
  for (Index j = 0; j < count; ++j) values[j] *= factor;
}

// Magnitudes order as their bits do, and compilers vectorize an integer maximum but not a float one.
inline float largest_magnitude(const float* values, Index count) {
  constexpr auto kInf = static_cast<std::int32_t>(numerics::kInfBits);
  std::int32_t largest = 0;
  for (Index j = 0; j < count; ++j) {
    const auto bits = static_cast<std::int32_t>(numerics::to_bits(values[j]) & numerics::kNanBits);
    const std::int32_t nan_mask = (kInf - bits) >> 31;
    const std::int32_t number = bits & ~nan_mask;
    largest = number > largest ? number : largest;
  }
  return numerics::from_bits(static_cast<std::uint32_t>(largest));
}

inline void raise_maxima(float* __restrict maxima, const float* __restrict values, Index count) {
  for (Index j = 0; j < count; ++j) maxima[j] = numerics::max_magnitude(maxima[j], values[j]);
}

}  // namespace fuse8::cpu::FUSE8_ISA
