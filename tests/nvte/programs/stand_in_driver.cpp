// A library with the CUDA driver's soname that no CUDA runtime can use. It counts STAND_IN_GPUS cards.
#include <cstdlib>

namespace {

constexpr int kNotInitialized = 3;
constexpr int kNoDevice = 100;

int gpu_count = 0;

}  // namespace

extern "C" int cuInit(unsigned /*flags*/) {
  const char* setting = std::getenv("STAND_IN_GPUS");
  gpu_count = setting == nullptr ? 0 : static_cast<int>(std::strtol(setting, nullptr, 10));
  return gpu_count > 0 ? 0 : kNoDevice;
}

extern "C" int cuDeviceGetCount(int* count) {
  *count = gpu_count;
  return gpu_count > 0 ? 0 : kNotInitialized;
}
