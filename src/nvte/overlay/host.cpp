// The library that owns the handles when fuse8 is preloaded, and the choice of what goes on to it.
#include <dlfcn.h>

#include <atomic>
#include <cstddef>
#include <optional>

#include "core/fail.hpp"
#include "fuse8/system.hpp"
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

bool counts_a_gpu(void* driver) {
  const auto init = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const auto get_count = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
  int count = 0;
  return init != nullptr && get_count != nullptr && init(0) == 0 && get_count(&count) == 0 && count > 0;
}

// TransformerEngine links the driver, so that it is loaded on a machine with no GPU too.
bool process_has_a_gpu() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver == nullptr) return false;  // Not remembered: it may be loaded later.
  static const bool found = counts_a_gpu(driver);
  dlclose(driver);
  return found;
}

// Without a usable device of its own, fuse8 would take the program's device memory for the host's.
bool serves_this_machine() {
  const std::optional<Device> device = current_cuda_device();
  return device.has_value() ? can_run_on(*device) : !process_has_a_gpu();
}

// Null if the host lacks it.
void* host_function(const char* function, std::atomic<void*>& cache) {
  void* target = cache.load();
  if (target == nullptr) {
    target = dlsym(host().library, function);
    cache.store(target);
  }
  return target;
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
  const bool fp8 = data.dtype == kNVTEFloat8E4M3 || data.dtype == kNVTEFloat8E5M2;
  const bool dtype_fits = mode == NVTE_DELAYED_TENSOR_SCALING ? is_computable(data.dtype) : fp8;
  return (!present(data) || dtype_fits) && !owner.params.any_unserved_set(tensor);
}

bool serves_config(NVTEQuantizationConfig config) {
  return config == nullptr || !host().attributes.any_unserved_set(config);
}

// No lock is held once this returns, so the host may call back into the overlay.
void* route(const char* function, bool servable, std::atomic<void*>& cache) {
  const bool served = host().overlaid && servable && serves_this_machine();
  log_call(function, served);
  if (served) return nullptr;
  void* const target = host_function(function, cache);
  if (target == nullptr) {
    fail<UnsupportedError>("fuse8 does not serve this call, and the host library has no such function");
  }
  return target;
}

void* reroute(const char* function, const std::exception& error, std::atomic<void*>& cache) {
  // Only these two promise that nothing was written.
  const bool refused = dynamic_cast<const ArgumentError*>(&error) != nullptr ||
                       dynamic_cast<const UnsupportedError*>(&error) != nullptr;
  void* const target = refused ? host_function(function, cache) : nullptr;
  if (target != nullptr) log_rerouted(function);
  return target;
}

}  // namespace fuse8::nvte
