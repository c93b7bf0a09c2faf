// What the operations need from the library that they are linked into.
//
// libfuse8_nvte.so (handles/) owns its handles and serves every call. libfuse8_overlay.so (overlay/) reads
// the handles of a host library, and leaves to it the calls that fuse8 does not serve.
#pragma once

#include <atomic>
#include <cstddef>
#include <exception>

#include "transformer_engine/transformer_engine.h"

namespace fuse8::nvte {

// The only way in which an operation sees a tensor. They throw when they fail.
struct Accessors {
  decltype(&nvte_tensor_scaling_mode) scaling_mode = nullptr;
  decltype(&nvte_get_tensor_param_v2) get_param = nullptr;
  decltype(&nvte_set_tensor_param_v2) set_param = nullptr;
};

const Accessors& handle_accessors();

// Leaves `value` as it is if the owner of the config is too old to have the attribute.
void read_attribute(NVTEQuantizationConfig config, NVTEQuantizationConfigAttribute attribute, void* value,
                    std::size_t bytes);

// False if the handle asks for something that only a host can do. Pointers and sizes play no part, so that a
// workspace query and its call get the same answer.
bool serves_tensor(NVTETensor tensor);
bool serves_config(NVTEQuantizationConfig config);

// The host's function of this name if the call goes there, and otherwise null. `cache` belongs to the name.
void* route(const char* function, bool servable, std::atomic<void*>& cache);

// The same for a call that `route` kept, and that then failed with `error`.
void* reroute(const char* function, const std::exception& error, std::atomic<void*>& cache);

// A tensor argument.
struct Handle {
  explicit Handle(NVTETensor value, const Accessors& through = handle_accessors())
      : tensor(value), access(&through) {}

  NVTETensor tensor;
  const Accessors* access;
};

// A workspace argument. It has a type of its own because it must not decide who serves the call.
struct Scratch : Handle {
  using Handle::Handle;
};

struct Config {
  NVTEQuantizationConfig handle;
};

}  // namespace fuse8::nvte
