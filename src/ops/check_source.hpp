#pragma once

#include "fuse8/source.hpp"
#include "ops/checker.hpp"

namespace fuse8::ops {

// The in-place mask of a source's matrices and of the rowwise output: each element is read before its own
// place is written.
inline constexpr unsigned kElementwise = 1;

void check_source(Checker& check, const Source& source);

// gamma, and beta if it is present, for rows of this width.
void check_weights(Checker& check, const ConstView& gamma, const ConstView& beta, GammaMode mode,
                   std::int64_t cols);

}  // namespace fuse8::ops
