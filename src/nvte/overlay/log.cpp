#include "nvte/overlay/log.hpp"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>

namespace fuse8::nvte {
namespace {

struct Counts {
  unsigned long long served = 0;
  unsigned long long passed_on = 0;
};

struct Log {
  std::mutex mutex;
  std::map<std::string_view, Counts> functions;
};

// Null when logging is off. It is never destroyed, because other threads may still call during exit.
Log* active_log() {
  static Log* const instance = []() -> Log* {
    const char* value = std::getenv("FUSE8_LOG");
    return value != nullptr && std::string_view(value) == "1" ? new Log() : nullptr;
  }();
  return instance;
}

// A process that made no call stays silent: every child of the program inherits the preload.
[[gnu::destructor]] void print_log() {
  Log* log = active_log();
  if (log == nullptr) return;
  const std::lock_guard<std::mutex> lock(log->mutex);
  for (const auto& [function, counts] : log->functions) {
    std::fprintf(stderr, "fuse8 overlay: %.*s: %llu served, %llu passed on\n",
                 static_cast<int>(function.size()), function.data(), counts.served, counts.passed_on);
  }
}

}  // namespace

void log_call(const char* function, bool served) {
  Log* log = active_log();
  if (log == nullptr) return;
  const std::lock_guard<std::mutex> lock(log->mutex);
  Counts& counts = log->functions[function];
  ++(served ? counts.served : counts.passed_on);
}

void log_rerouted(const char* function) {
  Log* log = active_log();
  if (log == nullptr) return;
  const std::lock_guard<std::mutex> lock(log->mutex);
  Counts& counts = log->functions[function];
  --counts.served;
  ++counts.passed_on;
}

}  // namespace fuse8::nvte
