// The handle functions that derive something from a tensor, and the few that take none.
#include <algorithm>
#include <cstddef>
#include <iterator>

#include "core/fail.hpp"
#include "fuse8/system.hpp"
#include "nvte/buffers.hpp"
#include "nvte/errors.hpp"
#include "nvte/handles/tensors.hpp"

namespace fuse8::nvte {
namespace {

constexpr const char* kName = "the tensor";

NVTEDType logical_dtype(NVTETensor handle) { return static_cast<NVTEDType>(tensor_or_fresh(handle).dtype()); }

NVTEBasicTensor logical_data(const Tensor& tensor) {
  return SimpleTensor(nullptr, tensor.shape(), tensor.dtype());
}

float* float_pointer(const NVTEBasicTensor& buffer, NVTETensorParam param) {
  if (buffer.dtype != kNVTEFloat32) {
    fail("the tensor's {} is {}; it needs to be Float32", buffer_name(param), describe(buffer.dtype));
  }
  return static_cast<float*>(buffer.data_ptr);
}

std::size_t stored_bytes(const SimpleTensor& buffer) {
  return buffer.dptr == nullptr ? 0 : byte_count(buffer, kName);
}

void fill(void* pointer, int value, std::size_t bytes, cudaStream_t stream) {
  if (bytes != 0) fill_bytes(pointer, value, bytes, device_of(pointer), {.stream = stream});
}

}  // namespace

extern "C" {

NVTEShape nvte_make_shape(const size_t* data, size_t ndim) {
  return guarded(__func__, [&] {
    NVTEShape shape{{}, ndim};
    if (ndim > std::size(shape.data))
      fail("ndim is {}; at most {} dimensions fit", ndim, std::size(shape.data));
    if (data != nullptr) std::copy_n(data, ndim, shape.data);
    return shape;
  });
}

NVTEShape nvte_tensor_shape(NVTETensor tensor) {
  return guarded(__func__, [&]() -> NVTEShape { return tensor_at(tensor).shape(); });
}

size_t nvte_tensor_ndims(NVTETensor tensor) {
  return guarded(__func__, [&] { return tensor_at(tensor).dim(); });
}

size_t nvte_tensor_size(NVTETensor tensor, size_t dim) {
  return guarded(__func__, [&]() -> size_t { return tensor_at(tensor).shape().at(dim); });
}

size_t nvte_tensor_numel(NVTETensor tensor) {
  return guarded(__func__,
                 [&] { return static_cast<size_t>(element_count(logical_data(tensor_at(tensor)), kName)); });
}

size_t nvte_tensor_size_bytes(NVTETensor tensor) {
  return guarded(__func__, [&] { return byte_count(logical_data(tensor_or_fresh(tensor)), kName); });
}

NVTEDType nvte_tensor_type(NVTETensor tensor) {
  return guarded(__func__, [&] { return logical_dtype(tensor); });
}

size_t nvte_tensor_element_size(NVTETensor tensor) {
  return guarded(__func__, [&] {
    const size_t bits = bits_of(logical_dtype(tensor), kName);
    if (bits < 8) fail("the tensor's elements have {} bits; use nvte_tensor_element_size_bits", bits);
    return bits / 8;
  });
}

size_t nvte_tensor_element_size_bits(NVTETensor tensor) {
  return guarded(__func__, [&] { return bits_of(logical_dtype(tensor), kName); });
}

NVTEScalingMode nvte_tensor_scaling_mode(NVTETensor tensor) {
  return guarded(__func__, [&] { return tensor_or_fresh(tensor).scaling_mode; });
}

void* nvte_tensor_data(NVTETensor tensor) {
  return guarded(__func__, [&] { return tensor_or_fresh(tensor).data.dptr; });
}

void* nvte_tensor_columnwise_data(NVTETensor tensor) {
  return guarded(__func__, [&] { return tensor_or_fresh(tensor).columnwise_data.dptr; });
}

NVTEShape nvte_tensor_columnwise_shape(NVTETensor tensor) {
  return guarded(__func__, [&]() -> NVTEShape { return tensor_at(tensor).columnwise_data.shape; });
}

float* nvte_tensor_amax(NVTETensor tensor) {
  return guarded(__func__, [&] { return float_pointer(tensor_or_fresh(tensor).amax, kNVTEAmax); });
}

float* nvte_tensor_scale(NVTETensor tensor) {
  return guarded(__func__, [&] { return float_pointer(tensor_or_fresh(tensor).scale, kNVTEScale); });
}

float* nvte_tensor_scale_inv(NVTETensor tensor) {
  return guarded(__func__, [&] { return static_cast<float*>(tensor_or_fresh(tensor).scale_inv.dptr); });
}

NVTEShape nvte_tensor_scale_inv_shape(NVTETensor tensor) {
  return guarded(__func__, [&]() -> NVTEShape { return tensor_or_fresh(tensor).scale_inv.shape; });
}

void nvte_zero_tensor(NVTETensor tensor, cudaStream_t stream) {
  guarded(__func__, [&] {
    const Tensor& stored = tensor_or_fresh(tensor);
    const size_t data_bytes = stored_bytes(stored.data);
    const size_t amax_bytes = stored_bytes(stored.amax);
    fill(stored.data.dptr, 0, data_bytes, stream);
    fill(stored.amax.dptr, 0, amax_bytes, stream);
  });
}

void nvte_memset(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  guarded(__func__, [&] {
    if (pointer == nullptr) fail("pointer is null; it needs to hold {} bytes", bytes);
    fill(pointer, value, bytes, stream);
  });
}

int nvte_is_non_tn_fp8_gemm_supported() {
  return guarded(__func__, [] {
    const int capability = compute_capability(current_cuda_device().value_or(Device::cpu()));
    return (capability >= 100 && capability < 120) || capability >= 130 ? 1 : 0;
  });
}

}  // extern "C"
}  // namespace fuse8::nvte
