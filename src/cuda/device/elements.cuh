// Plain loads and stores of F32, F16 and BF16, for tables, for what L1 should keep, and for slow paths.
#pragma once

#include "cuda/device/convert.cuh"

namespace fuse8::cuda {

__device__ __forceinline__ float load_element(DType dtype, const void* data, std::int64_t at) {
  if (dtype == DType::F32) return static_cast<const float*>(data)[at];
  return unpack(dtype, Words<4>{static_cast<const std::uint16_t*>(data)[at]})[0];
}

__device__ __forceinline__ void store_element(DType dtype, void* data, std::int64_t at, float value) {
  if (dtype == DType::F32) {
    static_cast<float*>(data)[at] = value;
  } else {
    static_cast<std::uint16_t*>(data)[at] = static_cast<std::uint16_t>(pack<2>(dtype, {value}).w[0]);
  }
}

// The vector that starts at element `at` must be aligned.
__device__ __forceinline__ Vec load_vector(DType dtype, const void* data, std::int64_t at) {
  if (dtype == DType::F32) {
    const auto* halves = reinterpret_cast<const float4*>(static_cast<const float*>(data) + at);
    const float4 a = halves[0], b = halves[1];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  }
  const uint4 words = *reinterpret_cast<const uint4*>(static_cast<const std::uint16_t*>(data) + at);
  return unpack(dtype, Words<4>{words.x, words.y, words.z, words.w});
}

__device__ __forceinline__ void store_vector(DType dtype, void* data, std::int64_t at, const Vec& x) {
  if (dtype == DType::F32) {
    auto* halves = reinterpret_cast<float4*>(static_cast<float*>(data) + at);
    halves[0] = {x[0], x[1], x[2], x[3]};
    halves[1] = {x[4], x[5], x[6], x[7]};
  } else {
    const Words<4> words = pack<2>(dtype, x);
    *reinterpret_cast<uint4*>(static_cast<std::uint16_t*>(data) + at) = {words.w[0], words.w[1], words.w[2],
                                                                         words.w[3]};
  }
}

template <class Matrix>
__device__ __forceinline__ auto row_of(const Matrix& matrix, std::int64_t row) {
  return matrix.data + row * matrix.pitch;
}

// The row of the rotary tables for a token.
__device__ __forceinline__ std::uint32_t position_of(const Turning& turning, std::int64_t token) {
  const auto own = static_cast<std::uint32_t>(token);
  return own - own / turning.positions * turning.positions.value;
}

}  // namespace fuse8::cuda
