// The library that owns the handles when fuse8 is preloaded, and the choice of what goes on to it.
#include <dlfcn.h>

#include <atomic>
#include <cstddef>

#include "core/fail.hpp"
#include "nvte/buffers.hpp"
#include "nvte/library.hpp"
#include "nvte/overlay/fields.hpp"
#include "nvte/overlay/log.hpp"

namespace fuse8::nvte {
namespace {

// The program's handles come from the first nvte_create_tensor in the global scope. Without one, the host was
// loaded privately and is known by its soname. It is never closed, so its functions stay valid.
void* open_host() {
  const char* name = "libtransformer_engine.so";
  Dl_info info{};
  const void* global = dlsym(RTLD_NEXT, "nvte_create_tensor");
  if (global != nullptr && dladdr(global, &info) != 0) name = info.dli_fname;
  void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) {
    fail<Error>(
        "libfuse8_overlay.so works over TransformerEngine, but {} is not loaded; "
        "link libfuse8_nvte.so to run without it",
        name);
  }
  return library;
}

bool unserved_param(NVTETensorParam param) { return param >= kNVTENumTensorParams; }

bool unserved_attribute(NVTEQuantizationConfigAttribute attribute) {
  return attribute >= kNVTEQuantizationConfigNumAttributes ||
         attribute == kNVTEQuantizationConfigStochasticRounding ||
         attribute == kNVTEQuantizationConfigFloat8BlockScaleTensorFormat;
}

struct Host {
  void* library = open_host();
  Accessors accessors;
  HostFields<NVTETensorParam> params;
  HostFields<NVTEQuantizationConfigAttribute> attributes;
  // False if every call goes on to it: it is older than 2.12 and lacks the accessors, or it is fuse8 already.
  bool overlaid = false;

  Host() {
    decltype(&nvte_create_tensor) create_tensor = nullptr;
    decltype(&nvte_destroy_tensor) destroy_tensor = nullptr;
    decltype(&nvte_create_quantization_config) create_config = nullptr;
    decltype(&nvte_destroy_quantization_config) destroy_config = nullptr;
    decltype(&nvte_get_quantization_config_attribute) get_attribute = nullptr;
    overlaid = dlsym(library, "fuse8_nvte_set_error_handler") == nullptr &&
               find("nvte_tensor_scaling_mode", accessors.scaling_mode) &&
               find("nvte_get_tensor_param_v2", accessors.get_param) &&
               find("nvte_set_tensor_param_v2", accessors.set_param) &&
               find("nvte_create_tensor", create_tensor) && find("nvte_destroy_tensor", destroy_tensor) &&
               find("nvte_create_quantization_config", create_config) &&
               find("nvte_destroy_quantization_config", destroy_config) &&
               find("nvte_get_quantization_config_attribute", get_attribute);
    if (!overlaid) return;

    NVTETensor tensor = create_tensor(NVTE_DELAYED_TENSOR_SCALING);
    params.probe(accessors.get_param, tensor, unserved_param);
    destroy_tensor(tensor);
    NVTEQuantizationConfig config = create_config();
    attributes.probe(get_attribute, config, unserved_attribute);
    destroy_config(config);
  }

  template <class Function>
  bool find(const char* name, Function*& function) const {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    return function != nullptr;
  }
};

// Found at the first call, since Python loads the host long after the preload; a failure is tried again.
// It is never destroyed, because other libraries' destructors may still call.
const Host& host() {
  static const Host* const instance = new Host();
  return *instance;
}

}  // namespace

const Accessors& handle_accessors() { return host().accessors; }

void read_attribute(NVTEQuantizationConfig config, NVTEQuantizationConfigAttribute attribute, void* value,
                    std::size_t bytes) {
  host().attributes.read(config, attribute, value, bytes);
}

bool serves_tensor(NVTETensor tensor) {
  const Host& owner = host();
  if (!owner.overlaid) return false;
  if (tensor == nullptr) return true;
  const NVTEScalingMode mode = owner.accessors.scaling_mode(tensor);
  if (mode < NVTE_DELAYED_TENSOR_SCALING || mode > NVTE_BLOCK_SCALING_2D) return false;
  NVTEBasicTensor data{};
  owner.params.read(tensor, kNVTERowwiseData, &data, sizeof(data));
  if (!present(data)) owner.params.read(tensor, kNVTEColumnwiseData, &data, sizeof(data));
  return (!present(data) || is_computable(data.dtype)) && !owner.params.any_unserved_set(tensor);
}

bool serves_config(NVTEQuantizationConfig config) {
  return config == nullptr || !host().attributes.any_unserved_set(config);
}

// No lock is held once this returns, so the host may call back into the overlay.
void* route(const char* function, bool servable, std::atomic<void*>& cache) {
  const Host& owner = host();
  const bool served = servable && owner.overlaid;
  log_call(function, served);
  if (served) return nullptr;
  void* target = cache.load();
  if (target == nullptr) {
    target = dlsym(owner.library, function);
    if (target == nullptr) {
      fail<UnsupportedError>(
          "fuse8 does not serve these arguments, and the host library has no such function");
    }
    cache.store(target);
  }
  return target;
}

}  // namespace fuse8::nvte
