// A library with the nvte ABI, loaded at run time. The headers give types only: nothing here links to it.
#pragma once

#include <transformer_engine/transformer_engine.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "fuse8/output.hpp"
#include "fuse8/view.hpp"

namespace fuse8::cli {

class NvteLibrary {
 public:
  // `overlay` may be empty. Neither is ever unloaded, as CUDA libraries do not expect it.
  NvteLibrary(const std::string& path, const std::string& overlay);

  // The overlay's function if it has one, else the library's. It throws if neither does.
  template <class Function>
  [[nodiscard]] Function* find(const std::string& name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

 private:
  [[nodiscard]] void* address_of(const std::string& name) const;

  void* library_;
  void* overlay_;
};

// Makes the library's own handles for our views, and keeps them alive.
class NvteHandles {
 public:
  explicit NvteHandles(const NvteLibrary& library) : library_(library) {}

  NVTETensor empty(NVTEScalingMode mode = NVTE_DELAYED_TENSOR_SCALING);
  NVTETensor matrix(const View& view, float* scale_inv = nullptr);
  NVTETensor vector(const View& view);
  // `scale` is attached in place of `out.scale`, because current scaling needs one to write to.
  NVTETensor output(const Output& out, float* scale);
  NVTEQuantizationConfig config(ScaleRule rule);

  // The size that a query left in `workspace`, and then memory for it.
  [[nodiscard]] std::size_t bytes_of(NVTETensor workspace) const;
  void attach(NVTETensor workspace, void* data) const;

 private:
  void set(NVTETensor tensor, NVTETensorParam param, void* data, NVTEDType dtype,
           const std::vector<std::int64_t>& extents) const;

  const NvteLibrary& library_;
  std::vector<std::shared_ptr<void>> owned_;
};

}  // namespace fuse8::cli
