// Each exported function must reach the right operation with the right arguments. The kernels' own numerics
// are tested through the C++ API.
#include <array>
#include <vector>

#include "harness.hpp"
#include "support/reference.hpp"
#include "transformer_engine/activation.h"
#include "transformer_engine/cast.h"
#include "transformer_engine/cast_transpose_noop.h"
#include "transformer_engine/recipe.h"
#include "transformer_engine/transpose.h"

namespace nvte_test {
namespace {

using fuse8::Activation;
using fuse8::reference::activation;
using fuse8::reference::activation_slope;

TEST_P(NvteTest, QuantizesAndDequantizesInEveryModeAndDirection) {
  const Dims dims = {2, 65, 160};
  const TestTensor x = random_input(dims);
  for (const NVTEScalingMode mode : kModes) {
    for (const Directions directions : {Directions::Rowwise, Directions::Columnwise, Directions::Both}) {
      const TestTensor q = output(dims, mode, directions);
      nvte_quantize(x, q, nullptr);
      expect_holds(q, x.values());
      // The two directions round differently, so only one at a time can be compared with its decoding.
      if (directions == Directions::Both) continue;

      const TestTensor back = plain(dims);
      nvte_dequantize(q, back, nullptr);
      expect_holds(q, back.values());
    }
  }
}

TEST_P(NvteTest, CastTransposeAccumulatesTheAmaxAndWritesBothInverseScales) {
  const TestTensor x = plain({2, 3}, DType::kFloat16, {1, -3, 0.5, 2, 0, -1});
  TestTensor q = output({2, 3}, kPerTensor, Directions::Both, DType::kFloat8E5M2);
  nvte_cast_transpose(x, q, nullptr);
  EXPECT_EQ(q.values(), Values({4, -12, 2, 8, 0, -4}));
  EXPECT_EQ(q.values(kNVTEColumnwiseData), Values({4, 8, -12, 0, 2, -4}));
  EXPECT_EQ(q.values(kNVTEAmax), Values{3});
  EXPECT_EQ(q.values(kNVTERowwiseScaleInv), Values{0.25});
  EXPECT_EQ(q.values(kNVTEColumnwiseScaleInv), Values{0.25});

  // The transpose may be declared in the input's shape, and a larger amax stays.
  q.allocate(kNVTEColumnwiseData, DType::kFloat8E5M2, {2, 3});
  q.allocate(kNVTEAmax, DType::kFloat32, {1}, {7});
  nvte_cast_transpose(x, q, nullptr);
  EXPECT_EQ(q.values(kNVTEColumnwiseData), Values({4, 8, -12, 0, 2, -4}));
  EXPECT_EQ(q.values(kNVTEAmax), Values{7});
}

TEST_P(NvteTest, SwizzlesMxfp8Scales) {
  const TestTensor x = random_input({130, 160});
  TestTensor q = output({130, 160}, NVTE_MXFP8_1D_SCALING);
  q.wrapper.set_with_gemm_swizzled_scales(true);
  nvte_quantize_v2(x, q, nullptr, nullptr);
  expect_holds(q, x.values());
}

TEST_P(NvteTest, AnMxfp8OutputMayBeDeclaredFlat) {
  const Dims dims = {130, 160};
  const TestTensor x = random_input(dims);
  for (const bool with_dbias : {false, true}) {
    TestTensor q = output(dims, NVTE_MXFP8_1D_SCALING);
    const auto declare = [&](const Dims& shape) {
      q.relabel(kNVTERowwiseData, DType::kFloat8E4M3, shape);
      q.relabel(kNVTEColumnwiseData, DType::kFloat8E4M3, shape);
    };
    declare(Dims{dims[0] * dims[1] - 1});
    expect_refused("must be [130, 160]", [&] { nvte_quantize(x, q, nullptr); });
    declare(Dims{dims[0] * dims[1]});
    if (with_dbias) {
      const TestTensor dbias = plain({160});
      with_workspace([&](NVTETensor workspace) { nvte_quantize_dbias(x, q, dbias, workspace, nullptr); });
    } else {
      nvte_quantize(x, q, nullptr);
    }
    declare(dims);
    expect_holds(q, x.values());
  }
}

TEST_P(NvteTest, DequantizesWithTheOtherDirectionsInverseScale) {
  TestTensor q = plain({1, 2}, DType::kFloat8E4M3, {2, 6});
  q.wrapper.set_rowwise_scale_inv(nullptr, DType::kFloat32, {1});
  q.allocate(kNVTEColumnwiseScaleInv, DType::kFloat32, {1}, {0.5});
  const TestTensor back = plain({1, 2});
  nvte_dequantize(q, back, nullptr);
  EXPECT_EQ(back.values(), Values({1, 3}));
}

TEST_P(NvteTest, ConfigShapesTheScales) {
  const TestTensor x = plain({2, 1}, DType::kFloat32, {448, 3});
  QuantizationConfigWrapper config;
  config.set_force_pow_2_scales(true);
  config.set_amax_epsilon(100);
  config.set_mxfp8_2d_quantization(true);

  const TestTensor blocks = output({2, 1}, NVTE_BLOCK_SCALING_1D, Directions::Rowwise);
  nvte_quantize_v2(x, blocks, config, nullptr);
  EXPECT_EQ(blocks.values(kNVTERowwiseScaleInv), Values({1, 0.25, 0, 0}));

  const TestTensor tiles = output({2, 1}, NVTE_MXFP8_1D_SCALING, Directions::Rowwise);
  nvte_quantize_v2(x, tiles, config, nullptr);
  EXPECT_EQ(tiles.values(), Values({448, 3}));
}

TEST_P(NvteTest, OnlyANoopFlagOfOneSkipsTheCall) {
  const TestTensor x = random_input({5, 7});
  for (const double flag : {1.0, 0.0, 2.0}) {
    const TestTensor noop = plain({1}, DType::kFloat32, {flag});
    QuantizationConfigWrapper config;
    config.set_noop_tensor(noop);
    const TestTensor casts[] = {output({5, 7}), output({5, 7}), output({5, 7})};
    nvte_quantize_noop(x, casts[0], noop, nullptr);
    nvte_cast_transpose_with_noop(x, noop, casts[1], nullptr);
    nvte_quantize_v2(x, casts[2], config, nullptr);
    const TestTensor flipped = plain({7, 5}, DType::kBFloat16);
    nvte_transpose_with_noop(x, noop, flipped, nullptr);
    const TestTensor measured = output({5, 7});
    nvte_compute_amax_with_config(x, measured, config, nullptr);
    const TestTensor scaled = output({5, 7});
    nvte_compute_scale_from_amax(scaled, config, nullptr);
    for (const TestTensor* out : {&casts[0], &casts[1], &casts[2], &flipped, &measured, &scaled}) {
      EXPECT_EQ(out->untouched(), flag == 1.0) << "flag " << flag;
    }
  }
}

TEST_P(NvteTest, AMissingNoopFlagMeansRun) {
  const TestTensor x = random_input({5, 7});
  const TestTensor q[] = {output({5, 7}), output({5, 7})};
  nvte_quantize_noop(x, q[0], nullptr, nullptr);
  nvte_cast_transpose_with_noop(x, TestTensor(device), q[1], nullptr);
  for (const TestTensor& out : q) expect_holds(out, x.values());
}

struct ActivationFunctions {
  Activation f;
  decltype(&nvte_gelu) forward;
  decltype(&nvte_dgelu) backward;
  std::array<decltype(&nvte_quantize_dbias_dgelu), 2> with_dbias;
};

const ActivationFunctions kActivations[] = {
    {Activation::Gelu, nvte_gelu, nvte_dgelu, {nvte_quantize_dbias_dgelu, nvte_cast_transpose_dbias_dgelu}},
    {Activation::Silu, nvte_silu, nvte_dsilu, {nvte_quantize_dbias_dsilu, nvte_cast_transpose_dbias_dsilu}},
    {Activation::Relu, nvte_relu, nvte_drelu, {nvte_quantize_dbias_drelu, nvte_cast_transpose_dbias_drelu}},
    {Activation::QuickGelu,
     nvte_qgelu,
     nvte_dqgelu,
     {nvte_quantize_dbias_dqgelu, nvte_cast_transpose_dbias_dqgelu}},
    {Activation::SquaredRelu,
     nvte_srelu,
     nvte_dsrelu,
     {nvte_quantize_dbias_dsrelu, nvte_cast_transpose_dbias_dsrelu}},
};

// FP8 is too coarse to tell the GELUs apart, so Float32 stands in for it in mode 0.
DType telling_dtype(NVTEScalingMode mode) {
  return mode == kPerTensor ? DType::kFloat32 : DType::kFloat8E4M3;
}

TEST_P(NvteTest, ActivationsAndTheirGradients) {
  const Dims dims = {3, 4, 40};
  const TestTensor x = random_input(dims);
  const TestTensor grad = random_input(dims);
  for (const ActivationFunctions& functions : kActivations) {
    SCOPED_TRACE(static_cast<int>(functions.f));
    Values y = x.values();
    Values dx = grad.values();
    for (std::size_t k = 0; k < y.size(); ++k) {
      dx[k] *= activation_slope(functions.f, y[k]);
      y[k] = activation(functions.f, y[k]);
    }
    for (const NVTEScalingMode mode : kModes) {
      const TestTensor out = output(dims, mode, Directions::Both, telling_dtype(mode));
      functions.backward(grad, x, out, nullptr);
      expect_holds(out, dx);
      for (const auto with_dbias : functions.with_dbias) {
        functions.forward(x, out, nullptr);
        expect_holds(out, y);
        const TestTensor dbias = plain({40});
        with_workspace([&](NVTETensor workspace) { with_dbias(grad, x, out, dbias, workspace, nullptr); });
        expect_holds(out, dx);
        expect_holds(dbias, column_sums(dx, 40));
      }
    }
  }
}

struct GateFunctions {
  Activation f;
  decltype(&nvte_geglu) forward;
  std::vector<decltype(&nvte_dgeglu)> backward;
};

TEST_P(NvteTest, GatesAndTheirGradients) {
  const GateFunctions gates[] = {
      {Activation::Gelu, nvte_geglu, {nvte_dgeglu, nvte_dgeglu_cast_transpose}},
      {Activation::Silu, nvte_swiglu, {nvte_dswiglu, nvte_dswiglu_cast_transpose}},
      {Activation::Relu, nvte_reglu, {nvte_dreglu, nvte_dreglu_cast_transpose}},
      {Activation::QuickGelu, nvte_qgeglu, {nvte_dqgeglu, nvte_dqgeglu_cast_transpose}},
      {Activation::SquaredRelu, nvte_sreglu, {nvte_dsreglu, nvte_dsreglu_cast_transpose}},
      {Activation::Sigmoid, nvte_glu, {nvte_dglu}},
  };
  constexpr std::size_t kHalf = 32;
  const TestTensor x = random_input({6, 2 * kHalf});
  const TestTensor grad = random_input({6, kHalf});
  const Values packed = x.values();
  const Values g = grad.values();
  for (const GateFunctions& functions : gates) {
    SCOPED_TRACE(static_cast<int>(functions.f));
    Values y(g.size());
    Values dx(packed.size());
    for (std::size_t k = 0; k < g.size(); ++k) {
      const std::size_t a = k + k / kHalf * kHalf;
      const std::size_t b = a + kHalf;
      y[k] = activation(functions.f, packed[a]) * packed[b];
      dx[a] = activation_slope(functions.f, packed[a]) * g[k] * packed[b];
      dx[b] = activation(functions.f, packed[a]) * g[k];
    }
    for (const NVTEScalingMode mode : kModes) {
      const TestTensor out = output({6, kHalf}, mode, Directions::Both, telling_dtype(mode));
      functions.forward(x, out, nullptr);
      expect_holds(out, y);
      for (const auto backward : functions.backward) {
        const TestTensor wide = output({6, 2 * kHalf}, mode, Directions::Both, telling_dtype(mode));
        backward(grad, x, wide, nullptr);
        expect_holds(wide, dx);
      }
    }
  }
}

TEST_P(NvteTest, CastsSumColumnsEvenWithoutRows) {
  for (const auto with_dbias : {nvte_quantize_dbias, nvte_cast_transpose_dbias}) {
    for (const std::size_t rows : Dims{68, 0}) {
      const TestTensor x = random_input({rows, 132});
      const TestTensor q = output({rows, 132});
      const TestTensor dbias = plain({132}, DType::kBFloat16);
      with_workspace([&](NVTETensor workspace) {
        EXPECT_TRUE(q.untouched() && dbias.untouched()) << "the query wrote something";
        with_dbias(x, q, dbias, workspace, nullptr);
      });
      expect_holds(q, x.values());
      expect_holds(dbias, column_sums(x.values(), 132));
    }
  }
}

TEST_P(NvteTest, Fp8TransposeSumsWithTheOutputsInverseScale) {
  TestTensor x = plain({2, 3}, DType::kFloat8E4M3, {1, 2, 3, 4, 5, 6});
  x.allocate(kNVTERowwiseScaleInv, DType::kFloat32, {1}, {8});
  TestTensor out = plain({3, 2}, DType::kFloat8E4M3);
  out.allocate(kNVTERowwiseScaleInv, DType::kFloat32, {1}, {0.5});
  const TestTensor dbias = plain({3});
  with_workspace([&](NVTETensor workspace) { nvte_fp8_transpose_dbias(x, out, dbias, workspace, nullptr); });
  EXPECT_EQ(out.values(), Values({1, 4, 2, 5, 3, 6}));
  EXPECT_EQ(dbias.values(), Values({2.5, 3.5, 4.5}));
}

TEST_P(NvteTest, MultiCastTransposeTakesRaggedAndEmptyTensors) {
  nvte_multi_cast_transpose(0, nullptr, nullptr, nullptr);
  for (const NVTEScalingMode mode : kModes) {
    std::vector<TestTensor> inputs;
    std::vector<TestTensor> outputs;
    for (const std::size_t rows : Dims{0, 129, 3}) {
      inputs.push_back(random_input({rows, 48}));
      outputs.push_back(output({rows, 48}, mode));
    }
    const NVTETensor input_list[] = {inputs[0], inputs[1], inputs[2]};
    NVTETensor output_list[] = {outputs[0], outputs[1], outputs[2]};
    nvte_multi_cast_transpose(3, input_list, output_list, nullptr);
    for (std::size_t k = 0; k < 3; ++k) expect_holds(outputs[k], inputs[k].values());
  }
}

TEST_P(NvteTest, TransposesAndSwapsDimensions) {
  const TestTensor x = random_input({33, 17});
  const TestTensor flipped = plain({17, 33}, DType::kBFloat16);
  nvte_transpose(x, flipped, nullptr);
  EXPECT_EQ(flipped.values(), transposed(x.values(), 17));

  // Each Int64 is a pair of floats: a dtype that only the translation knows.
  TestTensor pairs = plain({12}, DType::kFloat32, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  pairs.relabel(kNVTERowwiseData, DType::kInt64, {2, 3, 1});
  TestTensor swapped = plain({3, 2, 1}, DType::kInt64);
  nvte_swap_first_dims(pairs, swapped, nullptr);
  swapped.relabel(kNVTERowwiseData, DType::kFloat32, {12});
  EXPECT_EQ(swapped.values(), Values({0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11}));
}

TEST_P(NvteTest, CurrentScalingFindsTheAmaxAndThenTheScale) {
  const TestTensor x = plain({3}, DType::kBFloat16, {1, -7, 2});
  TestTensor q = output({3});
  q.allocate(kNVTEAmax, DType::kFloat32, {1}, {100});
  nvte_compute_amax(x, q, nullptr);
  EXPECT_EQ(q.values(kNVTEAmax), Values{7});
  nvte_compute_scale_from_amax(q, QuantizationConfigWrapper(), nullptr);
  EXPECT_EQ(q.values(kNVTEScale), Values{64});

  TestTensor nvfp4(device, NVTE_NVFP4_1D_SCALING);
  nvfp4.allocate(kNVTEColumnwiseAmax, DType::kFloat32, {1});
  nvte_compute_amax(x, nvfp4, nullptr);
  EXPECT_EQ(nvfp4.values(kNVTEColumnwiseAmax), Values{7});
}

TEST_P(NvteTest, DelayedScalingRollsTheHistory) {
  const TestTensor history = plain({3, 2}, DType::kFloat32, {2, 0, 7, 0, 1, 0});
  const TestTensor scale = plain({2}, DType::kFloat32, {5, 6});
  const TestTensor new_history = plain({3, 2});
  const TestTensor new_scale = plain({2});
  nvte_delayed_scaling_recipe_amax_and_scale_update(history, scale, new_history, new_scale, "max",
                                                    kNVTEFloat8E4M3, 1, nullptr);
  EXPECT_EQ(new_history.values(), Values({0, 0, 1, 0, 2, 0}));
  EXPECT_EQ(new_scale.values(), Values({32, 6}));

  nvte_delayed_scaling_recipe_amax_and_scale_update(history, scale, history, scale, "most_recent",
                                                    kNVTEFloat8E5M2, 0, nullptr);
  EXPECT_EQ(history.values(), new_history.values());
  EXPECT_EQ(scale.values(), Values({28672, 6}));
}

TEST_P(NvteTest, ZeroesDataAndAmaxAndNothingElse) {
  TestTensor tensor = plain({2}, DType::kFloat16, {1, 2});
  for (const NVTETensorParam param : {kNVTEColumnwiseData, kNVTEAmax, kNVTEScale}) {
    tensor.allocate(param, DType::kFloat32, {1}, {3});
  }
  tensor.wrapper.zero_(nullptr);
  EXPECT_EQ(tensor.values(), Values({0, 0}));
  EXPECT_EQ(tensor.values(kNVTEAmax), Values{0});
  EXPECT_EQ(tensor.values(kNVTEScale), Values{3});
  EXPECT_EQ(tensor.values(kNVTEColumnwiseData), Values{3});

  nvte_memset(tensor.wrapper.dptr(), 0x40, 2, nullptr);
  EXPECT_EQ(tensor.values(), Values({2.125, 0}));
}

}  // namespace
}  // namespace nvte_test
