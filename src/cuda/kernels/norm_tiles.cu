// Norm forward with a transposed or block-scaled output, in one launch: the lookahead kernel.
// It also serves whatever the row kernel cannot: an SM budget, and the widest rows.
//
// Those outputs need 128 rows at once and the statistics need whole rows, and 128 whole rows fit no SM.
// So each work item has two parts:
//   1. the statistics of a tile's worth of whole rows, a few MB ahead, which also brings them into L2;
//   2. one tile through the tile engine, read from L2, with statistics that earlier items have published.
// During the second, the next item's rows are on their way to shared memory.
//
// Bytes     x comes from memory once and from L2 once.
// Progress  Items are taken from a ticket counter, and publish before they wait. So a block waits only
//           for blocks that are already running, however little of the card it has.
#include "cuda/device/publisher.cuh"
#include "cuda/device/tile_engine.cuh"

namespace fuse8::cuda {
namespace {

template <class Access, SinkKind kSink>
__global__ void __launch_bounds__(kTileThreads, lookahead_blocks(Access::kRegisters == 4))
    norm_tiles(const __grid_constant__ NormTilesParams params) {
  using Source = TileSource<Normalized, Access>;
  const TileParams& tiles = params.tiles;
  const std::uint32_t items = tile_count(tiles.grid) + params.lead;
  const bool has_residual = params.stats.sum.data != nullptr;
  admit_successor();
  // The first tickets go to the first blocks, give or take.
  if (tiles.start.early_blocks > 0) Publisher<Access>(params, blockIdx.x).prefetch();

  if (!await_predecessor(tiles.start.noop)) return;

  __shared__ std::uint32_t tickets[2];
  if (threadIdx.x == 0) tickets[0] = atomicAdd(params.ticket, 1) + 1;
  __syncthreads();
  std::uint32_t item = tickets[0];
  Publisher<Access>(params, item).fetch();
#pragma unroll 1
  for (int parity = 0; item < items;) {
    // The next ticket is larger than any that this block can wait for, so holding it delays no one for ever.
    std::uint32_t next = 0;
    if (threadIdx.x == 0) next = atomicAdd(params.ticket, 1) + 1;

    const bool has_tile = item >= params.lead;
    Tile tile = tile_at<kSink != SinkKind::Block>(tiles.grid, has_tile ? item - params.lead : 0,
                                                  tiles.target.rows, tiles.target.cols);
    Source source(tiles.source, tiles.target, tile);
    TileEngine<Source, kSink, 64> engine(source, tile, tiles.format, tiles.target);
    const bool loads_early = has_tile && !has_residual;
    if (loads_early) engine.load(0);

    // Its barrier also parts one tile's use of shared memory from the next one's.
    Publisher<Access>(params, item).run(parity, [&] {
      if (threadIdx.x == 0) tickets[parity] = next;
    });
    item = tickets[parity];
    const auto fetch_next = [&] { Publisher<Access>(params, item).fetch(); };
    if (!has_tile) {
      fetch_next();
      continue;
    }
    source.peek();
    if (has_residual) {
      source.await();
      fence_device();
      __syncwarp();
    }
    if (!loads_early) engine.load(0);
    engine.finish(NoSums{}, fetch_next);
  }
  wait_for_copies();
}

}  // namespace

Kernel<NormTilesParams> norm_tiles_kernel(Variant variant) {
  return visit_access(variant, [&]<class Access>(Access) {
    return visit_sink(variant.sink,
                      [](auto sink) { return handle(norm_tiles<Access, decltype(sink)::value>); });
  });
}

}  // namespace fuse8::cuda
