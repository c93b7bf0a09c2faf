// Joins any source to any sinks, one tile at a time. A tile is read in full before any of it is written, so
// rowwise output may overwrite an input of the same layout.
#pragma once

#include "cpu/column_partials.hpp"
#include "cpu/tile.hpp"
#include "cpu/tile_sink.hpp"

namespace fuse8::cpu {

// One call's pass over a matrix: run every tile once, in any order and on any threads, then `finish`.
class TilePass {
 public:
  // `source` and `out` must outlive the pass.
  TilePass(const Source& source, const Output& out, const ColumnSums& dbias = {},
           const Workspace& workspace = {});

  [[nodiscard]] const TileGrid& grid() const { return grid_; }

  // These return the amax of what they stored, and `finish` takes the largest.
  [[nodiscard]] float run_tile(Index index) const;
  [[nodiscard]] float run_all() const;
  void finish(float amax) const;

 private:
  const Source& source_;
  TileGrid grid_;
  TileSink sink_;
  ColumnPartials partials_;
};

}  // namespace fuse8::cpu
