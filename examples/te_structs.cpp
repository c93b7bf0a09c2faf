// LayerNorm on TransformerEngine's Tensor structs, with its two-call workspace protocol. It needs no GPU.
#include <transformer_engine/normalization.h>

#include <cmath>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <vector>

namespace te = transformer_engine;

static te::Tensor floats(float* memory, const std::vector<std::size_t>& shape) {
  te::Tensor tensor;
  tensor.data.dptr = memory;
  tensor.data.shape = shape;
  tensor.data.dtype = te::DType::kFloat32;
  return tensor;
}

int main() try {
  float values[] = {0, 1, 2, 3}, ones[] = {1, 1, 1, 1}, zeros[4] = {}, result[4] = {}, statistics[2] = {};
  const te::Tensor x = floats(values, {1, 4}), gamma = floats(ones, {4}), beta = floats(zeros, {4});
  te::Tensor z = floats(result, {1, 4}), mu = floats(statistics, {1}), rsigma = floats(statistics + 1, {1});
  const int sm_count = 0;
  cudaStream_t stream = nullptr;

  te::Tensor workspace;
  te::layernorm_fwd(x, gamma, beta, 1e-5F, &z, &mu, &rsigma, &workspace, sm_count, false, stream);
  std::vector<char> memory(workspace.data.buffer_size_bytes());  // Device memory, for data on a GPU.
  workspace.data.dptr = memory.data();
  te::layernorm_fwd(x, gamma, beta, 1e-5F, &z, &mu, &rsigma, &workspace, sm_count, false, stream);

  const bool right = statistics[0] == 1.5F && std::abs(result[3] - 1.341635F) < 1e-5F;
  std::printf("mu %.1f, z[3] %.6f: %s\n", statistics[0], result[3], right ? "ok" : "WRONG");
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
