// Stands in for cuBLASLt in a build that lacks its header.
#include "core/fail.hpp"
#include "cublaslt/backend.hpp"

namespace fuse8::cublaslt {

std::string obstacle(const Format& /*format*/, int /*compute_capability*/) {
  return "a build of fuse8 that found cublasLt.h";
}

void gemm(const Gemm& args, const Context& /*context*/) {
  fail<UnsupportedError>("a GEMM needs {}", obstacle(args.a.format, 0));
}

}  // namespace fuse8::cublaslt
