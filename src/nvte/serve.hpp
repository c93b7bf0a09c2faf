// The way from an exported operation to its body, or on to the host library.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>
#include <type_traits>

#include "nvte/buffers.hpp"
#include "nvte/errors.hpp"
#include "nvte/library.hpp"

namespace fuse8::nvte {

// Workspaces, numbers and streams never send a call to the host.
template <class Argument>
bool serves(const Argument& /*argument*/) {
  return true;
}
inline bool serves(const Handle& handle) { return serves_tensor(handle.tensor); }
inline bool serves(const Config& config) { return serves_config(config.handle); }
inline bool serves(const NVTEDType& dtype) { return is_computable(dtype); }

template <class... Arguments>
bool serves_call(Arguments... arguments) {
  return (serves(arguments) && ...);
}

// The multi-tensor call. Null lists are left for its body to refuse.
inline bool serves_call(std::size_t count, const NVTETensor* inputs, NVTETensor* outputs,
                        cudaStream_t /*stream*/) {
  if (inputs == nullptr || outputs == nullptr) return true;
  return std::all_of(inputs, inputs + count, serves_tensor) &&
         std::all_of(outputs, outputs + count, serves_tensor);
}

// Runs a call of the exported function `Self`. In C, tensors, workspaces and configs are all `void*`: the
// parameter types of `body` tell them apart.
template <auto Self, class... Parameters, class... Arguments>
void serve(const char* function, void (*body)(Parameters...), Arguments... arguments) {
  static std::atomic<void*> cache{nullptr};
  // The host may accept what we refuse, but not with a workspace whose size came from us.
  static constexpr bool kHasWorkspace = (std::is_same_v<Parameters, Scratch> || ...);
  void* const host = guarded(function, [&] {
    void* elsewhere = route(function, serves_call(Parameters{arguments}...), cache);
    try {
      if (elsewhere == nullptr) body(Parameters{arguments}...);
    } catch (const std::exception& error) {
      elsewhere = kHasWorkspace ? nullptr : reroute(function, error, cache);
      if (elsewhere == nullptr) throw;
    }
    return elsewhere;
  });
  // Outside the guard, so that the host's own errors reach the caller unchanged.
  if (host != nullptr) reinterpret_cast<decltype(Self)>(host)(arguments...);
}

}  // namespace fuse8::nvte
