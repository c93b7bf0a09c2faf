// Owners of the C handles. Include <transformer_engine/transformer_engine.h>, not this file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <utility>
#include <vector>

#include "../transformer_engine.h"

namespace transformer_engine {

enum class DType {
  kByte = kNVTEByte,
  kInt16 = kNVTEInt16,
  kInt32 = kNVTEInt32,
  kInt64 = kNVTEInt64,
  kFloat32 = kNVTEFloat32,
  kFloat16 = kNVTEFloat16,
  kBFloat16 = kNVTEBFloat16,
  kFloat8E4M3 = kNVTEFloat8E4M3,
  kFloat8E5M2 = kNVTEFloat8E5M2,
  kFloat8E8M0 = kNVTEFloat8E8M0,
  kFloat4E2M1 = kNVTEFloat4E2M1,
  kFloat8UE5M3 = kNVTEFloat8UE5M3,
  kNumTypes = kNVTENumTypes,
};

/// Obsolete: setting it has no effect.
enum class Float8BlockScaleTensorFormat { GEMM_READY = 0, COMPACT = 1, INVALID = 2 };

constexpr bool is_fp8_dtype(DType dtype) {
  return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2;
}
constexpr bool is_fp4_dtype(DType dtype) { return dtype == DType::kFloat4E2M1; }
constexpr bool is_high_precision_dtype(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

namespace detail {

// Lets one overload take an NVTEShape, a brace list or a contiguous container of size_t.
struct AnyShape {
  AnyShape(const NVTEShape& shape) : value(shape) {}
  AnyShape(std::initializer_list<size_t> extents) : value(nvte_make_shape(extents.begin(), extents.size())) {}
  template <class Extents, class = decltype(std::declval<const Extents&>().size())>
  AnyShape(const Extents& extents) : value(nvte_make_shape(extents.data(), extents.size())) {}

  NVTEShape value;
};

struct DestroyTensor {
  void operator()(NVTETensor tensor) const { nvte_destroy_tensor(tensor); }
};

struct DestroyConfig {
  void operator()(NVTEQuantizationConfig config) const { nvte_destroy_quantization_config(config); }
};

}  // namespace detail

/// Owns a tensor handle, but none of its buffers. It can be moved and not copied.
class TensorWrapper {
 public:
  static constexpr size_t defaultData = 1;
  static constexpr NVTEShape defaultShape = {{defaultData}, 1};
  static constexpr NVTEShape emptyShape = {{0}, 1};

  TensorWrapper() : TensorWrapper(NVTE_DELAYED_TENSOR_SCALING) {}
  explicit TensorWrapper(NVTEScalingMode mode) : tensor_(nvte_create_tensor(mode)) {}

  /// Rowwise data and its scalars. Those that are null are absent.
  TensorWrapper(void* pointer, const detail::AnyShape& extents, DType type, float* amax_pointer = nullptr,
                float* scale_pointer = nullptr, float* scale_inv_pointer = nullptr,
                const detail::AnyShape& scale_inv_extents = defaultShape,
                NVTEScalingMode mode = NVTE_DELAYED_TENSOR_SCALING)
      : TensorWrapper(mode) {
    set_rowwise_data(pointer, type, extents);
    if (amax_pointer != nullptr) set_amax(amax_pointer, DType::kFloat32, defaultShape);
    if (scale_pointer != nullptr) set_scale(scale_pointer, DType::kFloat32, defaultShape);
    const bool single = scale_inv_extents.value.ndim == 1 && scale_inv_extents.value.data[0] == 1;
    if (scale_inv_pointer != nullptr || !single) {
      set_rowwise_scale_inv(scale_inv_pointer, DType::kFloat32, scale_inv_extents);
    }
  }

  /// The handle, to pass to an operation.
  NVTETensor data() const noexcept { return tensor_.get(); }

  TensorWrapper& set_parameter(NVTETensorParam param, void* pointer, DType type,
                               const detail::AnyShape& extents) {
    return set(param, NVTEBasicTensor{pointer, static_cast<NVTEDType>(type), extents.value});
  }
  TensorWrapper& set_rowwise_data(void* pointer, DType type, const detail::AnyShape& extents) {
    return set_parameter(kNVTERowwiseData, pointer, type, extents);
  }
  TensorWrapper& set_columnwise_data(void* pointer, DType type, const detail::AnyShape& extents) {
    return set_parameter(kNVTEColumnwiseData, pointer, type, extents);
  }
  TensorWrapper& set_scale(void* pointer, DType type, const detail::AnyShape& extents) {
    return set_parameter(kNVTEScale, pointer, type, extents);
  }
  TensorWrapper& set_amax(void* pointer, DType type, const detail::AnyShape& extents) {
    return set_parameter(kNVTEAmax, pointer, type, extents);
  }
  TensorWrapper& set_rowwise_scale_inv(void* pointer, DType type, const detail::AnyShape& extents) {
    return set_parameter(kNVTERowwiseScaleInv, pointer, type, extents);
  }
  TensorWrapper& set_columnwise_scale_inv(void* pointer, DType type, const detail::AnyShape& extents) {
    return set_parameter(kNVTEColumnwiseScaleInv, pointer, type, extents);
  }
  TensorWrapper& set_columnwise_amax(void* pointer, DType type, const detail::AnyShape& extents) {
    return set_parameter(kNVTEColumnwiseAmax, pointer, type, extents);
  }
  void set_with_gemm_swizzled_scales(bool on) { set<uint8_t>(kNVTEWithGEMMSwizzledScales, on); }
  void set_row_scaled_nvfp4(bool on) { set<uint8_t>(kNVTERowScaledNVFP4, on); }
  void set_nvfp4_e4m3_max(int largest) { set(kNVTENVFP4E4M3Max, largest); }

  NVTEBasicTensor get_parameter(NVTETensorParam param) const { return get<NVTEBasicTensor>(param); }
  NVTEBasicTensor get_rowwise_data() const { return get_parameter(kNVTERowwiseData); }
  NVTEBasicTensor get_columnwise_data() const { return get_parameter(kNVTEColumnwiseData); }
  NVTEBasicTensor get_scale() const { return get_parameter(kNVTEScale); }
  NVTEBasicTensor get_amax() const { return get_parameter(kNVTEAmax); }
  NVTEBasicTensor get_rowwise_scale_inv() const { return get_parameter(kNVTERowwiseScaleInv); }
  NVTEBasicTensor get_columnwise_scale_inv() const { return get_parameter(kNVTEColumnwiseScaleInv); }
  NVTEBasicTensor get_columnwise_amax() const { return get_parameter(kNVTEColumnwiseAmax); }
  bool get_with_gemm_swizzled_scales() const { return get<uint8_t>(kNVTEWithGEMMSwizzledScales) != 0; }
  bool get_row_scaled_nvfp4() const { return get<uint8_t>(kNVTERowScaledNVFP4) != 0; }
  int get_nvfp4_e4m3_max() const { return get<int>(kNVTENVFP4E4M3Max); }

  /// A wrapper that was moved from answers as an empty tensor.
  NVTEShape shape() const { return tensor_ ? nvte_tensor_shape(data()) : emptyShape; }
  NVTEShape columnwise_shape() const { return tensor_ ? nvte_tensor_columnwise_shape(data()) : emptyShape; }
  size_t size(size_t dim) const { return tensor_ ? nvte_tensor_size(data(), dim) : 0; }
  size_t ndim() const { return tensor_ ? nvte_tensor_ndims(data()) : 0; }
  size_t numel() const { return tensor_ ? nvte_tensor_numel(data()) : 0; }
  size_t element_size() const { return nvte_tensor_element_size(data()); }
  size_t element_size_bits() const { return nvte_tensor_element_size_bits(data()); }
  size_t bytes() const { return nvte_tensor_size_bytes(data()); }
  DType dtype() const { return static_cast<DType>(nvte_tensor_type(data())); }
  void* dptr() const { return nvte_tensor_data(data()); }
  void* columnwise_dptr() const { return nvte_tensor_columnwise_data(data()); }
  float* amax() const { return nvte_tensor_amax(data()); }
  float* scale() const { return nvte_tensor_scale(data()); }
  float* scale_inv() const { return nvte_tensor_scale_inv(data()); }
  NVTEShape scale_inv_shape() const { return nvte_tensor_scale_inv_shape(data()); }
  NVTEScalingMode scaling_mode() const { return nvte_tensor_scaling_mode(data()); }

  /// Zeroes the rowwise data and the amax.
  void zero_(cudaStream_t stream) { nvte_zero_tensor(data(), stream); }

 private:
  template <class Payload>
  TensorWrapper& set(NVTETensorParam param, const Payload& value) {
    nvte_set_tensor_param_v2(data(), param, &value, sizeof(value));
    return *this;
  }

  template <class Payload>
  Payload get(NVTETensorParam param) const {
    Payload value{};
    nvte_get_tensor_param_v2(data(), param, &value, sizeof(value), nullptr);
    return value;
  }

  std::unique_ptr<void, detail::DestroyTensor> tensor_;
};

/// Owns an array of tensor handles, as the multi-tensor operations take them.
class MultiTensorWrapper {
 public:
  MultiTensorWrapper() = default;
  explicit MultiTensorWrapper(size_t count, NVTEScalingMode mode = NVTE_DELAYED_TENSOR_SCALING)
      : tensors_(count) {
    nvte_create_tensors(mode, tensors_.data(), count);
  }
  MultiTensorWrapper(MultiTensorWrapper&& other) noexcept { tensors_.swap(other.tensors_); }
  MultiTensorWrapper& operator=(MultiTensorWrapper&& other) noexcept {
    MultiTensorWrapper taken(std::move(other));
    tensors_.swap(taken.tensors_);
    return *this;
  }
  ~MultiTensorWrapper() { nvte_destroy_tensors(tensors_.data(), tensors_.size()); }

  size_t size() const noexcept { return tensors_.size(); }
  NVTETensor operator[](size_t index) const { return tensors_[index]; }
  NVTETensor* data() noexcept { return tensors_.data(); }
  const NVTETensor* data() const noexcept { return tensors_.data(); }
  const NVTETensor* begin() const noexcept { return data(); }
  const NVTETensor* end() const noexcept { return data() + size(); }

 private:
  std::vector<NVTETensor> tensors_;
};

/// Owns a quantization config, and converts to its handle.
class QuantizationConfigWrapper {
 public:
  QuantizationConfigWrapper() : config_(nvte_create_quantization_config()) {}

  operator NVTEQuantizationConfig() const noexcept { return config_.get(); }

  void set_force_pow_2_scales(bool on) { set<uint8_t>(kNVTEQuantizationConfigForcePow2Scales, on); }
  void set_amax_epsilon(float epsilon) { set(kNVTEQuantizationConfigAmaxEpsilon, epsilon); }
  void set_noop_tensor(NVTETensor noop) { set(kNVTEQuantizationConfigNoopTensor, noop); }
  void set_float8_block_scale_tensor_format(Float8BlockScaleTensorFormat format) {
    set(kNVTEQuantizationConfigFloat8BlockScaleTensorFormat, format);
  }
  void set_rng_state(NVTETensor state) { set(kNVTEQuantizationConfigRNGState, state); }
  void set_nvfp4_2d_quantization(bool on) { set<uint8_t>(kNVTEQuantizationConfigNVFP42DQuantization, on); }
  void set_stochastic_rounding(bool on) { set<uint8_t>(kNVTEQuantizationConfigStochasticRounding, on); }
  void set_use_fast_math(bool on) { set<uint8_t>(kNVTEQuantizationConfigUseFastMath, on); }
  void set_nvfp4_4over6_mode(NVTENVFP44Over6Mode mode) {
    set(kNVTEQuantizationConfigNVFP44Over6Mode, static_cast<uint8_t>(mode));
  }
  void set_nvfp4_4over6_err_use_fast_math(bool on) {
    set<uint8_t>(kNVTEQuantizationConfigNVFP44Over6ErrUseFastMath, on);
  }
  void set_mxfp8_2d_quantization(bool on) { set<uint8_t>(kNVTEQuantizationConfigMXFP82DQuantization, on); }

 private:
  template <class Payload>
  void set(NVTEQuantizationConfigAttribute attribute, Payload value) {
    nvte_set_quantization_config_attribute(config_.get(), attribute, &value, sizeof(value));
  }

  std::unique_ptr<void, detail::DestroyConfig> config_;
};

}  // namespace transformer_engine
