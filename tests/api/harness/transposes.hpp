// The operations that move elements, run on random data and checked. Each returns the moved elements.
#pragma once

#include "harness/outputs.hpp"

namespace fuse8::test {

Snapshot check_transpose(Arena& arena, DType dtype, Shape shape, Context context = {});
Snapshot check_transpose_dbias(Arena& arena, DType dtype, Shape shape, bool scaled, SumsSpec sums,
                               Context context = {});
Snapshot check_swap(Arena& arena, DType dtype, Index first, Index second, Index cols, Context context = {});

}  // namespace fuse8::test
