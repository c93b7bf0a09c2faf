#pragma once

#include <span>

#include "fuse8/output.hpp"

namespace fuse8::ops {

// Refuses a list in which one tensor writes memory that another uses, except for a shared amax. Each tensor
// has been checked by itself.
void check_apart(const char* operation, std::span<const ConstView> inputs, std::span<const Output> outputs);

}  // namespace fuse8::ops
