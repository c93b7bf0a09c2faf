// Compares some rows and columns of a call's outputs with FP64.
#pragma once

#include <stdexcept>

#include "cli/problem.hpp"

namespace fuse8::cli {

// Says which element is wrong, and what it should be.
struct Mismatch : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A sample says little about an amax, unless the largest value is known to be in it. This puts it there.
void plant_outliers(const Problem& problem);
// With `rounds_twice`, the values may pass through the input's dtype on their way out.
void check_outputs(Machine& machine, const Problem& problem, bool rounds_twice);

}  // namespace fuse8::cli
