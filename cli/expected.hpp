// What each case should compute, in FP64.
#pragma once

#include "cli/operands.hpp"
#include "cli/sample.hpp"

namespace fuse8::cli {

struct Expected {
  double value = 0;
  // The magnitude of the terms that made the value, to which FP32's error is proportional. 0 if it is exact.
  double size = 0;
};

// The values of the output, before scaling and rounding. Norms start from the stored statistics and residual
// sum, which are checked on their own. Norm backward needs whole rows.
Grid<Expected> expected_values(Machine& machine, const Case& c, const Operands& o, const Patch& patch);

// The terms that add up to dgamma.
Grid<Expected> expected_dgamma_terms(Machine& machine, const Operands& o, const Patch& patch);

// A matrix's own elements.
Grid<Expected> exact_values(Machine& machine, const ConstView& view, const Patch& patch);

Grid<Expected> expected_residual_sum(Machine& machine, const Operands& o, const Patch& patch);

struct RowStatistics {
  Expected mu{};
  Expected rsigma{};
};

RowStatistics expected_statistics(Machine& machine, const Case& c, const Operands& o, std::int64_t row);

}  // namespace fuse8::cli
