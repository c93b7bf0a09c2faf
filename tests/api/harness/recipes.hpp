// The steps between the casts, run and checked.
#pragma once

#include "fuse8/recipe.hpp"
#include "harness/arena.hpp"

namespace fuse8::test {

void check_compute_scale(Arena& arena, const Matrix& amax, DType fp8, ScaleRule rule, Context context = {});

// Takes the options from `args`, and makes a random history of this shape. It returns all the outputs.
Snapshot check_update(Arena& arena, Shape shape, DelayedUpdate args, bool in_place, Context context = {});

}  // namespace fuse8::test
