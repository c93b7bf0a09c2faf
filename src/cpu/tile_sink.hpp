// The second half of the tile engine: FP32 values into an `Output`, under any scaling.
#pragma once

#include <cstdint>

#include "cpu/tile.hpp"
#include "fuse8/output.hpp"
#include "fuse8/source.hpp"

namespace fuse8::cpu {

class TileSink {
 public:
  // Reads the tensor's scale, and writes what no tile does: its inverse, or the padding of block scales.
  // `out` must outlive the sink.
  TileSink(const Source& source, const Output& out);

  // Stores a tile, whose values it may overwrite, and returns their amax if that is wanted. Threads may store
  // different tiles at once. The tile must be square unless `takes_strips`.
  [[nodiscard]] float store(const Tile& tile) const;
  [[nodiscard]] static bool takes_strips(const Output& out);

  // Takes the largest of the tiles' results.
  void merge_amax(float amax) const;

 private:
  struct BlockScale {
    float multiplier;
    std::uint8_t e8m0;  // MXFP8 only.
  };

  void start_per_tensor();
  void clear_block_scales(const Scales& scales) const;
  [[nodiscard]] BlockScale block_scale(float amax) const;
  void store_scale(Direction direction, Index line, Index block, BlockScale scale) const;

  // `codes` has the tile's shape.
  void encode(const Tile& tile, const View& codes) const;
  void encode_blocks(const Tile& tile, const View& codes) const;
  void encode_columns(const Tile& tile, const View& codes) const;

  const Output& out_;
  DType dtype_;
  DType value_rounding_;
  DType amax_rounding_;
  float scale_cap_;
  float* amax_;
  float scale_ = 1.0F;
};

}  // namespace fuse8::cpu
