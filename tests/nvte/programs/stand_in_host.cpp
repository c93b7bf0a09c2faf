// A library with TransformerEngine's soname and accessors, but handles laid out like neither its nor fuse8's.
// Its operations print that they were reached. STAND_IN_VERSION=old or new gives it fewer or more fields.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "transformer_engine/cast.h"
#include "transformer_engine/normalization.h"
#include "transformer_engine/transpose.h"

namespace {

struct Object {
  const char* kind;
  NVTEScalingMode mode;
  std::vector<std::vector<char>> fields;
};

Object& object(void* handle) { return *static_cast<Object*>(handle); }

// `sizes` lists the fields of the new version, which has one more than the current one.
Object* create(const char* kind, NVTEScalingMode mode, std::vector<size_t> sizes) {
  const char* setting = std::getenv("STAND_IN_VERSION");
  const std::string version = setting == nullptr ? "" : setting;
  if (version != "new") sizes.resize(version == "old" ? 8 : sizes.size() - 1);
  auto* created = new Object{kind, mode, {}};
  for (const size_t size : sizes) created->fields.emplace_back(size);
  return created;
}

std::vector<char>& field(void* handle, int index) {
  Object& owner = object(handle);
  if (static_cast<size_t>(index) < owner.fields.size()) return owner.fields[index];
  std::printf("host: no %s field %d\n", owner.kind, index);
  throw std::runtime_error("unknown field");
}

void set_field(void* handle, int index, const void* buffer) {
  std::vector<char>& bytes = field(handle, index);
  std::memcpy(bytes.data(), buffer, bytes.size());
}

void get_field(void* handle, int index, void* buffer, size_t room, size_t* written) {
  const std::vector<char>& bytes = field(handle, index);
  if (written != nullptr) *written = bytes.size();
  if (room < bytes.size()) throw std::runtime_error("the buffer is too small");
  std::memcpy(buffer, bytes.data(), bytes.size());
}

// Calls an exported function through the dynamic linker, as TransformerEngine calls its own.
template <class Function>
Function* dynamically(Function* function) {
  Function* volatile hidden_from_the_optimizer = function;
  return hidden_from_the_optimizer;
}

void transpose_something() {
  float in[] = {1, 2, 3, 4};
  float out[4] = {};
  const transformer_engine::TensorWrapper x(in, {2, 2}, transformer_engine::DType::kFloat32);
  const transformer_engine::TensorWrapper y(out, {2, 2}, transformer_engine::DType::kFloat32);
  dynamically(nvte_transpose)(x.data(), y.data(), nullptr);
  std::printf("host: transposed to %g %g %g %g\n", out[0], out[1], out[2], out[3]);
}

void reached(const char* function, int value = 0) { std::printf("host: %s %d\n", function, value); }

}  // namespace

NVTEShape nvte_make_shape(const size_t* data, size_t ndim) {
  NVTEShape shape{{}, ndim};
  std::memcpy(shape.data, data, ndim * sizeof(size_t));
  return shape;
}

NVTETensor nvte_create_tensor(NVTEScalingMode scaling_mode) {
  NVTETensor tensor = create("tensor", scaling_mode, {144, 144, 144, 144, 144, 144, 144, 1, 1, 4, 1});
  // Extents past ndim may hold anything.
  const NVTEBasicTensor absent{nullptr, kNVTEFloat32, {{0, 77, 78}, 1}};
  for (int param = 0; param <= kNVTEColumnwiseAmax; ++param) set_field(tensor, param, &absent);
  // 448 up to TransformerEngine 2.20, and 0 since.
  const int largest = 448;
  if (object(tensor).fields.size() == kNVTENumTensorParams) set_field(tensor, kNVTENVFP4E4M3Max, &largest);
  return tensor;
}

NVTEQuantizationConfig nvte_create_quantization_config() {
  return create("config", NVTE_INVALID_SCALING, {1, 4, 8, 4, 8, 1, 1, 1, 1, 1, 1, 1});
}

void nvte_destroy_tensor(NVTETensor tensor) { delete &object(tensor); }
void nvte_destroy_quantization_config(NVTEQuantizationConfig config) { delete &object(config); }
NVTEScalingMode nvte_tensor_scaling_mode(NVTETensor tensor) { return object(tensor).mode; }

void nvte_set_tensor_param_v2(NVTETensor tensor, NVTETensorParam param, const void* buffer,
                              size_t /*bytes*/) {
  set_field(tensor, param, buffer);
}

void nvte_get_tensor_param_v2(NVTETensor tensor, NVTETensorParam param, void* buffer, size_t bytes,
                              size_t* written) {
  get_field(tensor, param, buffer, bytes, written);
}

// The benchmark sets up its tensors with these three.
void nvte_set_tensor_param(NVTETensor* tensor, NVTETensorParam param, const NVTEBasicTensor* buffer) {
  set_field(*tensor, param, buffer);
}

NVTEBasicTensor nvte_get_tensor_param(NVTETensor tensor, NVTETensorParam param) {
  NVTEBasicTensor buffer{};
  get_field(tensor, param, &buffer, sizeof buffer, nullptr);
  return buffer;
}

// Only workspaces are asked, which are vectors of floats or of bytes.
size_t nvte_tensor_size_bytes(NVTETensor tensor) {
  const NVTEBasicTensor data = nvte_get_tensor_param(tensor, kNVTERowwiseData);
  return data.shape.data[0] * (data.dtype == kNVTEFloat32 ? sizeof(float) : 1);
}

void nvte_set_quantization_config_attribute(NVTEQuantizationConfig config,
                                            NVTEQuantizationConfigAttribute attribute, const void* buffer,
                                            size_t /*bytes*/) {
  set_field(config, attribute, buffer);
}

void nvte_get_quantization_config_attribute(NVTEQuantizationConfig config,
                                            NVTEQuantizationConfigAttribute attribute, void* buffer,
                                            size_t bytes, size_t* written) {
  get_field(config, attribute, buffer, bytes, written);
}

void nvte_quantize(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  reached(__func__);
  dynamically(nvte_quantize_v2)(input, output, nullptr, stream);
}

void nvte_quantize_v2(NVTETensor /*input*/, NVTETensor output, NVTEQuantizationConfig config,
                      cudaStream_t /*stream*/) {
  reached(__func__);
  if (config != nullptr && field(config, kNVTEQuantizationConfigStochasticRounding)[0] != 0) {
    throw std::runtime_error("the host cannot round stochastically");
  }
  if (object(output).mode == NVTE_NVFP4_1D_SCALING) transpose_something();
}

void nvte_quantize_dbias(NVTETensor /*input*/, NVTETensor /*output*/, NVTETensor /*dbias*/,
                         NVTETensor workspace, cudaStream_t /*stream*/) {
  reached(__func__);
  const NVTEBasicTensor request{nullptr, kNVTEFloat32, {{7}, 1}};
  set_field(workspace, kNVTERowwiseData, &request);
}

void nvte_transpose(NVTETensor /*input*/, NVTETensor /*output*/, cudaStream_t /*stream*/) {
  reached(__func__);
}
void nvte_enable_cudnn_norm_fwd(bool enable) { reached(__func__, enable); }
void nvte_enable_cudnn_norm_bwd(bool enable) { reached(__func__, enable); }
void nvte_enable_zero_centered_gamma_in_weight_dtype(bool enable) { reached(__func__, enable); }
