// The untyped buffers through which tensor parameters and config attributes are set and read.
#pragma once

#include <cstddef>
#include <cstring>

#include "core/fail.hpp"

namespace fuse8::nvte {

inline void require_payload_room(const void* buffer, std::size_t bytes, std::size_t needed) {
  if (buffer == nullptr) fail("the buffer is null; it needs to hold {} bytes", needed);
  if (bytes < needed) fail("the buffer has {} bytes; it needs {}", bytes, needed);
}

template <class Payload>
Payload take_payload(const void* buffer, std::size_t bytes) {
  require_payload_room(buffer, bytes, sizeof(Payload));
  Payload value{};
  std::memcpy(&value, buffer, sizeof(Payload));
  return value;
}

// Reports the size, and says whether to fill the buffer: a null one asks for the size alone.
inline bool offer_payload(std::size_t size, const void* buffer, std::size_t bytes, std::size_t* written) {
  if (written != nullptr) *written = size;
  if (buffer != nullptr) require_payload_room(buffer, bytes, size);
  return buffer != nullptr;
}

template <class Payload>
void give_payload(const Payload& value, void* buffer, std::size_t bytes, std::size_t* written) {
  if (offer_payload(sizeof(Payload), buffer, bytes, written)) std::memcpy(buffer, &value, sizeof(Payload));
}

}  // namespace fuse8::nvte
