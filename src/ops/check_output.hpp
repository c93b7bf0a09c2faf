#pragma once

#include "fuse8/output.hpp"
#include "ops/checker.hpp"

namespace fuse8::ops {

// How messages name an output's parts.
struct OutputNames {
  const char* whole;
  const char* rowwise;
  const char* columnwise;
  const char* scale;
  const char* amax;
  const char* rowwise_scale_inv;
  const char* columnwise_scale_inv;
};

inline constexpr OutputNames kOut{"out",      "out.rowwise",           "out.columnwise",          "out.scale",
                                  "out.amax", "out.rowwise_scale_inv", "out.columnwise_scale_inv"};
inline constexpr OutputNames kZ{"z",      "z.rowwise",           "z.columnwise",          "z.scale",
                                "z.amax", "z.rowwise_scale_inv", "z.columnwise_scale_inv"};

// `out` is to hold a `matrix` of values. With `has_other_results` it may be entirely empty.
void check_output(Checker& check, const OutputNames& names, const Output& out, Extent matrix,
                  bool has_other_results = false);

void check_scaling(const Checker& check, Scaling scaling, bool swizzled);
void check_rule(const Checker& check, const ScaleRule& rule);
void check_scales(Checker& check, const char* name, const ConstScales& scales, Scaling scaling,
                  Direction direction, Extent matrix, Access access);
void check_sums(Checker& check, const char* name, const View& out, bool accumulate, std::int64_t cols);

}  // namespace fuse8::ops
