#include <cmath>
#include <functional>
#include <limits>

#include "harness.hpp"
#include "transformer_engine/cast.h"

namespace nvte_test {
namespace {

namespace te = transformer_engine;

constexpr std::size_t kRows = 5;
constexpr std::size_t kCols = 160;
constexpr float kEpsilon = 0.25F;

struct NormInputs {
  TestTensor x, gamma, beta, dz, add;
};

struct NormOutputs {
  TestTensor z, mu, rsigma, dx, dgamma, dbeta;
};

struct Form {
  bool layer;
  bool with_add;
  bool zero_centered;
};

void expect_norm(const NormInputs& in, const NormOutputs& out, Form form) {
  const Values x = in.x.values();
  const Values dz = in.dz.values();
  const Values beta = form.layer ? in.beta.values() : Values(kCols);
  Values g = in.gamma.values();
  for (double& weight : g) weight += form.zero_centered ? 1 : 0;
  Values dx = form.with_add ? in.add.values() : Values(x.size());
  Values z(x.size());
  Values mu(kRows);
  Values rsigma(kRows);
  Values dgamma(kCols);
  for (std::size_t i = 0; i < kRows; ++i) {
    const std::size_t row = i * kCols;
    const auto mean = [](const std::function<double(std::size_t)>& term) {
      double sum = 0;
      for (std::size_t j = 0; j < kCols; ++j) sum += term(j);
      return sum / kCols;
    };
    mu[i] = form.layer ? mean([&](std::size_t j) { return x[row + j]; }) : 0;
    rsigma[i] =
        1 / std::sqrt(mean([&](std::size_t j) { return std::pow(x[row + j] - mu[i], 2); }) + kEpsilon);
    const auto y = [&](std::size_t j) { return (x[row + j] - mu[i]) * rsigma[i]; };
    const auto d = [&](std::size_t j) { return g[j] * dz[row + j]; };
    const double mean_dy = mean([&](std::size_t j) { return d(j) * y(j); });
    const double mean_d = form.layer ? mean(d) : 0;
    for (std::size_t j = 0; j < kCols; ++j) {
      z[row + j] = g[j] * y(j) + beta[j];
      dx[row + j] += rsigma[i] * (d(j) - y(j) * mean_dy - mean_d);
      dgamma[j] += dz[row + j] * y(j);
    }
  }
  expect_holds(out.z, z);
  expect_holds(out.rsigma, rsigma);
  expect_holds(out.dx, dx);
  expect_holds(out.dgamma, dgamma);
  if (!form.layer) return;
  expect_holds(out.mu, mu);
  expect_holds(out.dbeta, column_sums(dz, kCols));
}

void forward_on_handles(const NormInputs& in, const NormOutputs& out, Form form, NVTETensor workspace) {
  if (form.layer) {
    nvte_layernorm_fwd(in.x, in.gamma, in.beta, kEpsilon, out.z, out.mu, out.rsigma, workspace, 8,
                       form.zero_centered, nullptr);
  } else {
    nvte_rmsnorm_fwd(in.x, in.gamma, kEpsilon, out.z, out.rsigma, workspace, 8, form.zero_centered, nullptr);
  }
}

void backward_on_handles(const NormInputs& in, const NormOutputs& out, Form form, NVTETensor workspace) {
  const bool centered = form.zero_centered;
  if (form.layer && form.with_add) {
    nvte_layernorm_bwd_add(in.dz, in.x, in.add, out.mu, out.rsigma, in.gamma, out.dx, out.dgamma, out.dbeta,
                           workspace, 8, centered, nullptr);
  } else if (form.layer) {
    nvte_layernorm_bwd(in.dz, in.x, out.mu, out.rsigma, in.gamma, out.dx, out.dgamma, out.dbeta, workspace, 8,
                       centered, nullptr);
  } else if (form.with_add) {
    nvte_rmsnorm_bwd_add(in.dz, in.x, in.add, out.rsigma, in.gamma, out.dx, out.dgamma, workspace, 8,
                         centered, nullptr);
  } else {
    nvte_rmsnorm_bwd(in.dz, in.x, out.rsigma, in.gamma, out.dx, out.dgamma, workspace, 8, centered, nullptr);
  }
}

// A query and a call, as a program that uses the structs makes them.
void with_struct_workspace(fuse8::Device device, const std::function<void(te::Tensor*)>& call) {
  te::Tensor workspace;
  call(&workspace);
  const fuse8::support::Buffer memory(workspace.data.buffer_size_bytes(), device);
  workspace.data.dptr = memory.data();
  call(&workspace);
  fuse8::support::synchronize(device);
}

void run_on_structs(fuse8::Device device, const NormInputs& in, const NormOutputs& out, Form form) {
  const te::Tensor x = in.x.as_struct(), gamma = in.gamma.as_struct(), beta = in.beta.as_struct();
  const te::Tensor dz = in.dz.as_struct(), add = in.add.as_struct();
  te::Tensor z = out.z.as_struct(), mu = out.mu.as_struct(), rsigma = out.rsigma.as_struct();
  te::Tensor dx = out.dx.as_struct(), dgamma = out.dgamma.as_struct(), dbeta = out.dbeta.as_struct();
  const bool centered = form.zero_centered;
  with_struct_workspace(device, [&](te::Tensor* scratch) {
    if (!form.layer) return te::rmsnorm_fwd(x, gamma, kEpsilon, &z, &rsigma, scratch, 0, centered, nullptr);
    te::layernorm_fwd(x, gamma, beta, kEpsilon, &z, &mu, &rsigma, scratch, 0, centered, nullptr);
  });
  with_struct_workspace(device, [&](te::Tensor* scratch) {
    if (form.layer && form.with_add) {
      return te::layernorm_bwd_add(dz, x, add, mu, rsigma, gamma, &dx, &dgamma, &dbeta, scratch, 0, centered,
                                   nullptr);
    }
    if (form.layer)
      return te::layernorm_bwd(dz, x, mu, rsigma, gamma, &dx, &dgamma, &dbeta, scratch, 0, centered, nullptr);
    if (form.with_add)
      return te::rmsnorm_bwd_add(dz, x, add, rsigma, gamma, &dx, &dgamma, scratch, 0, centered, nullptr);
    te::rmsnorm_bwd(dz, x, rsigma, gamma, &dx, &dgamma, scratch, 0, centered, nullptr);
  });
}

TEST_P(NvteTest, NormsMatchTheReferenceOnHandlesAndOnStructs) {
  const Dims dims = {kRows, kCols};
  const NormInputs in{random_input(dims), random_input({kCols}), random_input({kCols}), random_input(dims),
                      random_input(dims)};
  for (const NVTEScalingMode mode : kModes) {
    for (const Form form : {Form{true, false, false}, Form{true, true, true}, Form{false, false, true},
                            Form{false, true, false}}) {
      for (const bool structs : {false, true}) {
        SCOPED_TRACE(testing::Message()
                     << "layer " << form.layer << ", add " << form.with_add << ", structs " << structs);
        const NormOutputs out{output(dims, mode), plain({kRows}),
                              plain({kRows}),     plain(dims, DType::kBFloat16),
                              plain({kCols}),     plain({kCols})};
        if (structs) {
          run_on_structs(device, in, out, form);
        } else {
          with_workspace([&](NVTETensor workspace) { forward_on_handles(in, out, form, workspace); });
          with_workspace([&](NVTETensor workspace) { backward_on_handles(in, out, form, workspace); });
        }
        expect_norm(in, out, form);
      }
    }
  }
}

TEST_P(NvteTest, ANormQueryNeedsNeitherMemoryNorScales) {
  for (const NVTEScalingMode mode : kModes) {
    const TensorWrapper x(nullptr, {2, 32}, DType::kFloat32);
    const TensorWrapper gamma(nullptr, {32}, DType::kFloat32);
    const TensorWrapper rsigma(nullptr, {2}, DType::kFloat32);
    TensorWrapper z(mode);
    z.set_rowwise_data(nullptr, DType::kFloat8E4M3, {2, 32});
    TestTensor workspace(device);
    nvte_rmsnorm_fwd(x.data(), gamma.data(), 0, z.data(), rsigma.data(), workspace, 0, false, nullptr);
    ASSERT_EQ(workspace.wrapper.dtype(), DType::kByte);

    workspace.allocate(kNVTERowwiseData, DType::kByte, {workspace.wrapper.numel()});
    const Values ones(64, 1);
    const TestTensor out = output({2, 32}, mode, Directions::Rowwise);
    const TestTensor real[] = {plain({2, 32}, DType::kFloat32, ones),
                               plain({32}, DType::kFloat32, Values(32, 1)), plain({2})};
    nvte_rmsnorm_fwd(real[0], real[1], 0, out, real[2], workspace, 0, false, nullptr);
    expect_holds(out, ones);
  }
}

TEST_P(NvteTest, ANormOfNoRowsHasZeroGradients) {
  const TestTensor none = plain({0, 4});
  const TestTensor statistic = plain({0});
  const TestTensor gamma = random_input({4});
  const TestTensor dgamma = plain({4});
  with_workspace([&](NVTETensor workspace) {
    nvte_rmsnorm_bwd(none, none, statistic, gamma, none, dgamma, workspace, 0, false, nullptr);
  });
  EXPECT_EQ(dgamma.values(), Values(4));
}

void set_switches(bool forward, bool backward, bool weight_dtype) {
  nvte_enable_cudnn_norm_fwd(forward);
  nvte_enable_cudnn_norm_bwd(backward);
  nvte_enable_zero_centered_gamma_in_weight_dtype(weight_dtype);
}

// With x = [1, -1] and dz = [1, 1], z and dx both start with gamma + 1. BF16 rounds that down to a tie of
// E4M3, so even MXFP8 output shows which one was used.
TEST_P(NvteTest, SwitchesDecideTheRoundingOfGammaPlusOne) {
  constexpr double kRounded = 1.0625;
  constexpr double kExact = kRounded + 0x1p-11;
  const TestTensor x = plain({1, 2}, DType::kFloat32, {1, -1});
  const TestTensor dz = plain({1, 2}, DType::kFloat32, {1, 1});
  const TestTensor gamma = plain({2}, DType::kBFloat16, {kExact - 1, kExact - 1});
  const TestTensor mxfp8 = output({1, 2}, NVTE_MXFP8_1D_SCALING, Directions::Rowwise);
  const TestTensor result = plain({1, 2});
  const TestTensor rsigma = plain({1});
  const TestTensor dgamma = plain({2});
  const auto normalize = [&](NVTETensor z) {
    with_workspace(
        [&](NVTETensor workspace) { nvte_rmsnorm_fwd(x, gamma, 0, z, rsigma, workspace, 0, true, nullptr); });
  };
  for (int bits = 0; bits < 8; ++bits) {
    SCOPED_TRACE(bits);
    const bool forward = (bits & 1) != 0;
    const bool backward = (bits & 2) != 0;
    const bool weight_dtype = (bits & 4) != 0;
    set_switches(forward, backward, weight_dtype);
    normalize(result);
    EXPECT_NEAR(result.values()[0], forward && weight_dtype ? kRounded : kExact, 1e-5);

    with_workspace([&](NVTETensor workspace) {
      nvte_rmsnorm_bwd(dz, x, rsigma, gamma, result, dgamma, workspace, 0, true, nullptr);
    });
    EXPECT_NEAR(result.values()[0], backward && weight_dtype ? kRounded : kExact, 1e-5);

    normalize(mxfp8);
    nvte_dequantize(mxfp8, result, nullptr);
    EXPECT_EQ(result.values()[0], weight_dtype ? 1.0 : 1.125);
  }
  set_switches(false, false, false);
}

TEST_P(NvteTest, NormsRefuseBadArgumentsAndWriteNothing) {
  const TestTensor x = random_input({4, 8});
  const TestTensor gamma = random_input({8});
  const TestTensor z = output({4, 8});
  const TestTensor rsigma = plain({4});
  const TestTensor scratch = plain({1 << 20}, DType::kByte);
  const auto refuses = [&](const char* part, NVTETensor in, NVTETensor weight, NVTETensor out,
                           NVTETensor statistic, NVTETensor workspace) {
    expect_refused(part,
                   [&] { nvte_rmsnorm_fwd(in, weight, 0, out, statistic, workspace, 0, false, nullptr); });
  };
  refuses("nvte_rmsnorm_fwd: workspace is null", x, gamma, z, rsigma, nullptr);
  refuses("x is [2, 2, 8]; it needs exactly 2 dimensions", random_input({2, 2, 8}), gamma, z, rsigma,
          scratch);
  refuses("gamma is [2, 4]; it needs to be a vector", x, random_input({2, 4}), z, rsigma, scratch);
  refuses("gamma is [1, 7]", x, random_input({7}), z, rsigma, TestTensor(device));
  refuses("z is [8, 4]; it needs the shape of x, [4, 8]", x, gamma, output({8, 4}), rsigma, scratch);
  refuses("rsigma is BF16", x, gamma, z, plain({4}, DType::kBFloat16), scratch);
  for (const float epsilon : {-1.0F, std::numeric_limits<float>::quiet_NaN()}) {
    expect_refused("epsilon",
                   [&] { nvte_rmsnorm_fwd(x, gamma, epsilon, z, rsigma, scratch, 0, false, nullptr); });
  }

  const TestTensor dx = plain({4, 8}, DType::kBFloat16);
  const TestTensor dgamma = plain({8});
  expect_refused("workspace has 1 bytes", [&] {
    nvte_rmsnorm_bwd(x, x, rsigma, gamma, dx, dgamma, plain({1}, DType::kByte), 0, false, nullptr);
  });
  expect_refused("add has no rowwise data", [&] {
    nvte_rmsnorm_bwd_add(x, x, TestTensor(device), rsigma, gamma, dx, dgamma, scratch, 0, false, nullptr);
  });
  expect_refused("dbeta", [&] {
    nvte_layernorm_bwd(x, x, rsigma, rsigma, gamma, dx, dgamma, TestTensor(device), scratch, 0, false,
                       nullptr);
  });
  expect_refused("rmsnorm_fwd: z is null", [&] {
    te::rmsnorm_fwd(x.as_struct(), gamma.as_struct(), 0, nullptr, nullptr, nullptr, 0, false, nullptr);
  });
  for (const TestTensor* out : {&z, &rsigma, &dx, &dgamma}) EXPECT_TRUE(out->untouched());
}

}  // namespace
}  // namespace nvte_test
