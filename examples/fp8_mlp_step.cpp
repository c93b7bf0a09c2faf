// Trains x + MLP(LayerNorm(x)) in FP8, on the GPU if it has FP8 GEMMs and otherwise on the CPU.
#include <fmt/core.h>

#include <deque>
#include <random>
#include <vector>

#include "fuse8/fuse8.hpp"
#include "support/buffer.hpp"

using namespace fuse8;

int main() try {
  constexpr std::int64_t kTokens = 256, kWidth = 128, kHidden = 512;
  const std::optional<Device> gpu = current_cuda_device();
  const Device device = gpu && compute_capability(*gpu) >= 89 ? *gpu : Device::cpu();

  const Chain chain(kWidth,
                    {step::Norm{.bias = true}, step::Linear{.outputs = {kHidden}, .bias = true},
                     step::Activation{Activation::Gelu}, step::Linear{.outputs = {kWidth}, .bias = true},
                     step::Add{.skip = true}},
                    {.recipe = Recipe::speculative(), .dtype = DType::F32, .frozen = {0}});

  // fuse8 owns no memory. These few lines stand for your framework's tensors.
  std::deque<support::Buffer> buffers;
  const auto allocate = [&](std::size_t bytes) {
    return Workspace{buffers.emplace_back(bytes, device).data(), bytes};
  };
  const auto write = [&](const View& to, const std::vector<float>& values) {
    support::copy_bytes(to.data, values.data(), values.size() * sizeof(float), device);
  };
  const auto read = [&](const View& from) {
    std::vector<float> values(from.rows * from.cols);
    support::copy_bytes(values.data(), from.data, values.size() * sizeof(float), device);
    return values;
  };
  std::mt19937 random;
  const auto matrix = [&](const ChainTensor& tensor) {
    const std::int64_t rows = tensor.rows == ChainTensor::kTokens ? kTokens : tensor.rows;
    std::vector<float> values(rows * tensor.cols);
    std::normal_distribution<float> draw(tensor.name.ends_with("gamma") ? 1 : 0, tensor.dtype ? 1 : 0.05F);
    for (float& value : values) value = draw(random);
    const View view(allocate(values.size() * sizeof(float)).data, DType::F32, rows, tensor.cols, device);
    write(view, values);
    return view;
  };

  // x, gamma, beta, w1, b1, w2 and b2, and a gradient for each but x.
  std::vector<View> tensors, grads;
  for (const ChainTensor& input : chain.inputs()) {
    tensors.push_back(matrix(input));
    grads.push_back(input.has_grad ? matrix(input) : View{});
  }
  const std::vector<ConstView> inputs(tensors.begin(), tensors.end());
  const View y = matrix(chain.outputs()[0]), dy = matrix(chain.outputs()[0]);
  const ConstView output_grad = dy;
  // Each linear step keeps three guesses of scales. They may start as anything.
  auto* const guesses = static_cast<float*>(allocate(6 * sizeof(float)).data);
  const LinearState states[] = {{guesses}, {guesses + 3}};

  const ChainForward forward{inputs, {&y, 1}, allocate(chain.saved_size(kTokens)), states};
  const ChainBackward backward{forward, {&output_grad, 1}, grads};
  const Context context{
      .workspace = allocate(std::max(chain.workspace_size(forward), chain.workspace_size(backward)))};

  // The loss is the mean square of the output, so the MLP must learn to cancel the skip.
  std::vector<float> losses;
  for (int iteration = 0; iteration < 50; ++iteration) {
    chain.forward(forward, context);
    std::vector<float> values = read(y);
    float& loss = losses.emplace_back();
    for (const float value : values) loss += value * value / (kTokens * kWidth);
    for (float& value : values) value *= 2.0F / (kTokens * kWidth);
    write(dy, values);
    chain.backward(backward, context);
    for (std::size_t k = 1; k < tensors.size(); ++k) {
      std::vector<float> parameter = read(tensors[k]);
      const std::vector<float> grad = read(grads[k]);
      for (std::size_t j = 0; j < grad.size(); ++j) parameter[j] -= 2.0F * grad[j];
      write(tensors[k], parameter);
    }
  }
  fmt::print("On the {}, the loss fell from {:.3f} to {:.3f}\n", device.is_cuda() ? "GPU" : "CPU",
             losses.front(), losses.back());
  return losses.back() < losses.front() / 4 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "fp8_mlp_step: %s\n", error.what());
  return 1;
}
