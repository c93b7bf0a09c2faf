#include "nvte/operand.hpp"

#include <cstdint>

#include "core/fail.hpp"
#include "fuse8/system.hpp"
#include "nvte/buffers.hpp"

namespace fuse8::nvte {
namespace {

NVTEScalingMode mode_of(const char* name, const Handle& handle) {
  if (handle.tensor == nullptr) fail("{} is null; a tensor is needed", name);
  try {
    return handle.access->scaling_mode(handle.tensor);
  } catch (const ArgumentError& error) {
    fail("{}: {}", name, error.what());
  }
}

void require_plain(const Operand& tensor, const View& view, const Call& call) {
  if (tensor.mode() < NVTE_DELAYED_TENSOR_SCALING || tensor.mode() > NVTE_NVFP4_1D_SCALING) {
    fail("{} has scaling mode {}; modes run from 0 to 4", tensor.name(), static_cast<int>(tensor.mode()));
  }
  // For FP8 data, the C++ API's complaint about the dtype is the more useful one.
  if (!call.query && !is_fp8(view.dtype)) require_no_scales(tensor);
}

}  // namespace

Operand::Operand(const char* name, const Handle& handle)
    : name_(name), handle_(handle), mode_(mode_of(name, handle)), data_(buffer(kNVTERowwiseData)) {}

NVTEBasicTensor Operand::buffer(NVTETensorParam param) const {
  NVTEBasicTensor value;  // All of it gets written, and zeroing it first would take longer than that.
  handle_.access->get_param(handle_.tensor, param, &value, sizeof(value), nullptr);
  return value;
}

bool Operand::swizzled() const {
  std::uint8_t flag = 0;
  handle_.access->get_param(handle_.tensor, kNVTEWithGEMMSwizzledScales, &flag, sizeof(flag), nullptr);
  return flag != 0;
}

void Operand::request(NVTEDType dtype, const NVTEShape& shape) const {
  const NVTEBasicTensor value{data_.data_ptr, dtype, shape};
  handle_.access->set_param(handle_.tensor, kNVTERowwiseData, &value, sizeof(value));
}

const void* first_pointer(const Operand& tensor) {
  const void* pointer = tensor.data().data_ptr;
  for (int param = kNVTEColumnwiseData; pointer == nullptr && param <= kNVTEColumnwiseAmax; ++param) {
    pointer = tensor.buffer(static_cast<NVTETensorParam>(param)).data_ptr;
  }
  return pointer;
}

Call locate(std::initializer_list<const Operand*> tensors, bool query) {
  for (const Operand* tensor : tensors) {
    const void* pointer = first_pointer(*tensor);
    if (pointer == nullptr) continue;
    const Device device = device_of(pointer);
    if (device.is_cuda() || !query) return {device, query};
    // A query may hold a stand-in host address, and a GPU's workspace size serves the CPU too.
    break;
  }
  return {current_cuda_device().value_or(Device::cpu()), query};
}

View raw_matrix(const Operand& tensor, const Call& call) {
  require_present(tensor, kNVTERowwiseData, tensor.data());
  return as_matrix(tensor.data(), call.device, tensor.name());
}

View plain_matrix(const Operand& tensor, const Call& call) {
  const View view = raw_matrix(tensor, call);
  require_plain(tensor, view, call);
  return view;
}

View plain_vector(const Operand& tensor, const Call& call) {
  const NVTEShape& shape = tensor.data().shape;
  if (shape.ndim == 0 || product(shape, 1, shape.ndim, tensor.name()) != 1) {
    fail("{} is {}; it needs to be a vector, [n]", tensor.name(), describe(shape));
  }
  const View view = as_matrix(tensor.data(), 0, call.device, tensor.name());
  require_plain(tensor, view, call);
  return view;
}

float* scalar(const Operand& tensor, NVTETensorParam param) {
  const NVTEBasicTensor value = tensor.buffer(param);
  if (value.data_ptr != nullptr &&
      (value.dtype != kNVTEFloat32 || element_count(value, tensor.name()) != 1)) {
    fail("{}'s {} is {}; it needs to be one Float32", tensor.name(), buffer_name(param), describe(value));
  }
  return static_cast<float*>(value.data_ptr);
}

Workspace as_workspace(const Operand& workspace) {
  return {workspace.data().data_ptr, byte_count(workspace.data(), workspace.name())};
}

void require_present(const Operand& tensor, NVTETensorParam param, const NVTEBasicTensor& buffer) {
  if (!present(buffer)) fail("{} has no {}, and needs it", tensor.name(), buffer_name(param));
}

void require_no_scales(const Operand& tensor) {
  for (const NVTETensorParam param : {kNVTEScale, kNVTERowwiseScaleInv, kNVTEColumnwiseScaleInv}) {
    if (present(tensor.buffer(param))) {
      fail("{} has a {}, which would be ignored: only FP8 data is scaled", tensor.name(), buffer_name(param));
    }
  }
}

void require_per_tensor_mode(const Operand& tensor) {
  if (tensor.mode() != NVTE_DELAYED_TENSOR_SCALING) {
    fail("{} has scaling mode {}; it needs mode 0, NVTE_DELAYED_TENSOR_SCALING", tensor.name(),
         static_cast<int>(tensor.mode()));
  }
}

void require_two_dims(const Operand& tensor) {
  if (present(tensor.data()) && tensor.data().shape.ndim != 2) {
    fail("{} is {}; it needs exactly 2 dimensions", tensor.name(), describe(tensor.data().shape));
  }
}

void require_shape_of(const Operand& model, const Operand& tensor) {
  if (present(model.data()) && present(tensor.data()) &&
      !same_shape(model.data().shape, tensor.data().shape)) {
    fail("{} is {}; it needs the shape of {}, {}", tensor.name(), describe(tensor.data().shape), model.name(),
         describe(model.data().shape));
  }
}

}  // namespace fuse8::nvte
