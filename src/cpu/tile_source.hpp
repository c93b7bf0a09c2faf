// The first half of the tile engine: any source's values, in FP32.
#pragma once

#include "cpu/tile.hpp"
#include "fuse8/source.hpp"

namespace fuse8::cpu {

void fill_tile(const Source& source, const Tile& tile);

// That of one source, which lies beside its forward pass.
void fill(const RotaryGrad& s, const Tile& tile);

}  // namespace fuse8::cpu
