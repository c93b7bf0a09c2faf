// libfuse8_nvte.so has no host: it serves or refuses every call. `read_attribute` is in configs.cpp.
#include "nvte/library.hpp"

#include "nvte/handles/tensors.hpp"

namespace fuse8::nvte {
namespace {

NVTEScalingMode scaling_mode(NVTETensor handle) { return tensor_at(handle).scaling_mode; }

constexpr Accessors kOwnAccessors{scaling_mode, get_param, set_param};

}  // namespace

const Accessors& handle_accessors() { return kOwnAccessors; }

bool serves_tensor(NVTETensor /*tensor*/) { return true; }

bool serves_config(NVTEQuantizationConfig /*config*/) { return true; }

void* route(const char* /*function*/, bool /*servable*/, std::atomic<void*>& /*cache*/) { return nullptr; }

void* reroute(const char* /*function*/, const std::exception& /*error*/, std::atomic<void*>& /*cache*/) {
  return nullptr;
}

}  // namespace fuse8::nvte
