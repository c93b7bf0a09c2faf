// Compares a sample of a call's outputs with the FP64 reference.
#pragma once

#include <stdexcept>

#include "cli/machine.hpp"
#include "cli/operands.hpp"
#include "cli/provider.hpp"

namespace fuse8::cli {

// Says which element is wrong, and what it should be.
class Mismatch : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A sample says little about an amax, unless the largest value is known to be in it. This puts it there.
void plant_outliers(const Case& c, const BufferSet& set);

// Throws a `Mismatch` at the first wrong value.
void check_outputs(Machine& machine, const Case& c, const BufferSet& set, Leeway leeway);

}  // namespace fuse8::cli
