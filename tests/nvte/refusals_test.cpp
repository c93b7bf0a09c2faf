// Arguments that the C++ API never sees, because the translation would lose them.
#include "fuse8/error.hpp"
#include "harness.hpp"
#include "transformer_engine/activation.h"
#include "transformer_engine/cast.h"
#include "transformer_engine/cast_transpose_noop.h"
#include "transformer_engine/recipe.h"
#include "transformer_engine/transpose.h"

namespace nvte_test {
namespace {

// One buffer of a valid output, declared wrongly.
struct BadBuffer {
  NVTEScalingMode mode;
  NVTETensorParam param;
  DType dtype;
  Dims dims;
  const char* error;
};

TEST_P(NvteTest, RefusesAnOutputWithOneBadBuffer) {
  constexpr NVTEScalingMode kMxfp8 = NVTE_MXFP8_1D_SCALING;
  constexpr NVTEScalingMode kBlocks = NVTE_BLOCK_SCALING_1D;
  constexpr DType kFp8 = DType::kFloat8E4M3;
  constexpr DType kF32 = DType::kFloat32;
  constexpr DType kE8M0 = DType::kFloat8E8M0;
  const BadBuffer cases[] = {
      {kPerTensor, kNVTERowwiseData, kFp8, {8, 4}, "output is [8, 4]; it needs the shape of input, [4, 8]"},
      {kPerTensor, kNVTERowwiseData, DType::kInt32, {4, 8}, "output is Int32"},
      {kPerTensor, kNVTERowwiseData, kF32, {4, 8}, "output has a scale, which would be ignored"},
      {kPerTensor, kNVTEColumnwiseData, kFp8, {8, 3}, "columnwise is [8, 3]"},
      {kPerTensor, kNVTEColumnwiseData, DType::kFloat8E5M2, {8, 4}, "E5M2"},
      {kPerTensor, kNVTEScale, kF32, {8}, "output's scale is Float32 [8]; it needs to be one Float32"},
      {kPerTensor, kNVTEAmax, DType::kFloat16, {1}, "output's amax is Float16 [1]"},
      {kPerTensor, kNVTERowwiseScaleInv, kE8M0, {1}, "rowwise scale_inv is Float8E8M0 [1]"},
      {kPerTensor, kNVTEColumnwiseScaleInv, kF32, {0}, "output has no columnwise scale_inv"},
      {kMxfp8, kNVTERowwiseScaleInv, kE8M0, {4, 1}, "needs [128, 4]"},
      {kMxfp8, kNVTERowwiseScaleInv, kE8M0, {512}, "scaling mode 1 needs Float8E8M0 with 2 dimensions"},
      {kBlocks, kNVTERowwiseScaleInv, kE8M0, {1, 4}, "scaling mode 2 needs Float32"},
      {kBlocks, kNVTEColumnwiseScaleInv, kF32, {1, 4}, "needs [1, 8]"},
      {kBlocks, kNVTERowwiseScaleInv, kF32, {0}, "output has no rowwise scale_inv"},
  };
  const TestTensor x = random_input({4, 8});
  for (const BadBuffer& bad : cases) {
    TestTensor out = output({4, 8}, bad.mode);
    out.allocate(bad.param, bad.dtype, bad.dims);
    expect_refused(bad.error, [&] { nvte_quantize(x, out, nullptr); });
    EXPECT_TRUE(out.untouched()) << bad.error;
  }
}

TEST_P(NvteTest, RefusesBadHandlesModesAndInputs) {
  TestTensor x = random_input({4, 8});
  const TestTensor out = output({4, 8});
  const auto refuses = [](const char* part, NVTETensor input, NVTETensor result) {
    expect_refused(part, [&] { nvte_cast_transpose(input, result, nullptr); });
  };
  NVTETensor stale = nvte_create_tensor(kPerTensor);
  nvte_destroy_tensor(stale);
  refuses("nvte_cast_transpose: input is null", nullptr, out);
  refuses("nvte_cast_transpose: output: handle 0x", x, stale);
  refuses("output has neither rowwise nor columnwise data", x, TestTensor(device));
  refuses("output has scaling mode 4", x, TestTensor(device, NVTE_NVFP4_1D_SCALING));
  refuses("input has no rowwise data", TestTensor(device), out);
  refuses("E4M3", output({4, 8}), out);
  refuses("is null", TensorWrapper(nullptr, {4, 8}, DType::kFloat32).data(), out);
  EXPECT_THROW(nvte_quantize(x, nullptr, nullptr), fuse8::ArgumentError);

  TestTensor invalid(device, NVTE_INVALID_SCALING);
  invalid.allocate(kNVTERowwiseData, DType::kFloat32, {4, 8});
  refuses("input has scaling mode 100", invalid, out);

  const TestTensor nothing = plain({0, 0}, DType::kBFloat16);
  expect_refused("[0, 0]", [&] { nvte_swiglu(x, nothing, nullptr); });
  x.allocate(kNVTERowwiseScaleInv, DType::kFloat32, {1});
  refuses("input has a rowwise scale_inv", x, out);
  x.relabel(kNVTERowwiseData, DType::kBFloat16, {1ULL << 32, 1ULL << 32, 8});
  expect_refused("overflows", [&] { nvte_swiglu(x, out, nullptr); });
  EXPECT_TRUE(out.untouched());
}

TEST_P(NvteTest, RefusesBadOptionsAndSecondInputs) {
  const TestTensor x = random_input({4, 8});
  const TestTensor out = output({4, 8});
  const TestTensor dbias = plain({8});
  expect_refused("noop is null", [&] { nvte_cast_transpose_with_noop(x, nullptr, out, nullptr); });
  expect_refused("noop's rowwise data is Float32 [2]",
                 [&] { nvte_quantize_noop(x, out, plain({2}), nullptr); });
  QuantizationConfigWrapper stochastic;
  stochastic.set_stochastic_rounding(true);
  expect_refused("stochastic rounding", [&] { nvte_quantize_v2(x, out, stochastic, nullptr); });
  expect_refused("not a live quantization config", [&] { nvte_quantize_v2(x, out, x, nullptr); });
  expect_refused("grad is [2, 2, 8]", [&] { nvte_dgelu(random_input({2, 2, 8}), x, out, nullptr); });
  expect_refused("needs to be even", [&] { nvte_geglu(random_input({4, 17}), out, nullptr); });
  expect_refused("exactly 2 dimensions", [&] {
    nvte_dswiglu_cast_transpose(random_input({2, 2, 4}), x, out, nullptr);
  });
  expect_refused("workspace is null", [&] { nvte_quantize_dbias(x, out, dbias, nullptr, nullptr); });
  expect_refused("workspace has 4 bytes", [&] { nvte_quantize_dbias(x, out, dbias, plain({1}), nullptr); });
  expect_refused("dbias is [1, 7]",
                 [&] { nvte_quantize_dbias(x, out, plain({7}), TestTensor(device), nullptr); });

  const NVTETensor inputs[] = {x, x};
  NVTETensor outputs[] = {out, nullptr};
  expect_refused("tensor 1: output is null", [&] { nvte_multi_cast_transpose(2, inputs, outputs, nullptr); });
  expect_refused("inputs is null", [&] { nvte_multi_cast_transpose(2, nullptr, outputs, nullptr); });
  EXPECT_TRUE(out.untouched() && dbias.untouched());
}

TEST_P(NvteTest, RefusesBadTransposesAndRecipes) {
  const TestTensor cube = random_input({2, 3, 4});
  const TestTensor out = plain({4, 6}, DType::kBFloat16);
  expect_refused("exactly 2 dimensions", [&] { nvte_transpose(cube, out, nullptr); });
  expect_refused("needs to be BFloat16 [3, 2, 4]", [&] { nvte_swap_first_dims(cube, out, nullptr); });
  expect_refused("at least 2 dimensions", [&] { nvte_swap_first_dims(plain({4}), out, nullptr); });
  expect_refused("output's amax has a null pointer", [&] { nvte_compute_amax(cube, out, nullptr); });

  const TestTensor blocks = output({6, 4}, NVTE_BLOCK_SCALING_2D);
  expect_refused("it needs mode 0", [&] { nvte_compute_amax(cube, blocks, nullptr); });
  expect_refused("it needs mode 0",
                 [&] { nvte_fp8_transpose_dbias(blocks, out, plain({4}), TestTensor(device), nullptr); });

  TestTensor q = output({4, 6}, kPerTensor, Directions::Rowwise);
  expect_refused("config is null", [&] { nvte_compute_scale_from_amax(q, nullptr, nullptr); });
  q.wrapper.set_rowwise_scale_inv(nullptr, DType::kFloat32, {1});
  expect_refused("scale_inv has a null pointer", [&] { nvte_dequantize(q, out, nullptr); });

  const TestTensor history = plain({2, 3});
  const TestTensor scale = plain({3});
  const auto update = [&](const char* algo, NVTEDType fp8) {
    nvte_delayed_scaling_recipe_amax_and_scale_update(history, scale, history, scale, algo, fp8, 0, nullptr);
  };
  expect_refused("algo is 'mean'", [&] { update("mean", kNVTEFloat8E4M3); });
  expect_refused("fp8_dtype is Float16", [&] { update("max", kNVTEFloat16); });
  EXPECT_TRUE(out.untouched() && q.untouched() && history.untouched() && scale.untouched());
}

}  // namespace
}  // namespace nvte_test
