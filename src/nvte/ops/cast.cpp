// Casts of the input itself, and their inverse.
#include "transformer_engine/cast.h"

#include <cstddef>
#include <vector>

#include "core/fail.hpp"
#include "fuse8/quantize.hpp"
#include "fuse8/system.hpp"
#include "nvte/outputs.hpp"
#include "nvte/serve.hpp"
#include "transformer_engine/cast_transpose_noop.h"
#include "transformer_engine/transpose.h"

namespace fuse8::nvte {
namespace {

void store(Handle input, Handle output, const Settings& settings, cudaStream_t stream) {
  const Operand x("input", input);
  const Operand out("output", output);
  const Call call = locate({&x, &out});
  const Values source{plain_matrix(x, call)};
  quantize(source, destination_like(x, out, call, settings), {.stream = stream, .noop = settings.noop});
}

void cast(Handle input, Handle output, cudaStream_t stream) { store(input, output, {}, stream); }

void cast_with_config(Handle input, Handle output, Config config, cudaStream_t stream) {
  const Settings settings = read_settings(config);
  if (settings.stochastic_rounding) {
    fail("config asks for stochastic rounding, which is for NVFP4; fuse8 rounds to nearest even");
  }
  store(input, output, settings, stream);
}

void cast_with_noop(Handle input, Handle noop, Handle output, cudaStream_t stream) {
  store(input, output, {.noop = noop_flag(noop)}, stream);
}

void cast_with_optional_noop(Handle input, Handle output, Handle noop, cudaStream_t stream) {
  store(input, output, {.noop = noop.tensor == nullptr ? nullptr : noop_flag(noop)}, stream);
}

void cast_many(std::size_t count, const NVTETensor* inputs, NVTETensor* outputs, cudaStream_t stream) {
  if (count == 0) return;
  if (inputs == nullptr || outputs == nullptr) {
    fail("{} is null; it needs to list {} tensors", inputs == nullptr ? "inputs" : "outputs", count);
  }
  std::vector<ConstView> sources(count);
  std::vector<Output> destinations(count);
  const void* pointer = nullptr;
  for (std::size_t k = 0; k < count; ++k) {
    try {
      const Operand x("input", Handle(inputs[k]));
      const Operand out("output", Handle(outputs[k]));
      require_two_dims(x);
      require_shape_of(x, out);
      sources[k] = plain_matrix(x, Call{});
      destinations[k] = destination(out, Call{});
      if (pointer == nullptr) pointer = first_pointer(x);
      if (pointer == nullptr) pointer = first_pointer(out);
    } catch (const ArgumentError& error) {
      fail("tensor {}: {}", k, error.what());
    }
  }
  // The first tensors may be empty, so the device is known only now.
  const Device device = pointer == nullptr ? Device::cpu() : device_of(pointer);
  for (ConstView& source : sources) source.device = device;
  for (Output& out : destinations) out.rowwise.device = out.columnwise.device = device;
  quantize_many(sources, destinations, {.stream = stream});
}

void uncast(Handle input, Handle output, cudaStream_t stream) {
  const Operand x("input", input);
  const Operand out("output", output);
  require_shape_of(x, out);
  const Call call = locate({&x, &out});
  const Output stored = stored_data(x, call);
  const View values = plain_matrix(out, call);
  // The C++ API would take a null scale_inv for 1.
  const View& data = stored.rowwise.present() ? stored.rowwise : stored.columnwise;
  const bool has_scale_inv =
      stored.rowwise_scale_inv.data != nullptr || stored.columnwise_scale_inv.data != nullptr;
  if (is_fp8(data.dtype) && data.rows != 0 && data.cols != 0 && !has_scale_inv) {
    fail("input's scale_inv has a null pointer; the data cannot be decoded without it");
  }
  dequantize(stored, values, {.stream = stream});
}

}  // namespace

extern "C" {

void nvte_quantize(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_quantize>(__func__, cast, input, output, stream);
}

void nvte_quantize_v2(NVTETensor input, NVTETensor output, NVTEQuantizationConfig config,
                      cudaStream_t stream) {
  serve<nvte_quantize_v2>(__func__, cast_with_config, input, output, config, stream);
}

void nvte_quantize_noop(NVTETensor input, NVTETensor output, NVTETensor noop, cudaStream_t stream) {
  serve<nvte_quantize_noop>(__func__, cast_with_optional_noop, input, output, noop, stream);
}

void nvte_cast_transpose(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_cast_transpose>(__func__, cast, input, output, stream);
}

void nvte_cast_transpose_with_noop(NVTETensor input, NVTETensor noop, NVTETensor output,
                                   cudaStream_t stream) {
  serve<nvte_cast_transpose_with_noop>(__func__, cast_with_noop, input, noop, output, stream);
}

void nvte_multi_cast_transpose(size_t count, const NVTETensor* inputs, NVTETensor* outputs,
                               cudaStream_t stream) {
  serve<nvte_multi_cast_transpose>(__func__, cast_many, count, inputs, outputs, stream);
}

void nvte_dequantize(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_dequantize>(__func__, uncast, input, output, stream);
}

}  // extern "C"
}  // namespace fuse8::nvte
