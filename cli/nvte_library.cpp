#include "cli/nvte_library.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include <array>
#include <cstdint>
#include <stdexcept>

namespace fuse8::cli {
namespace {

// A library calls its own nvte functions through the dynamic linker. These flags keep those calls its own.
void* open_library(const std::string& path) {
  void* handle = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL | RTLD_DEEPBIND);
  if (handle == nullptr) throw std::runtime_error(fmt::format("cannot load {}: {}", path, dlerror()));
  return handle;
}

NVTEDType nvte_dtype(DType dtype) {
  constexpr std::array kTypes{kNVTEFloat32,    kNVTEFloat16,    kNVTEBFloat16,
                              kNVTEFloat8E4M3, kNVTEFloat8E5M2, kNVTEByte};
  return kTypes.at(static_cast<std::size_t>(dtype));
}

NVTEScalingMode nvte_mode(Scaling scaling) {
  switch (scaling) {
    case Scaling::Block1D:
      return NVTE_BLOCK_SCALING_1D;
    case Scaling::Block2D:
      return NVTE_BLOCK_SCALING_2D;
    case Scaling::MXFP8:
      return NVTE_MXFP8_1D_SCALING;
    default:
      return NVTE_DELAYED_TENSOR_SCALING;
  }
}

}  // namespace

NvteLibrary::NvteLibrary(const std::string& path, const std::string& overlay)
    : library_(open_library(path)), overlay_(overlay.empty() ? nullptr : open_library(overlay)) {
  if (dlsym(library_, "nvte_create_tensor") == nullptr) {
    throw std::runtime_error(fmt::format("{} is no peer: it has no nvte_create_tensor", path));
  }
}

void* NvteLibrary::address_of(const std::string& name) const {
  for (void* handle : {overlay_, library_}) {
    if (handle == nullptr) continue;
    if (void* address = dlsym(handle, name.c_str())) return address;
  }
  throw std::runtime_error(fmt::format("the library has no {}", name));
}

NVTETensor NvteHandles::empty(NVTEScalingMode mode) {
  auto* const create = library_.find<decltype(nvte_create_tensor)>("nvte_create_tensor");
  auto* const destroy = library_.find<decltype(nvte_destroy_tensor)>("nvte_destroy_tensor");
  return owned_.emplace_back(create(mode), destroy).get();
}

NVTETensor NvteHandles::matrix(const View& view, float* scale_inv) {
  NVTETensor tensor = empty();
  set(tensor, kNVTERowwiseData, view.data, nvte_dtype(view.dtype), {view.rows, view.cols});
  set(tensor, kNVTERowwiseScaleInv, scale_inv, kNVTEFloat32, {1});
  return tensor;
}

NVTETensor NvteHandles::vector(const View& view) {
  NVTETensor tensor = empty();
  set(tensor, kNVTERowwiseData, view.data, nvte_dtype(view.dtype), {view.cols});
  return tensor;
}

NVTETensor NvteHandles::output(const Output& out, float* scale) {
  const NVTEScalingMode mode = nvte_mode(out.scaling);
  NVTETensor tensor = empty(mode);
  const auto set_data = [&](NVTETensorParam param, const View& view) {
    set(tensor, param, view.data, nvte_dtype(view.dtype), {view.rows, view.cols});
  };
  const auto set_scales = [&](NVTETensorParam param, const Scales& scales) {
    if (mode == NVTE_DELAYED_TENSOR_SCALING) {
      set(tensor, param, scales.data, kNVTEFloat32, {1});
    } else {
      const NVTEDType dtype = mode == NVTE_MXFP8_1D_SCALING ? kNVTEFloat8E8M0 : kNVTEFloat32;
      set(tensor, param, scales.data, dtype, {scales.rows, scales.cols});
    }
  };
  set_data(kNVTERowwiseData, out.rowwise);
  set_data(kNVTEColumnwiseData, out.columnwise);
  set_scales(kNVTERowwiseScaleInv, out.rowwise_scale_inv);
  set_scales(kNVTEColumnwiseScaleInv, out.columnwise_scale_inv);
  set(tensor, kNVTEAmax, out.amax, kNVTEFloat32, {1});
  if (mode == NVTE_DELAYED_TENSOR_SCALING && is_fp8(out.rowwise.dtype)) {
    set(tensor, kNVTEScale, scale, kNVTEFloat32, {1});
  }
  if (out.swizzled) {
    const std::uint8_t flag = 1;
    library_.find<decltype(nvte_set_tensor_param_v2)>("nvte_set_tensor_param_v2")(
        tensor, kNVTEWithGEMMSwizzledScales, &flag, sizeof flag);
  }
  return tensor;
}

NVTEQuantizationConfig NvteHandles::config(ScaleRule rule) {
  auto* const create =
      library_.find<decltype(nvte_create_quantization_config)>("nvte_create_quantization_config");
  auto* const destroy =
      library_.find<decltype(nvte_destroy_quantization_config)>("nvte_destroy_quantization_config");
  NVTEQuantizationConfig made = owned_.emplace_back(create(), destroy).get();
  const std::uint8_t flag = rule.power_of_two ? 1 : 0;
  library_.find<decltype(nvte_set_quantization_config_attribute)>("nvte_set_quantization_config_attribute")(
      made, kNVTEQuantizationConfigForcePow2Scales, &flag, sizeof flag);
  return made;
}

std::size_t NvteHandles::bytes_of(NVTETensor workspace) const {
  return library_.find<decltype(nvte_tensor_size_bytes)>("nvte_tensor_size_bytes")(workspace);
}

void NvteHandles::attach(NVTETensor workspace, void* data) const {
  NVTEBasicTensor buffer =
      library_.find<decltype(nvte_get_tensor_param)>("nvte_get_tensor_param")(workspace, kNVTERowwiseData);
  buffer.data_ptr = data;
  library_.find<decltype(nvte_set_tensor_param)>("nvte_set_tensor_param")(&workspace, kNVTERowwiseData,
                                                                          &buffer);
}

// Without data, the buffer stays absent.
void NvteHandles::set(NVTETensor tensor, NVTETensorParam param, void* data, NVTEDType dtype,
                      const std::vector<std::int64_t>& extents) const {
  if (data == nullptr) return;
  NVTEBasicTensor buffer{};
  buffer.data_ptr = data;
  buffer.dtype = dtype;
  for (const std::int64_t extent : extents)
    buffer.shape.data[buffer.shape.ndim++] = static_cast<std::size_t>(extent);
  library_.find<decltype(nvte_set_tensor_param)>("nvte_set_tensor_param")(&tensor, param, &buffer);
}

}  // namespace fuse8::cli
