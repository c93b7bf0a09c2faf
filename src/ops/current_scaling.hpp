// Current scaling is two passes over the source, each with an output that the back ends know.
#pragma once

#include "fuse8/output.hpp"

namespace fuse8::ops {

inline Output amax_pass(float* amax) { return {.amax = amax}; }

inline Output cast_pass(Output out) {
  out.scaling = Scaling::FromAmax;
  return out;
}

}  // namespace fuse8::ops
