// The steps of per-tensor recipes that lie between the casts.
#include "fuse8/recipe.hpp"

#include <string_view>

#include "core/fail.hpp"
#include "fuse8/system.hpp"
#include "nvte/operand.hpp"
#include "nvte/serve.hpp"
#include "nvte/settings.hpp"
#include "transformer_engine/recipe.h"

namespace fuse8::nvte {
namespace {

float* required_scalar(const Operand& tensor, NVTETensorParam param) {
  float* pointer = scalar(tensor, param);
  if (pointer == nullptr) {
    fail("{}'s {} has a null pointer; it needs to be one Float32", tensor.name(), buffer_name(param));
  }
  return pointer;
}

DType fp8_format(NVTEDType dtype, const char* name) {
  if (dtype != kNVTEFloat8E4M3 && dtype != kNVTEFloat8E5M2) {
    fail("{} is {}; it needs to be Float8E4M3 or Float8E5M2", name, describe(dtype));
  }
  return to_dtype(dtype, name);
}

AmaxChoice amax_choice(const char* algo) {
  const std::string_view text = algo == nullptr ? "(null)" : algo;
  if (text == "max") return AmaxChoice::Max;
  if (text == "most_recent") return AmaxChoice::MostRecent;
  fail("algo is '{}'; it needs to be 'max' or 'most_recent'", text);
}

void amax_with_config(Handle input, Handle output, Config config, cudaStream_t stream) {
  const Operand x("input", input);
  const Operand out("output", output);
  require_per_tensor_mode(x);
  // NVFP4 has an amax for the whole tensor too.
  if (out.mode() != NVTE_NVFP4_1D_SCALING) require_per_tensor_mode(out);
  float* amax = scalar(out, kNVTEAmax);
  if (amax == nullptr) amax = scalar(out, kNVTEColumnwiseAmax);
  if (amax == nullptr) amax = required_scalar(out, kNVTEAmax);
  const Values source{plain_matrix(x, locate({&x, &out}))};
  compute_amax(source, amax, {.stream = stream, .noop = read_settings(config).noop});
}

void amax_with_defaults(Handle input, Handle output, cudaStream_t stream) {
  amax_with_config(input, output, Config{nullptr}, stream);
}

void scale_from_amax(Handle output, Config config, cudaStream_t stream) {
  const Operand out("output", output);
  require_per_tensor_mode(out);
  if (config.handle == nullptr) fail("config is null; a quantization config is needed");
  const Settings settings = read_settings(config);
  const NVTEBasicTensor columnwise = out.buffer(kNVTEColumnwiseData);
  const NVTEDType dtype = !present(out.data()) && present(columnwise) ? columnwise.dtype : out.data().dtype;
  const float* amax = required_scalar(out, kNVTEAmax);
  const Device device = device_of(amax);
  const ScaleFromAmax args{.amax = ConstView(amax, DType::F32, 1, 1, device),
                           .scale = View(required_scalar(out, kNVTEScale), DType::F32, 1, 1, device),
                           .fp8 = fp8_format(dtype, out.name()),
                           .rule = settings.rule};
  compute_scale(args, {.stream = stream, .noop = settings.noop});
}

void delayed_update(Handle history, Handle scale, Handle new_history, Handle new_scale, const char* algo,
                    NVTEDType fp8_dtype, float margin, cudaStream_t stream) {
  const Operand history_in("history", history);
  const Operand scale_in("scale", scale);
  const Operand history_out("new_history", new_history);
  const Operand scale_out("new_scale", new_scale);
  require_two_dims(history_in);
  require_shape_of(history_in, history_out);
  const Call call = locate({&history_in, &scale_in, &history_out, &scale_out});
  const DelayedUpdate args{.history = raw_matrix(history_in, call),
                           .scale = as_matrix(scale_in.data(), 0, call.device, scale_in.name()),
                           .new_history = raw_matrix(history_out, call),
                           .new_scale = as_matrix(scale_out.data(), 0, call.device, scale_out.name()),
                           .fp8 = fp8_format(fp8_dtype, "fp8_dtype"),
                           .choice = amax_choice(algo),
                           .margin = margin};
  update_delayed_scales(args, {.stream = stream});
}

}  // namespace

extern "C" {

void nvte_compute_amax(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_compute_amax>(__func__, amax_with_defaults, input, output, stream);
}

void nvte_compute_amax_with_config(NVTETensor input, NVTETensor output, NVTEQuantizationConfig config,
                                   cudaStream_t stream) {
  serve<nvte_compute_amax_with_config>(__func__, amax_with_config, input, output, config, stream);
}

void nvte_compute_scale_from_amax(NVTETensor output, NVTEQuantizationConfig config, cudaStream_t stream) {
  serve<nvte_compute_scale_from_amax>(__func__, scale_from_amax, output, config, stream);
}

void nvte_delayed_scaling_recipe_amax_and_scale_update(NVTETensor history, NVTETensor scale,
                                                       NVTETensor new_history, NVTETensor new_scale,
                                                       const char* algo, NVTEDType fp8_dtype, float margin,
                                                       cudaStream_t stream) {
  serve<nvte_delayed_scaling_recipe_amax_and_scale_update>(
      __func__, delayed_update, history, scale, new_history, new_scale, algo, fp8_dtype, margin, stream);
}

}  // extern "C"
}  // namespace fuse8::nvte
