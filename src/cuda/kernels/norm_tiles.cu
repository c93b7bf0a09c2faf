// Norm forward with a transposed or block-scaled output, in one launch.
//
// Those outputs need 128 rows at once and the statistics need whole rows, and 128 whole rows fit no SM. So
// each work item has two parts:
//   1. the statistics of one tile's worth of whole rows, a few MB ahead, which also brings those rows into
//   L2;
//   2. one tile through the tile engine, read from L2, with statistics that earlier items have published.
// Bytes     x comes from memory once and from L2 once.
// Progress  Items are taken from a ticket counter, and publish before they wait. So a block waits only for
// blocks
//           that are already running, however little of the card it has.
#include "cuda/device/row_stats.cuh"
#include "cuda/device/tile_engine.cuh"

namespace fuse8::cuda {
namespace {

// The batches of a row of tiles are spread evenly over its `across` items.
template <class Access, int kRows, int kVectors>
__device__ __forceinline__ void publish_statistics(const NormTilesParams& params, std::uint32_t item) {
  const std::uint32_t across = params.tiles.grid.across;
  const std::uint32_t panel = item / across;
  const std::uint32_t position = item - panel * across;
  Team<false> team(params.stats.team_size);
  const int batch_rows = team.per_block() * kRows;
  const std::uint32_t batches = kTile / batch_rows;
  const std::uint32_t end = (position + 1) * batches / across;
#pragma unroll 1
  for (std::uint32_t n = position * batches / across; n < end; ++n) {
    const std::int64_t first = std::int64_t{panel} * kTile + n * batch_rows;
    if (first >= params.stats.rows) return;
    RowBatch<Access, kRows, kVectors> batch(params.stats, team, first);
    batch.compute(cache_policy(params.stats.evict));
    if (team.rank != 0) continue;
    if (params.stats.sum.data != nullptr) fence_device();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const std::uint64_t bits =
          std::uint64_t{__float_as_uint(batch.stats[i].rsigma)} << 32 | __float_as_uint(batch.stats[i].mu);
      if (batch.has_row(i)) store_relaxed(params.published + batch.row(i), bits);
    }
  }
}

template <class Access, SinkKind kSink>
using NormEngine = TileEngine<TileSource<Normalized, Access>, kSink>;

template <class Access, SinkKind kSink>
__global__ void __launch_bounds__(kTileThreads, NormEngine<Access, kSink>::kBlocks)
    norm_tiles(const __grid_constant__ NormTilesParams params) {
  constexpr int kInFlight = 32 / Access::kRegisters;  // Vectors for each thread.
  const TileParams& tiles = params.tiles;
  if (!begin_kernel(tiles.noop)) return;
  const std::uint32_t tile_count = tiles.grid.down * tiles.grid.across;
  const std::uint32_t items = tile_count + params.lead;
  __shared__ std::uint32_t ticket;
#pragma unroll 1
  for (;;) {
    if (threadIdx.x == 0) ticket = atomicAdd(params.ticket, 1) + 1;
    __syncthreads();
    const std::uint32_t item = ticket;
    if (item >= items) return;

    if (item < tile_count) {
      if (params.stats.cols <= kNarrowVectors * kVec) {
        publish_statistics<Access, kInFlight, 1>(params, item);
      } else {
        publish_statistics<Access, kInFlight / 4, 4>(params, item);
      }
    }
    if (item >= params.lead) {
      const Tile tile = tile_at(tiles.grid, item - params.lead, tiles.target.rows, tiles.target.cols);
      NormEngine<Access, kSink>::run(tile, tiles.format, tiles.target, NoSums{}, [&] {
        return TileSource<Normalized, Access>(tiles.source, tiles.target, tile);
      });
    }
    if (gridDim.x == items) return;
    __syncthreads();
  }
}

}  // namespace

Kernel<NormTilesParams> norm_tiles_kernel(Variant variant) {
  return visit_access(variant, [&]<class Access>(Access) {
    return visit_sink(variant.sink,
                      [](auto sink) { return handle(norm_tiles<Access, decltype(sink)::value>); });
  });
}

}  // namespace fuse8::cuda
