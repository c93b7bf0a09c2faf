// How a failure leaves an exported function.
#pragma once

#include <exception>

namespace fuse8::nvte {

// Puts the function's name before the message of the exception that is being handled. Then it either gives
// the message to the installed handler and returns, or throws.
[[gnu::cold]] void report(const char* function, const std::exception& error);

template <class Body>
auto guarded(const char* function, const Body& body) {
  using Result = decltype(body());
  try {
    return body();
  } catch (const std::exception& error) {
    report(function, error);
  }
  return Result();
}

}  // namespace fuse8::nvte
