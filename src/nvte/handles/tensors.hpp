// Tensor handles. These functions throw, and are never exported: so neither an error handler nor another
// library's nvte_* symbols can come between an operation and its tensors.
#pragma once

#include <cstddef>

#include "transformer_engine/normalization.h"

namespace fuse8::nvte {

using transformer_engine::SimpleTensor;
using transformer_engine::Tensor;

// Refuses a null or destroyed handle.
const Tensor& tensor_at(NVTETensor handle);

// The same, except that a null handle reads as a new tensor.
const Tensor& tensor_or_fresh(NVTETensor handle);

// The _v2 functions.
void get_param(NVTETensor handle, NVTETensorParam param, void* buffer, std::size_t bytes,
               std::size_t* written);
void set_param(NVTETensor handle, NVTETensorParam param, const void* buffer, std::size_t bytes);

// The same for the parameters that a struct has: the buffers and the swizzle flag.
void get_member(const Tensor& tensor, NVTETensorParam param, void* buffer, std::size_t bytes,
                std::size_t* written);
void set_member(Tensor& tensor, NVTETensorParam param, const void* buffer, std::size_t bytes);

}  // namespace fuse8::nvte
