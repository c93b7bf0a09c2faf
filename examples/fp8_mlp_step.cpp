// One FP8 training step of a LayerNorm-MLP layer, forward and backward. cuBLASLt does the six products and
// fuse8 everything between them. It runs once for each recipe, and is compared with FP64.
#include <fmt/core.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <optional>
#include <vector>

#include "fp64_step.hpp"
#include "fp8_product.hpp"
#include "fuse8/fuse8.hpp"
#include "support/buffer.hpp"
#include "support/reference.hpp"

namespace fuse8::example {
namespace {

constexpr int kSkipped = 77;

struct Format {
  DType dtype;
  Scaling scaling;
};

struct Recipe {
  const char* name;
  Format activations;
  Format weights;
  Format gradients;
  bool power_of_two;
  // Of the relative L2 error. A rounding to E4M3 costs about 0.027 and one to E5M2 twice that; they add in
  // squares.
  double tolerance;
};

constexpr Recipe kPerTensor{.name = "Per-tensor scaling",
                            .activations = {DType::E4M3, Scaling::Current},
                            .weights = {DType::E4M3, Scaling::Current},
                            .gradients = {DType::E5M2, Scaling::Current},
                            .power_of_two = false,
                            .tolerance = 0.15};
constexpr Recipe kBlockwise{.name = "Block scaling",
                            .activations = {DType::E4M3, Scaling::Block1D},
                            .weights = {DType::E4M3, Scaling::Block2D},
                            .gradients = {DType::E4M3, Scaling::Block1D},
                            .power_of_two = true,
                            .tolerance = 0.11};

// fuse8 takes views and owns no memory. This holds it until the step ends.
class Arena {
 public:
  explicit Arena(Device device) : device_(device) {}

  Context with_workspace(std::size_t bytes) { return {.workspace = {allocate(bytes), bytes}}; }

  View matrix(DType dtype, std::int64_t rows, std::int64_t cols) {
    return {allocate(rows * cols * size_of(dtype)), dtype, rows, cols, device_};
  }

  // Room for a quantized matrix and its transpose, with their scales.
  Output quantized(Format format, ScaleRule rule, std::int64_t height, std::int64_t width) {
    const auto scales = [&](Direction direction) {
      const ScaleShape shape = scale_shape(format.scaling, direction, height, width);
      return Scales{allocate(shape.bytes), shape.rows, shape.cols};
    };
    return {
        .rowwise = matrix(format.dtype, height, width),
        .columnwise = matrix(format.dtype, width, height),
        .scaling = format.scaling,
        .amax = format.scaling == Scaling::Current ? static_cast<float*>(allocate(sizeof(float))) : nullptr,
        .rowwise_scale_inv = scales(Direction::Rowwise),
        .columnwise_scale_inv = scales(Direction::Columnwise),
        .rule = rule};
  }

  View upload(const Matrix& m) {
    std::vector<std::uint16_t> codes;
    codes.reserve(m.values.size());
    for (const double value : m.values) {
      codes.push_back(static_cast<std::uint16_t>(reference::encode(DType::BF16, value)));
    }
    const View view = matrix(DType::BF16, m.rows, m.cols);
    support::copy_bytes(view.data, codes.data(), codes.size() * sizeof(std::uint16_t), device_);
    return view;
  }

 private:
  void* allocate(std::size_t bytes) { return buffers_.emplace_back(bytes, device_).data(); }

  Device device_;
  std::vector<support::Buffer> buffers_;
};

Matrix download(const ConstView& view) {
  std::vector<std::byte> bytes(view.rows * view.cols * size_of(view.dtype));
  support::copy_bytes(bytes.data(), view.data, bytes.size(), view.device);
  return tabulate(view.rows, view.cols, [&](auto i, auto j) {
    return reference::load(bytes.data(), view.dtype, i * view.cols + j);
  });
}

Results fp8_step(const Layer& layer, const Recipe& recipe, Device device) {
  Arena arena(device);
  const Fp8Product multiply(device);
  const ScaleRule rule{.power_of_two = recipe.power_of_two};
  const NormOptions options{.kind = Norm::Layer, .epsilon = kEpsilon};

  // The weights are quantized once: rowwise for forward, and transposed for backward.
  const Output w1 = arena.quantized(recipe.weights, rule, kHidden, kWidth);
  const Output w2 = arena.quantized(recipe.weights, rule, kWidth, kHidden);
  quantize(Values{arena.upload(layer.w1)}, w1);
  quantize(Values{arena.upload(layer.w2)}, w2);

  // Forward. The norm and the GELU go straight to FP8, in both directions, with no BF16 copy.
  const Output z = arena.quantized(recipe.activations, rule, kTokens, kWidth);
  const NormForward norm{.x = arena.upload(layer.x),
                         .gamma = arena.upload(layer.gamma),
                         .beta = arena.upload(layer.beta),
                         .z = z,
                         .mu = arena.matrix(DType::F32, 1, kTokens),
                         .rsigma = arena.matrix(DType::F32, 1, kTokens)};
  norm_forward(norm, options, arena.with_workspace(norm_workspace_size(norm, options)));

  const View h = arena.matrix(DType::BF16, kTokens, kHidden);
  multiply(rowwise(z), rowwise(w1), h, arena.upload(layer.b1));

  const Output a = arena.quantized(recipe.activations, rule, kTokens, kHidden);
  quantize(Activated{.f = Activation::Gelu, .x = h}, a);

  const View y = arena.matrix(DType::BF16, kTokens, kWidth);
  multiply(rowwise(a), rowwise(w2), y, arena.upload(layer.b2));

  // Backward through a linear layer. The pass that quantizes the gradient also sums the bias gradient.
  struct Gradients {
    View input, weight, bias;
  };
  const auto linear_backward = [&](const Source& gradient, const Output& input, const Output& weight) {
    const std::int64_t outputs = weight.rowwise.rows;
    const std::int64_t inputs = weight.rowwise.cols;
    const Gradients d{.input = arena.matrix(DType::BF16, kTokens, inputs),
                      .weight = arena.matrix(DType::F32, outputs, inputs),
                      .bias = arena.matrix(DType::F32, 1, outputs)};
    const Output g = arena.quantized(recipe.gradients, rule, kTokens, outputs);
    const ColumnSums dbias{.out = d.bias};
    quantize_dbias(gradient, g, dbias,
                   arena.with_workspace(quantize_dbias_workspace_size(gradient, g, dbias)));
    multiply(rowwise(g), columnwise(weight), d.input);
    multiply(columnwise(g), columnwise(input), d.weight);
    return d;
  };
  const Gradients fc2 = linear_backward(Values{arena.upload(layer.dy)}, a, w2);
  const Gradients fc1 =
      linear_backward(ActivationGrad{.f = Activation::Gelu, .grad = fc2.input, .x = h}, z, w1);

  const NormBackward dnorm{.dz = fc1.input,
                           .x = norm.x,
                           .mu = norm.mu,
                           .rsigma = norm.rsigma,
                           .gamma = norm.gamma,
                           .dx = arena.matrix(DType::BF16, kTokens, kWidth),
                           .dgamma = arena.matrix(DType::F32, 1, kWidth),
                           .dbeta = arena.matrix(DType::F32, 1, kWidth)};
  norm_backward(dnorm, options, arena.with_workspace(norm_workspace_size(dnorm, options)));

  return {{"y", download(y)},
          {"dx", download(dnorm.dx)},
          {"dgamma", download(dnorm.dgamma)},
          {"dbeta", download(dnorm.dbeta)},
          {"dw1", download(fc1.weight)},
          {"db1", download(fc1.bias)},
          {"dw2", download(fc2.weight)},
          {"db2", download(fc2.bias)}};
}

// Prints the errors, and tells whether all are within the recipe's tolerance.
bool report(const Recipe& recipe, const Results& got, const Results& exact) {
  fmt::print("\n{}: relative L2 error against FP64, at most {}\n", recipe.name, recipe.tolerance);
  bool passed = true;
  for (const auto& [name, expected] : exact) {
    const double error = relative_error(got.at(name), expected);
    const bool close = error <= recipe.tolerance;
    fmt::print("  {:<8}{:>5} x {:<6}{:>10.2e}  {}\n", name, expected.rows, expected.cols, error,
               close ? "ok" : "FAILED");
    passed = passed && close;
  }
  return passed;
}

int run() {
  const std::optional<Device> device = current_cuda_device();
  const int capability = device ? compute_capability(*device) : 0;
  if (!device || capability < 89) {
    fmt::print("Skipped: FP8 products need a GPU of compute capability 8.9 or more.\n");
    return kSkipped;
  }

  fmt::print("LayerNorm-MLP step: {} tokens, {} -> {} -> {}\n", kTokens, kWidth, kHidden, kWidth);
  const Layer layer = random_layer();
  const Results exact = fp64_step(layer);
  bool passed = report(kPerTensor, fp8_step(layer, kPerTensor, *device), exact);
  if (capability == 90) {
    passed = report(kBlockwise, fp8_step(layer, kBlockwise, *device), exact) && passed;
  } else {
    fmt::print("\n{}: skipped, as cuBLASLt has it only at compute capability 9.0.\n", kBlockwise.name);
  }
  return passed ? 0 : 1;
}

}  // namespace
}  // namespace fuse8::example

int main() {
  try {
    return fuse8::example::run();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "fp8_mlp_step: %s\n", error.what());
    return 1;
  }
}
