// The three process-wide switches that choose a norm's back end and its rounding of gamma + 1.
#pragma once

#include "fuse8/norm.hpp"

namespace fuse8::nvte {

NormOptions forward_options(bool zero_centered_gamma, bool mxfp8_output);
NormOptions backward_options(bool zero_centered_gamma);

}  // namespace fuse8::nvte
