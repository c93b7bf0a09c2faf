#include "nvte/errors.hpp"

#include <atomic>
#include <string>

#include "fuse8/error.hpp"
#include "transformer_engine/transformer_engine.h"

namespace fuse8::nvte {
namespace {

std::atomic<Fuse8NvteErrorHandler> installed_handler{nullptr};

template <class Kind>
void throw_if_same_kind(const std::exception& error, const std::string& message) {
  if (dynamic_cast<const Kind*>(&error) != nullptr) throw Kind(message);
}

}  // namespace

void report(const char* function, const std::exception& error) {
  const std::string message = std::string(function) + ": " + error.what();
  if (const Fuse8NvteErrorHandler handler = installed_handler.load()) {
    handler(message.c_str());
    return;
  }
  throw_if_same_kind<ArgumentError>(error, message);
  throw_if_same_kind<UnsupportedError>(error, message);
  throw_if_same_kind<DeviceError>(error, message);
  throw Error(message);
}

extern "C" Fuse8NvteErrorHandler fuse8_nvte_set_error_handler(Fuse8NvteErrorHandler handler) {
  return installed_handler.exchange(handler);
}

}  // namespace fuse8::nvte
