// LayerNorm to FP8, in both layouts and with current scaling, and back again. It needs no GPU.
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "fuse8/fuse8.hpp"

int main() {
  using fuse8::DType;
  const fuse8::Device cpu = fuse8::Device::cpu();
  const float x[2][4] = {{0, 1, 2, 3}, {13, 12, 11, 10}};
  const float gamma[4] = {1, 1, 1, 1};
  std::uint8_t q[2][4] = {}, q_t[4][2] = {};
  float mu[2] = {}, rsigma[2] = {}, amax = 0, scale_inv = 0, z[2][4] = {};

  const fuse8::NormForward args{.x = {x, DType::F32, 2, 4, cpu},
                                .gamma = {gamma, DType::F32, 1, 4, cpu},
                                .z = {.rowwise = {q, DType::E4M3, 2, 4, cpu},
                                      .columnwise = {q_t, DType::E4M3, 4, 2, cpu},
                                      .scaling = fuse8::Scaling::Current,
                                      .amax = &amax,
                                      .rowwise_scale_inv = {&scale_inv}},
                                .mu = {mu, DType::F32, 1, 2, cpu},
                                .rsigma = {rsigma, DType::F32, 1, 2, cpu}};
  const fuse8::NormOptions options{.kind = fuse8::Norm::Layer, .epsilon = 1e-5F};
  std::vector<char> scratch(fuse8::norm_workspace_size(args, options));
  fuse8::norm_forward(args, options, {.workspace = {scratch.data(), scratch.size()}});
  fuse8::dequantize(args.z, {z, DType::F32, 2, 4, cpu});

  // Each row is its mean +-1.5 and +-0.5. The larger scales to 448, and a third of that rounds to 144.
  const float unit = 1.5F / std::sqrt(1.25F + 1e-5F) / 448;
  const float codes[2][4] = {{-448, -144, 144, 448}, {448, 144, -144, -448}};
  bool right = true;
  for (int i = 0; i < 2; ++i) {
    for (int j = 0; j < 4; ++j) {
      right = right && std::abs(z[i][j] - codes[i][j] * unit) < 1e-5F && q_t[j][i] == q[i][j];
    }
  }
  std::printf("z[0] = %.4f %.4f %.4f %.4f: %s\n", z[0][0], z[0][1], z[0][2], z[0][3], right ? "ok" : "WRONG");
  return right ? 0 : 1;
}
