// What each case should compute, in FP64, and the comparison with a sample of a call's outputs.
#pragma once

#include <stdexcept>

#include "cli/provider.hpp"
#include "cli/sample.hpp"

namespace fuse8::cli {

struct Expected {
  double value = 0;
  double size =
      0;  // That of the terms that made the value, to which FP32's error is proportional. 0 if exact.
};

Grid<Expected> tabulate(const Patch& patch, const auto& formula) {
  Grid<Expected> grid{patch};
  patch.for_each([&](int64_t i, int64_t j) { grid(i, j) = formula(i, j); });
  return grid;
}

// The values of the output, before scaling and rounding. Norms start from the stored statistics and residual
// sum, which are checked on their own. Norm backward needs whole rows.
Grid<Expected> expected_values(const Sample& at, const Case& c, const Operands& o);
// (x - mu) * rsigma
Grid<Expected> standardized(const Sample& at, const Operands& o);
// mu and rsigma of the sample's first row.
std::pair<Expected, Expected> expected_statistics(const Sample& at, const Case& c, const Operands& o);

// Says which element is wrong, and what it should be.
struct Mismatch : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A sample says little about an amax, unless the largest value is known to be in it. This puts it there.
void plant_outliers(const Case& c, const BufferSet& set);
// Throws a `Mismatch` at the first wrong value.
void check_outputs(Machine& machine, const Case& c, const BufferSet& set, Leeway leeway);

}  // namespace fuse8::cli
