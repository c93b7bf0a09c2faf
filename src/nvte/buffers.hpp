// Facts about one NVTEBasicTensor. `name` is the argument that an error blames.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "fuse8/view.hpp"
#include "transformer_engine/transformer_engine.h"

namespace fuse8::nvte {

inline bool present(const NVTEBasicTensor& buffer) {
  return buffer.data_ptr != nullptr || buffer.shape.ndim != 1 || buffer.shape.data[0] != 0;
}

// Float32, Float16, BFloat16 and the two FP8 formats.
inline bool is_computable(NVTEDType dtype) { return dtype >= kNVTEFloat32 && dtype <= kNVTEFloat8E5M2; }

// Takes those five and Byte.
DType to_dtype(NVTEDType dtype, const char* name);

std::size_t bits_of(NVTEDType dtype, const char* name);

// The product of extents [first, last). These three refuse a result that overflows.
std::int64_t product(const NVTEShape& shape, std::size_t first, std::size_t last, const char* name);
std::int64_t element_count(const NVTEBasicTensor& buffer, const char* name);
std::size_t byte_count(const NVTEBasicTensor& buffer, const char* name);

bool same_shape(const NVTEShape& left, const NVTEShape& right);

// The buffer as a matrix whose rows are its first `row_dims` dimensions, and whose columns are the others.
View as_matrix(const NVTEBasicTensor& buffer, std::size_t row_dims, Device device, const char* name);

// The usual flattening, in which the last dimension is the columns.
View as_matrix(const NVTEBasicTensor& buffer, Device device, const char* name);

// For error messages.
std::string describe(NVTEDType dtype);
std::string describe(const NVTEShape& shape);
std::string describe(const NVTEBasicTensor& buffer);
const char* buffer_name(NVTETensorParam param);

}  // namespace fuse8::nvte
