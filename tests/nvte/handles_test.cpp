#include <atomic>
#include <cstddef>
#include <cstdint>
#include <set>
#include <stdexcept>
#include <thread>
#include <utility>

#include "fuse8/system.hpp"
#include "harness.hpp"

namespace nvte_test {
namespace {

namespace te = transformer_engine;

static_assert(sizeof(NVTEShape) == 128 && offsetof(NVTEShape, ndim) == 120);
static_assert(sizeof(NVTEBasicTensor) == 144 && offsetof(NVTEBasicTensor, shape) == 16);
static_assert(sizeof(NVTETensorPack) == 88 && sizeof(TensorWrapper) == sizeof(NVTETensor));

TEST(Handles, ANewTensorAndANullHandleReadAlike) {
  const TensorWrapper fresh;
  for (NVTETensor handle : {fresh.data(), NVTETensor{}}) {
    for (int param = 0; param <= kNVTEColumnwiseAmax; ++param) {
      const te::SimpleTensor buffer = nvte_get_tensor_param(handle, static_cast<NVTETensorParam>(param));
      EXPECT_FALSE(buffer.has_data());
    }
    EXPECT_EQ(nvte_tensor_type(handle), kNVTEFloat32);
    EXPECT_EQ(nvte_tensor_element_size(handle), 4U);
    EXPECT_EQ(nvte_tensor_size_bytes(handle), 0U);
    EXPECT_EQ(nvte_tensor_scaling_mode(handle), kPerTensor);
    nvte_zero_tensor(handle, nullptr);
  }
  EXPECT_EQ(fresh.ndim(), 1U);
  EXPECT_EQ(fresh.get_nvfp4_e4m3_max(), 448);
  expect_refused("nvte_tensor_shape: the handle is null", [] { nvte_tensor_shape(nullptr); });
}

TEST(Handles, TheWrapperStoresWhatItIsGiven) {
  float memory[5] = {};
  TensorWrapper tensor(&memory[0], Dims{2, 3}, DType::kFloat8E4M3, &memory[1], &memory[2], &memory[3]);
  tensor.set_columnwise_data(&memory[4], DType::kFloat8E4M3, {3, 2})
      .set_columnwise_amax(nullptr, DType::kByte, {1});
  tensor.set_row_scaled_nvfp4(true);
  tensor.set_nvfp4_e4m3_max(256);
  const TensorWrapper moved = std::move(tensor);
  const std::vector<void*> pointers = {moved.dptr(), moved.amax(), moved.scale(), moved.scale_inv(),
                                       moved.columnwise_dptr()};
  for (std::size_t k = 0; k < pointers.size(); ++k) EXPECT_EQ(pointers[k], &memory[k]);
  EXPECT_EQ(dims_of(moved.columnwise_shape()), Dims({3, 2}));
  EXPECT_EQ(dims_of(moved.scale_inv_shape()), Dims{1});
  EXPECT_EQ(moved.size(1), 3U);
  EXPECT_EQ(moved.bytes(), 6U);
  EXPECT_EQ(moved.get_columnwise_amax().dtype, kNVTEByte);
  EXPECT_TRUE(moved.get_row_scaled_nvfp4());
  EXPECT_EQ(moved.get_nvfp4_e4m3_max(), 256);
}

TEST(Handles, ColumnwiseDataAloneGivesTheLogicalShape) {
  for (const NVTEScalingMode mode : kModes) {
    TensorWrapper tensor(mode);
    tensor.set_columnwise_data(nullptr, DType::kFloat4E2M1, {5, 1, 3});
    EXPECT_EQ(dims_of(tensor.shape()), mode == NVTE_MXFP8_1D_SCALING ? Dims({5, 1, 3}) : Dims({1, 3, 5}));
    EXPECT_EQ(tensor.element_size_bits(), 4U);
    EXPECT_EQ(tensor.bytes(), 7U);
    expect_refused("4 bits", [&] { tensor.element_size(); });
  }
  expect_refused("scaling mode 100", [] { TensorWrapper(NVTE_INVALID_SCALING).shape(); });
}

TEST(Handles, ParametersAreChecked) {
  TensorWrapper tensor;
  NVTETensor handle = tensor.data();
  NVTEBasicTensor value{nullptr, kNVTEInt16, nvte_make_shape(nullptr, 15)};
  nvte_set_tensor_param(&handle, kNVTEAmax, &value);
  EXPECT_EQ(dims_of(tensor.get_amax().shape), Dims(15));
  std::size_t written = 0;
  nvte_get_tensor_param_v2(handle, kNVTEScale, nullptr, 0, &written);
  EXPECT_EQ(written, sizeof(value));

  expect_refused("amax is Int16", [&] { tensor.amax(); });
  expect_refused("no dimension 1", [&] { tensor.size(1); });
  expect_refused("ndim is 16", [] { nvte_make_shape(nullptr, 16); });
  for (const int largest : {0, 114688}) {  // Since TransformerEngine 2.21, like the dtype.
    tensor.set_nvfp4_e4m3_max(largest);
    EXPECT_EQ(tensor.get_nvfp4_e4m3_max(), largest);
  }
  EXPECT_EQ(transformer_engine::SimpleTensor(NVTEBasicTensor{nullptr, kNVTEFloat8UE5M3, {{5}, 1}})
                .buffer_size_bytes(),
            5);
  expect_refused("0, 256, 448 or 114688", [&] { tensor.set_nvfp4_e4m3_max(447); });
  expect_refused("param is 7", [&] { nvte_get_tensor_param(handle, kNVTEWithGEMMSwizzledScales); });
  expect_refused("param is 10", [&] { nvte_set_tensor_param_v2(handle, kNVTENumTensorParams, &value, 144); });
  expect_refused("has 143 bytes",
                 [&] { nvte_get_tensor_param_v2(handle, kNVTEScale, &value, 143, nullptr); });
  expect_refused("buffer is null", [&] { nvte_set_tensor_param(&handle, kNVTEScale, nullptr); });
  expect_refused("handle is null", [&] { nvte_set_tensor_param(nullptr, kNVTEScale, &value); });
  expect_refused("pointer is null", [] { nvte_memset(nullptr, 0, 0, nullptr); });
  value.shape.ndim = 16;
  expect_refused("16 dimensions", [&] { nvte_set_tensor_param(&handle, kNVTEScale, &value); });
}

TEST(Handles, ADestroyedHandleStaysDeadWhenItsSlotIsReused) {
  NVTETensor stale = nvte_create_tensor(kPerTensor);
  nvte_destroy_tensor(stale);
  const TensorWrapper successor(NVTE_BLOCK_SCALING_1D);
  int local = 0;
  for (void* handle : {stale, static_cast<void*>(&local)}) {
    expect_refused("not a live tensor", [&] { nvte_tensor_data(handle); });
    NVTETensor list[] = {successor.data(), handle};
    expect_refused("not a live tensor", [&] { nvte_destroy_tensors(list, 2); });
  }
  expect_refused("nvte_destroy_tensor: handle", [&] { nvte_destroy_tensor(stale); });
  nvte_destroy_tensor(nullptr);
  EXPECT_EQ(successor.scaling_mode(), NVTE_BLOCK_SCALING_1D);
}

TEST(Handles, ListsAndPacksHoldDistinctTensors) {
  te::MultiTensorWrapper many;
  many = te::MultiTensorWrapper(1000, NVTE_MXFP8_1D_SCALING);
  EXPECT_EQ(std::set<void*>(many.begin(), many.end()).size(), 1000U);
  EXPECT_EQ(nvte_tensor_scaling_mode(many[999]), NVTE_MXFP8_1D_SCALING);

  NVTETensorPack pack{};
  nvte_tensor_pack_create(&pack);
  EXPECT_EQ(nvte_tensor_ndims(pack.tensors[9]), 1U);
  nvte_tensor_pack_destroy(&pack);
  expect_refused("not a live tensor", [&] { nvte_tensor_ndims(pack.tensors[9]); });
}

TEST(Handles, ThreadsNeverShareATensor) {
  std::atomic<int> mixed_up{0};
  const auto work = [&](std::size_t id) {
    for (int round = 0; round < 10; ++round) {
      std::vector<TensorWrapper> tensors(300);
      for (TensorWrapper& tensor : tensors) tensor.set_rowwise_data(nullptr, DType::kByte, {id});
      for (const TensorWrapper& tensor : tensors) mixed_up += tensor.numel() == id ? 0 : 1;
    }
  };
  std::array<std::thread, 8> threads;
  for (std::size_t id = 0; id < threads.size(); ++id) threads[id] = std::thread(work, id + 1);
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(mixed_up.load(), 0);
}

TEST(Handles, OfThreadsThatDestroyTheSameTensorOneSucceeds) {
  std::vector<NVTETensor> tensors(500);
  nvte_create_tensors(kPerTensor, tensors.data(), tensors.size());
  std::atomic<std::size_t> refused{0};
  const auto work = [&] {
    for (NVTETensor tensor : tensors) {
      const TensorWrapper other;  // It may take the slot that another thread has just freed.
      try {
        nvte_destroy_tensor(tensor);
      } catch (const std::runtime_error&) {
        ++refused;
      }
    }
  };
  std::array<std::thread, 4> threads;
  for (std::thread& thread : threads) thread = std::thread(work);
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(refused.load(), (threads.size() - 1) * tensors.size());
}

TEST(Handles, ConfigsStoreEveryAttribute) {
  const TensorWrapper tensor;
  const auto address = reinterpret_cast<std::uint64_t>(tensor.data());
  QuantizationConfigWrapper config;
  const auto read_all = [&] {
    std::vector<std::uint64_t> values(kNVTEQuantizationConfigNumAttributes);
    for (std::size_t k = 0; k < values.size(); ++k) {
      nvte_get_quantization_config_attribute(config, static_cast<NVTEQuantizationConfigAttribute>(k),
                                             &values[k], 8, nullptr);
    }
    return values;
  };
  EXPECT_EQ(read_all(), std::vector<std::uint64_t>({0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0}));
  config.set_amax_epsilon(2);
  config.set_float8_block_scale_tensor_format(te::Float8BlockScaleTensorFormat::COMPACT);
  config.set_rng_state(tensor.data());
  config.set_nvfp4_2d_quantization(true);
  config.set_use_fast_math(true);
  config.set_nvfp4_4over6_mode(kNVTENVFP44Over6MinMSE);
  config.set_nvfp4_4over6_err_use_fast_math(true);
  EXPECT_EQ(read_all(), std::vector<std::uint64_t>({0, 0x40000000, 0, 2, address, 1, 0, 1, 2, 1, 0}));

  std::size_t written = 0;
  nvte_get_quantization_config_attribute(nullptr, kNVTEQuantizationConfigAmaxEpsilon, nullptr, 0, &written);
  EXPECT_EQ(written, sizeof(float));
  expect_refused("mode is 3", [&] { config.set_nvfp4_4over6_mode(static_cast<NVTENVFP44Over6Mode>(3)); });
  expect_refused("attribute is 11", [&] {
    nvte_set_quantization_config_attribute(config, kNVTEQuantizationConfigNumAttributes, &written, 8);
  });
  NVTEQuantizationConfig stale = nvte_create_quantization_config();
  nvte_destroy_quantization_config(stale);
  expect_refused("not a live quantization config", [&] { nvte_destroy_quantization_config(stale); });
}

TEST(Handles, NonTnProductsFollowTheComputeCapability) {
  const int major = fuse8::compute_capability(fuse8::current_cuda_device().value_or(fuse8::Device())) / 10;
  EXPECT_EQ(nvte_is_non_tn_fp8_gemm_supported() == 1, major >= 10 && major != 12);
}

TEST(Structs, AShapeIsUsedLikeAVector) {
  te::Tensor tensor;
  EXPECT_FALSE(tensor.has_data());
  tensor.data.shape = Dims{2, 3};
  tensor.data.shape.push_back(4);
  EXPECT_TRUE(tensor.shape() == Dims({2, 3, 4}) && Dims({2, 3}) != tensor.shape());
  EXPECT_EQ(tensor.flat_first_dim(), 6U);
  tensor.data.shape = {7};
  const Dims copy = tensor.data.shape;
  EXPECT_EQ(copy, Dims{7});
  EXPECT_EQ(tensor.data.buffer_size_bytes(), 28U);
  tensor.clear();
  EXPECT_EQ(tensor.numel(), 0U);
  expect_refused("16 dimensions", [&] { tensor.data.shape.resize(16); });
}

}  // namespace
}  // namespace nvte_test
