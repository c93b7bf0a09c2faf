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
#pragma once

#include "cuda/device/publisher.cuh"
#include "cuda/device/scheduler.cuh"
#include "cuda/device/tile_engine.cuh"

namespace fuse8::cuda {

// A source, as sources.cuh describes them, whose statistics come from other blocks of this launch. Outside
// the matrix it may give NaN, which no maximum takes, so one copy of its code serves edge tiles too.
// That rules out column sums.
template <VectorAccess Access>
class PublishedRows : public NormalizedRows<Access> {
 public:
  __device__ __forceinline__ PublishedRows(const NormTilesParams& params, const Tile& tile)
      : NormalizedRows<Access>(params.tiles.source, params.tiles.target, tile), in_(params.stats) {}

  __device__ __forceinline__ bool plain() const {
    return Access::kAligned && this->tile_.whole() && this->params_.streams;
  }
  __device__ __forceinline__ typename Access::Raw load_plainly(int r) const {
    return this->x_.load_plainly(r);
  }

  // An early look, and the wait.
  __device__ __forceinline__ void peek() { bits_ = load_relaxed(this->params_.published + this->lane_row()); }
  __device__ __forceinline__ void await() {
    while (__any_sync(kAllLanes, bits_ == ~std::uint64_t{0})) peek();
  }

  __device__ __forceinline__ void prepare() {
    this->load_weights();
    await();
    const bool inside = this->lane_row_in_tile() < this->tile_.rows;
    this->stats_ = {__uint_as_float(static_cast<std::uint32_t>(bits_)),
                    __uint_as_float(inside ? static_cast<std::uint32_t>(bits_ >> 32) : numerics::kNanBits)};
  }

  template <class Body>
  __device__ __forceinline__ void specialize(Body&& body) const {
    const auto as = [&](auto centered) {
      body([&](int r, const typename Access::Raw& raw) {
        return this->template normalize<decltype(centered)::value>(r, raw);
      });
    };
    if constexpr (Access::kAligned) {
      visit_centered(in_, as);
    } else {
      as(std::true_type{});
    }
  }

 private:
  const StatsParams& in_;
  std::uint64_t bits_;  // Of a RowStats.
};

template <VectorAccess Access, SinkKind kSink, int kLanes, int kVectors>
__global__ void __launch_bounds__(kTileThreads, lookahead_blocks(Access::kRegisters == 4))
    norm_tiles(const __grid_constant__ NormTilesParams params) {
  using Source = PublishedRows<Access>;
  using Engine = TileEngine<Source, kSink, 64>;
  const TileParams& tiles = params.tiles;
  const bool has_residual = params.stats.sum.data != nullptr;
  admit_successor();
  Publisher<Access, kLanes, kVectors> publisher(params);
  if (tiles.start.prefetch.count > 0) {
    // The first tickets go to the first blocks, give or take.
    publisher.take(blockIdx.x);
    publisher.prefetch();
  }
  if (!await_predecessor(tiles.start.noop)) return;

  const auto tile_of = [&](std::uint32_t index) {
    const std::uint32_t y = index / tiles.grid.across;
    return Tile(y, index - y * tiles.grid.across.value, kSink == SinkKind::Block ? kTile : tiles.grid.step,
                tiles.target.rows, tiles.target.cols);
  };
  const auto fetch_rows = [&](std::uint32_t ticket) {
    publisher.take(ticket);
    publisher.fetch();
  };
  float amax = 0.0F;
  int parity = 0;
  const TileScheduler scheduler(tile_count(tiles.grid), tile_of);
  scheduler.in_ticket_order(params.ticket, params.lead, fetch_rows,
                            [&](Tile tile, bool has_tile, auto& next) {
                              Source source(params, tile);
                              Engine engine(source, tile, tiles.format, tiles.target);
                              const bool loads_early = has_tile && !has_residual;
                              if (loads_early) engine.load(0);

                              // Its barrier also parts one tile's use of shared memory from the next one's.
                              publisher.run(parity, [&] { next.share(); });
                              if (!has_tile) return next.begin();
                              source.peek();
                              if (has_residual) {
                                source.await();
                                fence_device();
                                __syncwarp();
                              }
                              if (!loads_early) engine.load(0);
                              const auto meanwhile = [&] {
                                next.begin();
                                if constexpr (kSink == SinkKind::Block) tile.forget_origin();
                              };
                              engine.finish(NoSums{}, meanwhile, &amax);
                            });
  wait_for_copies();
  if (blockIdx.x == 0) Engine::write_header(tiles.format, tiles.target);
  if constexpr (kSink != SinkKind::Block) {
    BlockAmax::post(amax);
    __syncthreads();
    BlockAmax::commit(tiles.format, tiles.target);
  }
}

// Code for several geometries in one kernel costs up to 0.06, even where it never runs. So FP8 from aligned
// rows has a kernel for each.
template <SinkKind kSink>
Kernel<NormTilesParams> norm_tiles_kernel(Variant variant, const RowGeometry& geometry) {
  return visit_access(variant, [&]<class Access>(Access) {
    if constexpr (Access::kAligned && kSink != SinkKind::Floats) {
      return visit_vectors(geometry.vectors, [&](auto vectors) {
        constexpr int kVectors = decltype(vectors)::value;
        return geometry.lanes == 32 ? handle(norm_tiles<Access, kSink, 32, kVectors>)
                                    : handle(norm_tiles<Access, kSink, 0, kVectors>);
      });
    } else {
      return handle(norm_tiles<Access, kSink, 0, 0>);
    }
  });
}

}  // namespace fuse8::cuda
