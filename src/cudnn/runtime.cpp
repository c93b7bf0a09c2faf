// Loads cuDNN at run time, and lends its handles to threads.
#include "cudnn/runtime.hpp"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>

#include "core/fail.hpp"
#include "cudnn/backend.hpp"

namespace cudnn_frontend {
// The frontend declares this, and looks up every cuDNN function in it.
void* cudnn_dlhandle = nullptr;
}  // namespace cudnn_frontend

namespace fuse8::cudnn {
namespace {

constexpr const char* kMainLibrary = "libcudnn.so.9";
constexpr const char* kGraphLibrary = "libcudnn_graph.so.9";
constexpr int kOpenFlags = RTLD_LAZY | RTLD_LOCAL;

struct Loaded {
  Library library{};
  decltype(&cudnnGetVersion) get_version = nullptr;
  decltype(&cudnnGetErrorString) describe = nullptr;
  decltype(&cudnnCreate) create = nullptr;
  decltype(&cudnnSetStream) set_stream = nullptr;
};

template <class Function>
bool find_symbol(void* object, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(object, name));
  return function != nullptr;
}

// The main library only forwards, and aborts the process if it cannot load this one, so we try first. The
// engines' libraries need no such care: without them cuDNN returns an error.
bool open_graph_library(const void* main_symbol) {
  Dl_info info{};
  if (dladdr(main_symbol, &info) != 0 && info.dli_fname != nullptr) {
    const std::string path = info.dli_fname;
    const std::string sibling = path.substr(0, path.rfind('/') + 1) + kGraphLibrary;
    if (dlopen(sibling.c_str(), kOpenFlags) != nullptr) return true;
  }
  return dlopen(kGraphLibrary, kOpenFlags) != nullptr;
}

Loaded load() {
  Loaded api;
  // A bare soname matches a copy that is already in the process, such as PyTorch's, before any search.
  void* object = dlopen(kMainLibrary, kOpenFlags);
  if (object != nullptr && find_symbol(object, "cudnnGetVersion", api.get_version) &&
      find_symbol(object, "cudnnGetErrorString", api.describe) &&
      find_symbol(object, "cudnnCreate", api.create) &&
      find_symbol(object, "cudnnSetStream", api.set_stream) &&
      open_graph_library(reinterpret_cast<const void*>(api.get_version))) {
    cudnn_frontend::cudnn_dlhandle = object;
    api.library.version = api.get_version();
  } else {
    const char* reason = dlerror();
    api.library.missing = text("cuDNN did not load: {}", reason != nullptr ? reason : kMainLibrary);
  }
  return api;
}

const Loaded& loaded() {
  static const Loaded api = load();
  return api;
}

void check_cudnn(cudnnStatus_t status, const char* what) {
  if (status != CUDNN_STATUS_SUCCESS) fail<DeviceError>("{}: {}", what, loaded().describe(status));
}

// Handles are never destroyed: a plan may outlive the thread whose handle built it, and cudnnDestroy
// synchronizes the device. A thread that ends leaves its handles here for the next.
struct SpareHandles {
  std::mutex mutex;
  std::multimap<int, cudnnHandle_t> by_device;
};

SpareHandles& spare_handles() {
  static auto* const spare = new SpareHandles;  // Threads may end after the static destructors have run.
  return *spare;
}

class ThreadHandles {
 public:
  ~ThreadHandles() {
    const std::scoped_lock lock(spare_.mutex);
    spare_.by_device.merge(by_device_);
  }

  // `device` must be current.
  cudnnHandle_t get(int device) {
    if (!by_device_.contains(device) && !take_spare(device)) {
      cudnnHandle_t handle = nullptr;
      check_cudnn(loaded().create(&handle), "cudnnCreate");
      by_device_.emplace(device, handle);
    }
    return by_device_.at(device);
  }

 private:
  bool take_spare(int device) {
    const std::scoped_lock lock(spare_.mutex);
    return by_device_.insert(spare_.by_device.extract(device)).inserted;
  }

  SpareHandles& spare_ = spare_handles();
  std::map<int, cudnnHandle_t> by_device_;
};

}  // namespace

const Library& library() { return loaded().library; }

void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) fail<DeviceError>("{}: {}", what, cudaGetErrorString(status));
}

cudnnHandle_t DeviceScope::handle(void* stream) const {
  thread_local ThreadHandles handles;
  cudnnHandle_t result = handles.get(device_);
  check_cudnn(loaded().set_stream(result, static_cast<cudaStream_t>(stream)), "cudnnSetStream");
  return result;
}

}  // namespace fuse8::cudnn
