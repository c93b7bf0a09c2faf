// A library with the nvte ABI, loaded at run time. The headers give types only: nothing here links to it.
#pragma once

#include <dlfcn.h>
#include <fmt/core.h>
#include <transformer_engine/transformer_engine.h>

#include "cli/provider.hpp"

// A function's type and name.
#define FUSE8_NVTE(function) \
  ::fuse8::cli::Symbol<decltype(function)> { #function }

namespace fuse8::cli {

template <class Function>
struct Symbol {
  std::string name;
};

class NvteLibrary {
 public:
  // `overlay` may be empty. Neither is ever unloaded, as CUDA libraries do not expect it.
  NvteLibrary(const std::string& path, const std::string& overlay)
      : library_(open(path)), overlay_(overlay.empty() ? library_ : open(overlay)) {
    if (dlsym(library_, "nvte_create_tensor") == nullptr)
      throw std::runtime_error(fmt::format("{} is no peer: it has no nvte_create_tensor", path));
  }

  // The overlay's function if it has one, else the library's.
  template <class Function>
  Function* operator[](const Symbol<Function>& symbol) const {
    for (void* handle : {overlay_, library_}) {
      if (void* address = dlsym(handle, symbol.name.c_str())) return reinterpret_cast<Function*>(address);
    }
    throw std::runtime_error(fmt::format("the library has no {}", symbol.name));
  }

 private:
  // A library calls its own nvte functions through the dynamic linker. These flags keep those calls its own.
  static void* open(const std::string& path) {
    if (void* handle = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL | RTLD_DEEPBIND)) return handle;
    throw std::runtime_error(fmt::format("cannot load {}: {}", path, dlerror()));
  }

  void* library_;
  void* overlay_;
};

// Makes the library's own handles for our views, and keeps them alive.
class NvteHandles {
 public:
  explicit NvteHandles(const NvteLibrary& own) : library(own) {}

  NVTETensor empty(NVTEScalingMode mode = NVTE_DELAYED_TENSOR_SCALING) {
    return owned
        .emplace_back(library[FUSE8_NVTE(nvte_create_tensor)](mode), library[FUSE8_NVTE(nvte_destroy_tensor)])
        .get();
  }
  NVTETensor matrix(const View& view, float* scale_inv = nullptr) {
    return with(with(empty(), kNVTERowwiseData, view), kNVTERowwiseScaleInv, scale_inv, kNVTEFloat32, {1});
  }
  NVTETensor vector(const View& view) {
    return with(empty(), kNVTERowwiseData, view.data, dtype_of(view), {view.cols});
  }

  // `scale` is attached in place of `out.scale`, because current scaling needs one to write to.
  NVTETensor output(const Output& out, float* scale) {
    const NVTEScalingMode mode = out.scaling == Scaling::Block1D   ? NVTE_BLOCK_SCALING_1D
                                 : out.scaling == Scaling::Block2D ? NVTE_BLOCK_SCALING_2D
                                 : out.scaling == Scaling::MXFP8   ? NVTE_MXFP8_1D_SCALING
                                                                   : NVTE_DELAYED_TENSOR_SCALING;
    const bool one_scale = mode == NVTE_DELAYED_TENSOR_SCALING;
    NVTETensor tensor =
        with(with(empty(mode), kNVTERowwiseData, out.rowwise), kNVTEColumnwiseData, out.columnwise);
    for (const auto& [param, scales] : {std::pair{kNVTERowwiseScaleInv, out.rowwise_scale_inv},
                                        {kNVTEColumnwiseScaleInv, out.columnwise_scale_inv}}) {
      with(tensor, param, scales.data, mode == NVTE_MXFP8_1D_SCALING ? kNVTEFloat8E8M0 : kNVTEFloat32,
           one_scale ? Extents{1} : Extents{scales.rows, scales.cols});
    }
    if (one_scale && is_fp8(out.rowwise.dtype)) with(tensor, kNVTEScale, scale, kNVTEFloat32, {1});
    if (out.swizzled)
      library[FUSE8_NVTE(nvte_set_tensor_param_v2)](tensor, kNVTEWithGEMMSwizzledScales, &out.swizzled, 1);
    return with(tensor, kNVTEAmax, out.amax, kNVTEFloat32, {1});
  }

  NVTEQuantizationConfig config(ScaleRule rule) {
    owned.emplace_back(library[FUSE8_NVTE(nvte_create_quantization_config)](),
                       library[FUSE8_NVTE(nvte_destroy_quantization_config)]);
    library[FUSE8_NVTE(nvte_set_quantization_config_attribute)](
        owned.back().get(), kNVTEQuantizationConfigForcePow2Scales, &rule.power_of_two, 1);
    return owned.back().get();
  }

  // Gives `workspace` memory of the size that a query left in it.
  Workspace attach(NVTETensor workspace, Pool& pool) const {
    const std::size_t bytes = library[FUSE8_NVTE(nvte_tensor_size_bytes)](workspace);
    NVTEBasicTensor buffer = library[FUSE8_NVTE(nvte_get_tensor_param)](workspace, kNVTERowwiseData);
    buffer.data_ptr = pool.reserve(bytes);
    library[FUSE8_NVTE(nvte_set_tensor_param)](&workspace, kNVTERowwiseData, &buffer);
    return {buffer.data_ptr, bytes};
  }

  const NvteLibrary& library;
  std::vector<std::shared_ptr<void>> owned;

 private:
  using Extents = std::vector<int64_t>;

  static NVTEDType dtype_of(const View& view) {
    constexpr std::array kTypes{kNVTEFloat32,    kNVTEFloat16,    kNVTEBFloat16,
                                kNVTEFloat8E4M3, kNVTEFloat8E5M2, kNVTEByte};
    return kTypes.at(static_cast<std::size_t>(view.dtype));
  }

  // Without data, the buffer stays absent.
  NVTETensor with(NVTETensor tensor, NVTETensorParam param, void* data, NVTEDType dtype,
                  const Extents& extents) const {
    NVTEBasicTensor buffer{data, dtype, {}};
    for (const int64_t extent : extents) buffer.shape.data[buffer.shape.ndim++] = extent;
    if (data != nullptr) library[FUSE8_NVTE(nvte_set_tensor_param)](&tensor, param, &buffer);
    return tensor;
  }
  NVTETensor with(NVTETensor tensor, NVTETensorParam param, const View& view) const {
    return with(tensor, param, view.data, dtype_of(view), {view.rows, view.cols});
  }
};

}  // namespace fuse8::cli
