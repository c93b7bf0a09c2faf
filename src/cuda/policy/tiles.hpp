// The launch choices of the tile engine and the transposes.
#pragma once

#include "cuda/policy/call.hpp"
#include "cuda/policy/launch.hpp"

namespace fuse8::cuda::policy {

struct Tiles {
  Variant variant;
  numerics::Extent matrix;  // One half, where a tile gives both halves of a gated gradient.
  TileGrid grid;
  bool streams;  // The input leaves L2 first once it is read.
  Launch launch;
};
Tiles tiles(const Card& card, const Source& source, const Output& out, bool has_sums);
Tiles transpose(const Card& card, const ConstView& x, const View& out, bool has_sums);

// A vector, a few long rows or an odd pitch would leave tiles mostly empty or unaligned.
bool wastes_tiles(numerics::Extent matrix);

struct ListTensor {
  TileGrid grid;
  bool streams;
};
ListTensor list_tensor(const Card& card, const ConstView& x, const Output& out);

struct List {
  Variant variant;
  Launch launch;
};
List list(const Card& card, std::span<const ConstView> inputs, std::span<const Output> outputs);

// ---- What the norms' tiles share with these

TileGrid tile_grid(const Card& card, numerics::Extent matrix, const Output& out, DType input,
                   bool is_aligned);
// `halves` is 2 where a tile gives both halves of a gated gradient.
Launch tile_launch(std::int64_t tiles, const Output& out, bool is_aligned, int halves = 1);
// Transposed data is staged, and so are unaligned bytes in either direction.
int stage_bytes(const Output& out, bool is_aligned);

inline std::int64_t tile_count(const TileGrid& grid) { return std::int64_t{grid.down} * grid.across.value; }

}  // namespace fuse8::cuda::policy
