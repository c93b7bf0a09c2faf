#include "nvte/buffers.hpp"

#include <algorithm>
#include <iterator>

#include "core/fail.hpp"
#include "transformer_engine/normalization.h"

namespace fuse8::nvte {

DType to_dtype(NVTEDType dtype, const char* name) {
  constexpr DType kFromFloat32[] = {DType::F32, DType::F16, DType::BF16, DType::E4M3, DType::E5M2};
  if (is_computable(dtype)) return kFromFloat32[dtype - kNVTEFloat32];
  if (dtype == kNVTEByte) return DType::Byte;
  fail("{} is {}; fuse8 computes with Float32, Float16, BFloat16, Float8E4M3 and Float8E5M2", name,
       describe(dtype));
}

std::size_t bits_of(NVTEDType dtype, const char* name) {
  const std::size_t bits = transformer_engine::detail::bits_of(static_cast<transformer_engine::DType>(dtype));
  if (bits == 0) fail("{} has {}; dtypes run from 0 to {}", name, describe(dtype), kNVTENumTypes - 1);
  return bits;
}

std::int64_t product(const NVTEShape& shape, std::size_t first, std::size_t last, const char* name) {
  std::int64_t total = 1;
  for (std::size_t dim = first; dim < last; ++dim) {
    if (__builtin_mul_overflow(total, shape.data[dim], &total)) {
      fail("{} is {}; the product of its extents overflows 63 bits", name, describe(shape));
    }
  }
  return total;
}

std::int64_t element_count(const NVTEBasicTensor& buffer, const char* name) {
  return product(buffer.shape, 0, buffer.shape.ndim, name);
}

std::size_t byte_count(const NVTEBasicTensor& buffer, const char* name) {
  std::size_t bits = 0;
  if (__builtin_mul_overflow(element_count(buffer, name), bits_of(buffer.dtype, name), &bits)) {
    fail("{} is {}; its size overflows 64 bits", name, describe(buffer));
  }
  return bits / 8;
}

bool same_shape(const NVTEShape& left, const NVTEShape& right) {
  return std::equal(left.data, left.data + left.ndim, right.data, right.data + right.ndim);
}

View as_matrix(const NVTEBasicTensor& buffer, std::size_t row_dims, Device device, const char* name) {
  const NVTEShape& shape = buffer.shape;
  const std::size_t split = std::min(row_dims, shape.ndim);
  View view(buffer.data_ptr, to_dtype(buffer.dtype, name), product(shape, 0, split, name),
            product(shape, split, shape.ndim, name), device);
  // The C++ API has tighter limits, but a gate's halves are addressed before it sees them.
  constexpr std::int64_t kLongest = std::int64_t{1} << 56;
  if (view.cols > kLongest) fail("{} is {}; its rows are too large for any memory", name, describe(shape));
  // The C++ API would take a null 0 x 0 matrix for one that is left out, and not compare its shape.
  static std::max_align_t no_elements;
  if (!view.present()) view.data = &no_elements;
  return view;
}

View as_matrix(const NVTEBasicTensor& buffer, Device device, const char* name) {
  return as_matrix(buffer, std::max<std::size_t>(buffer.shape.ndim, 1) - 1, device, name);
}

std::string describe(NVTEDType dtype) {
  constexpr const char* kNames[] = {"Byte",       "Int16",      "Int32",      "Int64",
                                    "Float32",    "Float16",    "BFloat16",   "Float8E4M3",
                                    "Float8E5M2", "Float8E8M0", "Float4E2M1", "Float8UE5M3"};
  const auto index = static_cast<std::size_t>(dtype);
  if (index < std::size(kNames)) return kNames[index];
  return "unknown dtype " + std::to_string(static_cast<int>(dtype));
}

std::string describe(const NVTEShape& shape) {
  std::string text = "[";
  for (std::size_t dim = 0; dim < shape.ndim; ++dim) {
    if (dim != 0) text += ", ";
    text += std::to_string(shape.data[dim]);
  }
  return text + "]";
}

std::string describe(const NVTEBasicTensor& buffer) {
  return present(buffer) ? describe(buffer.dtype) + " " + describe(buffer.shape) : "absent";
}

const char* buffer_name(NVTETensorParam param) {
  constexpr const char* kNames[] = {"rowwise data",      "columnwise data",      "scale",          "amax",
                                    "rowwise scale_inv", "columnwise scale_inv", "columnwise amax"};
  return kNames[param];
}

}  // namespace fuse8::nvte
