// Operations that move elements and keep their bits.
#include "fuse8/transpose.hpp"

#include <utility>

#include "core/fail.hpp"
#include "nvte/operand.hpp"
#include "nvte/serve.hpp"
#include "nvte/settings.hpp"
#include "transformer_engine/cast_transpose_noop.h"
#include "transformer_engine/transpose.h"

namespace fuse8::nvte {
namespace {

void transpose_unless(const float* noop, Handle input, Handle output, cudaStream_t stream) {
  const Operand x("input", input);
  const Operand out("output", output);
  require_two_dims(x);
  require_two_dims(out);
  const Call call = locate({&x, &out});
  const View source = raw_matrix(x, call);
  transpose(source, raw_matrix(out, call), {.stream = stream, .noop = noop});
}

void transpose_always(Handle input, Handle output, cudaStream_t stream) {
  transpose_unless(nullptr, input, output, stream);
}

void transpose_with_noop(Handle input, Handle noop, Handle output, cudaStream_t stream) {
  transpose_unless(noop_flag(noop), input, output, stream);
}

// [A, B, ...] as A * B rows of bytes, which is how dtypes that the C++ API lacks get moved.
View byte_rows(const Operand& tensor, Device device) {
  NVTEBasicTensor row = tensor.data();
  row.shape.data[0] = row.shape.data[1] = 1;
  if (row.dtype == kNVTEFloat4E2M1 && element_count(row, tensor.name()) % 2 != 0) {
    fail("{} is {}; the slices that move need to be whole bytes", tensor.name(), describe(tensor.data()));
  }
  const std::size_t* extents = tensor.data().shape.data;
  const NVTEShape shape{{extents[0], extents[1], byte_count(row, tensor.name())}, 3};
  return as_matrix(NVTEBasicTensor{row.data_ptr, kNVTEByte, shape}, device, tensor.name());
}

void swap_dims(Handle input, Handle output, cudaStream_t stream) {
  const Operand x("input", input);
  const Operand out("output", output);
  require_per_tensor_mode(x);
  require_per_tensor_mode(out);
  const NVTEShape& shape = x.data().shape;
  if (shape.ndim < 2) fail("input is {}; it needs at least 2 dimensions", describe(x.data()));
  NVTEBasicTensor swapped = x.data();
  std::swap(swapped.shape.data[0], swapped.shape.data[1]);
  if (out.data().dtype != swapped.dtype || !same_shape(out.data().shape, swapped.shape)) {
    fail("output is {}; it needs to be {}", describe(out.data()), describe(swapped));
  }
  const Device device = locate({&x, &out}).device;
  const View source = byte_rows(x, device);
  swap_first_dims(source, product(shape, 0, 1, x.name()), product(shape, 1, 2, x.name()),
                  byte_rows(out, device), {.stream = stream});
}

}  // namespace

extern "C" {

void nvte_transpose(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_transpose>(__func__, transpose_always, input, output, stream);
}

void nvte_transpose_with_noop(NVTETensor input, NVTETensor noop, NVTETensor output, cudaStream_t stream) {
  serve<nvte_transpose_with_noop>(__func__, transpose_with_noop, input, noop, output, stream);
}

void nvte_swap_first_dims(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_swap_first_dims>(__func__, swap_dims, input, output, stream);
}

}  // extern "C"
}  // namespace fuse8::nvte
