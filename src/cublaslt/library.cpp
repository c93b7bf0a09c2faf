#include "cublaslt/library.hpp"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "core/fail.hpp"
#include "cuda/relaxed_capture.hpp"

namespace fuse8::cublaslt {
namespace {

// A copy that is already in the process, such as PyTorch's, comes first, whichever CUDA it is for.
void* open_library() {
  for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"}) {
    if (void* object = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) return object;
  }
  return dlopen(text("libcublasLt.so.{}", CUBLAS_VER_MAJOR).c_str(), RTLD_LAZY | RTLD_LOCAL);
}

Library load() {
  Library api;
  void* const object = open_library();
  const auto find = [&]<class Function>(const char* name, Function*& function) {
    function = reinterpret_cast<Function*>(dlsym(object, name));
    return function != nullptr;
  };
  decltype(&cublasLtGetVersion) get_version = nullptr;
  if (object != nullptr && find("cublasLtGetVersion", get_version) && find("cublasLtCreate", api.create) &&
      find("cublasLtGetStatusString", api.describe) &&
      find("cublasLtMatmulDescCreate", api.create_operation) &&
      find("cublasLtMatmulDescDestroy", api.destroy_operation) &&
      find("cublasLtMatmulDescSetAttribute", api.set_attribute) &&
      find("cublasLtMatrixLayoutCreate", api.create_layout) &&
      find("cublasLtMatrixLayoutDestroy", api.destroy_layout) &&
      find("cublasLtMatmulPreferenceCreate", api.create_preference) &&
      find("cublasLtMatmulPreferenceDestroy", api.destroy_preference) &&
      find("cublasLtMatmulPreferenceSetAttribute", api.set_preference) &&
      find("cublasLtMatmulAlgoGetHeuristic", api.find_algorithm) && find("cublasLtMatmul", api.multiply)) {
    api.version = get_version();
  } else {
    const char* reason = dlerror();
    api.missing = reason != nullptr ? reason : "it was not found";
  }
  return api;
}

}  // namespace

const Library& library() {
  static const auto* const api = new Library(load());  // Threads may end after static destructors have run.
  return *api;
}

void check(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail<DeviceError>("{}: cuBLASLt reports: {}", what, library().describe(status));
}

// Handles are never destroyed, since that synchronizes the device.
cublasLtHandle_t handle(Device device) {
  static std::mutex mutex;
  static auto* const handles = new std::map<int, cublasLtHandle_t>;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& found = (*handles)[device.index()];
  if (found == nullptr) {
    const cuda::RelaxedCapture relaxed;
    check(library().create(&found), "creating a handle");
  }
  return found;
}

}  // namespace fuse8::cublaslt
