#include "cpu/dispatch.hpp"

#include <omp.h>

#include <cstdlib>
#include <string_view>

#ifdef FUSE8_HAVE_AVX2
#include <cpuid.h>
#endif

#include "cpu/backend.hpp"

namespace fuse8::cpu {

#ifdef FUSE8_HAVE_AVX2
namespace {

// Not every compiler's __builtin_cpu_supports knows F16C.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

bool use_avx2() {
  const char* forced = std::getenv("FUSE8_CPU");
  if (forced != nullptr && std::string_view(forced) == "baseline") return false;
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
}

}  // namespace
#endif

const Kernels& choose_kernels() {
#ifdef FUSE8_HAVE_AVX2
  if (use_avx2()) return avx2::kKernels;
#endif
  return baseline::kKernels;
}

const char* instruction_set() { return &kernels() == &baseline::kKernels ? "baseline" : "avx2"; }

int thread_count() { return omp_get_max_threads(); }

}  // namespace fuse8::cpu
