// Norm forward into any output, for rows that fit one tile: the statistics are taken on the way through the
// tile engine, whose 16 lanes for each row are a TinyRow's.
#include "cuda/device/prefetch.cuh"
#include "cuda/device/row_stats.cuh"
#include "cuda/device/tile_engine.cuh"

namespace fuse8::cuda {
namespace {

static_assert(TinyRow::kCols == kTile && TinyRow::kLanes == kLanesAcross);

// A source, as sources.cuh describes them.
template <VectorAccess Access>
class NormalizedHere : public TileSource<Normalized, Access> {
  using Base = TileSource<Normalized, Access>;
  using Row = Piece<Access, TinyRow>;
  using Patch = typename Base::Fragment[kPatchRows];

 public:
  __device__ __forceinline__ NormalizedHere(const NormTilesParams& params, const Tile& tile)
      : Base(params.tiles.source, params.tiles.target, tile), in_(params.stats) {}

  __device__ __forceinline__ void prepare(Patch& patch) {
    if (in_.residual.data != nullptr) add_residual(patch);
#pragma unroll
    for (int r = 0; r < kPatchRows; ++r) rows_[r][0] = this->x_.decode(patch[r]);
    // Rows outside the matrix are zeros, which any row's length serves.
    Row any;
    any.locate(in_, 0, 0, true);
    visit_centered(in_, [&](auto centered) {
      this->stats_ = row_stats(in_, any.template moments_by_lane<decltype(centered)::value>(rows_));
    });
    if (patch_x() < min(this->tile_.patch_rows(), kPatchRows))
      store_stats(in_, this->lane_row(), this->stats_);
    this->load_weights();
  }

  template <class Body>
  __device__ __forceinline__ void specialize(Body&& body) const {
    Base::specialize(
        [&](auto&& values) { body([&](int r, const auto& /*raw*/) { return values(r, rows_[r][0]); }); });
  }

 private:
  __device__ __forceinline__ void add_residual(Patch& patch) const {
    constexpr int kAtOnce = Access::kAligned ? 32 / Access::kRegisters : 2;
    const PatchReader<Access> reader(this->tile_, in_.residual, in_.dtype, this->tile_.patch_cols());
#pragma unroll
    for (int first = 0; first < kPatchRows; first += kAtOnce) {
      Row others[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) others[n].raw[0] = reader.load(first + n, streaming());
#pragma unroll
      for (int r = first; r < first + kAtOnce; ++r) {
        Row row;
        row.locate(in_, this->tile_.patch_row() + r, 0, r < this->tile_.patch_rows());
        row.raw[0] = patch[r];
        row.add(in_, others[r - first], streaming());
        patch[r] = row.raw[0];
      }
    }
  }

  const StatsParams& in_;
  Vec rows_[kPatchRows][1];
};

template <VectorAccess Access, SinkKind kSink>
__global__ void __launch_bounds__(kTileThreads, 2)
    norm_one_tile(const __grid_constant__ NormTilesParams params) {
  using Source = NormalizedHere<Access>;
  const TileParams& tiles = params.tiles;
  const auto tile_of = [&](std::uint32_t index) {
    return Tile(index, 0, kTile, tiles.target.rows, tiles.target.cols);
  };
  const auto prefetch = [&](std::uint32_t index) {
    const Tile tile = tile_of(index);
    prefetch_tile(params.stats.x, element_size<Access>(params.stats.dtype), tile, tile.cols);
    prefetch_tile(params.stats.residual, element_size<Access>(params.stats.dtype), tile, tile.cols);
  };
  admit_successor();
  for_each_item(tiles.grid.down, [&](std::uint32_t index) {
    prefetch_as_planned(tiles.start.prefetch, index, prefetch);
    const Tile tile = tile_of(index);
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
