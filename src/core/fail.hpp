// Formatted errors, and the names that they print.
#pragma once

#include <string>
#include <utility>

#include "core/text.hpp"
#include "fuse8/error.hpp"
#include "fuse8/output.hpp"

namespace fuse8 {

template <class E = ArgumentError, class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(fmt::format_string<Args...> pattern, Args&&... args) {
  throw E(text(pattern, std::forward<Args>(args)...));
}

inline std::string name_of(DType dtype) {
  constexpr const char* kNames[] = {"F32", "F16", "BF16", "E4M3", "E5M2", "Byte", "I64"};
  const auto index = static_cast<std::size_t>(dtype);
  return index < std::size(kNames) ? kNames[index] : "unknown dtype " + std::to_string(index);
}

inline std::string name_of(Scaling scaling) {
  constexpr const char* kNames[] = {"PerTensor", "Current", "FromAmax", "Block1D",
                                    "Block2D",   "MXFP8",   "MXFP8_2D"};
  const auto index = static_cast<std::size_t>(scaling);
  return index < std::size(kNames) ? kNames[index] : "unknown scaling " + std::to_string(index);
}

inline std::string name_of(Device device) {
  return device.is_cuda() ? "cuda:" + std::to_string(device.index()) : "cpu";
}

}  // namespace fuse8
