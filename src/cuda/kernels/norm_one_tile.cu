// Norm forward into any output, for rows that fit one tile: the statistics are taken on the way through the
// tile engine. It has 16 lanes for each row, where a narrower row's geometry has 8: the rest add zeros.
#include "cuda/device/row_stats.cuh"
#include "cuda/device/scheduler.cuh"
#include "cuda/device/tile_engine.cuh"

namespace fuse8::cuda {
namespace {

// A source, as sources.cuh describes them.
template <VectorAccess Access>
class NormalizedHere : public TileSource<Normalized, Access> {
  using Base = TileSource<Normalized, Access>;
  using Row = Piece<Access, kLanesAcross, 1>;
  using Patch = typename Base::Fragment[kPatchRows];

 public:
  __device__ __forceinline__ NormalizedHere(const NormTilesParams& params, const Tile& tile)
      : Base(params.tiles.source, params.tiles.target, tile), in_(params.stats) {}

  __device__ __forceinline__ void prepare(Patch& patch) {
    if (in_.residual.data != nullptr) add_residual(patch);
#pragma unroll
    for (int r = 0; r < kPatchRows; ++r) rows_[r] = this->x_.decode(patch[r]);
    // Rows outside the matrix are zeros, which any row's length serves.
    Row any;
    any.locate(in_, 0, 0, true);
    visit_centered(in_, [&](auto centered) {
      this->stats_ = row_stats(in_, any.template moments_by_lane<decltype(centered)::value, kPatchRows>(
                                        [&](int r) { return rows_[r]; }));
    });
    if (patch_x() < min(this->tile_.patch_rows(), kPatchRows))
      store_stats(in_, this->lane_row(), this->stats_);
    this->load_weights();
  }

  template <class Body>
  __device__ __forceinline__ void specialize(Body&& body) const {
    Base::specialize(
        [&](auto&& values) { body([&](int r, const auto& /*raw*/) { return values(r, rows_[r]); }); });
  }

 private:
  __device__ __forceinline__ void add_residual(Patch& patch) const {
    constexpr int kAtOnce = Access::kAligned ? 32 / Access::kRegisters : 2;
    const PatchReader<Access> reader(this->tile_, in_.residual, in_.dtype, this->tile_.patch_cols());
#pragma unroll
    for (int first = 0; first < kPatchRows; first += kAtOnce) {
      typename Access::Raw others[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) others[n] = reader.load(first + n, streaming());
#pragma unroll
      for (int r = first; r < first + kAtOnce; ++r) {
        Row row;
        row.locate(in_, this->tile_.patch_row() + r, 0, r < this->tile_.patch_rows());
        patch[r] = row.add(in_, 0, patch[r], others[r - first]);
      }
    }
  }

  const StatsParams& in_;
  Vec rows_[kPatchRows];
};

template <VectorAccess Access, SinkKind kSink>
__global__ void __launch_bounds__(kTileThreads, 2)
    norm_one_tile(const __grid_constant__ NormTilesParams params) {
  using Source = NormalizedHere<Access>;
  const TileParams& tiles = params.tiles;
  const auto prefetch = [&](const Tile& tile) {
    prefetch_tile(params.stats.x, element_size<Access>(params.stats.dtype), tile, tile.cols);
    prefetch_tile(params.stats.residual, element_size<Access>(params.stats.dtype), tile, tile.cols);
  };
  const auto tile_of = [&](std::uint32_t index) {
    return Tile(index, 0, kTile, tiles.target.rows, tiles.target.cols);
  };
  admit_successor();
  TileScheduler(tiles.grid.down, tile_of)
      .in_block_order(tiles.start.prefetch, prefetch, [&](const Tile& tile) {
        Source source(params, tile);
        return TileEngine<Source, kSink, 64>(source, tile, tiles.format, tiles.target)
            .run(tiles.start.noop, NoSums{});
      });
}

}  // namespace

Kernel<NormTilesParams> norm_one_tile_kernel(Variant variant) {
  return visit_access(variant, [&]<class Access>(Access) {
    return visit_sink(variant.sink,
                      [](auto sink) { return handle(norm_one_tile<Access, decltype(sink)::value>); });
  });
}

}  // namespace fuse8::cuda
