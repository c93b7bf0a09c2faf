// GEMMs on cuBLASLt. This header needs none of its own: a build without them links absent.cpp instead.
#pragma once

#include <string>

#include "core/chain_engine.hpp"

namespace fuse8::cublaslt {

// What is needed for GEMMs in this format, and missing; empty if nothing is.
std::string obstacle(const Format& format, int compute_capability);

// On the current device.
void gemm(const Gemm& args, const Context& context);

}  // namespace fuse8::cublaslt
