#pragma once

#include "fuse8/rotary.hpp"
#include "ops/checker.hpp"

namespace fuse8::ops {

// All that follows from the widths.
void check_heads(const Checker& check, const Heads& heads, int rotated, Pairing pairing,
                 const QkNorm& norm = {});
void check_positions(const Checker& check, const ConstView& cos, const ConstView& sin, std::int64_t tokens);
void check_rotary_grad(Checker& check, const RotaryGrad& source);

constexpr std::int64_t gamma_cols(NormSpan span, const Heads& heads, std::int64_t all_heads) {
  return span == NormSpan::Head ? heads.size : all_heads;
}

}  // namespace fuse8::ops
