// Norm forward into any output, for rows that fit one tile: the statistics are taken on the way through the
// tile engine, whose 16 lanes for each row are a TinyRow's.
#include "cuda/device/row_stats.cuh"
#include "cuda/device/tile_engine.cuh"

namespace fuse8::cuda {
namespace {

static_assert(TinyRow::kCols == kTile && TinyRow::kLanes == kLanesAcross);

// A source, as sources.cuh describes them.
template <class Access>
class NormalizedHere {
  using Row = Piece<Access, TinyRow>;

 public:
  struct Fragment {
    typename Access::Raw x, residual;
  };
  static constexpr bool kAligned = Access::kAligned;
  static constexpr bool kCheap = false;
  static constexpr bool kActivation = false;
  static constexpr int kHalves = 1;
  static constexpr int kRegisters = 2 * Access::kRegisters;

  __device__ __forceinline__ NormalizedHere(const NormTilesParams& params, const Tile& tile)
      : in_(params.stats),
        weights_(params.tiles.source.weights),
        tile_(tile),
        x_(tile, in_.x, in_.dtype, tile.patch_cols()),
        residual_(tile, in_.residual, in_.dtype, has_residual() ? tile.patch_cols() : 0) {}

  __device__ __forceinline__ void prefetch() const {
    x_.prefetch();
    residual_.prefetch();
  }
  __device__ __forceinline__ Fragment load(int r) const {
    return {x_.load(r, streaming()), residual_.load(r, streaming())};
  }
  __device__ __forceinline__ void prepare() {
    affine_ = load_affine<kAligned>(weights_, tile_.patch_col(), tile_.patch_cols());
  }

  template <class Body>
  __device__ __forceinline__ void specialize(Body&& body) const {
    const auto rows = [&](auto centered, bool adds, bool whole) {
      body([&](int r, const Fragment& raw) {
        const Vec z = normalize<decltype(centered)::value>(r, raw, adds, whole);
        return whole ? z : tile_.clipped(r, z);
      });
    };
    visit_centered(in_, [&](auto centered) {
      kAligned&& tile_.whole() && !has_residual() ? rows(centered, false, true)
                                                  : rows(centered, has_residual(), false);
    });
  }

 private:
  __device__ __forceinline__ bool has_residual() const { return in_.residual.data != nullptr; }

  template <bool kCentered>
  __device__ __forceinline__ Vec normalize(int r, const Fragment& raw, bool adds, bool whole) const {
    const std::int64_t row = tile_.patch_row() + r;
    const bool inside = whole || r < tile_.patch_rows();
    Row piece;
    whole ? piece.locate_whole(row) : piece.locate(in_, row, 0, inside);
    piece.raw[0] = raw.x;
    if (adds) {
      Row other = piece;
      other.raw[0] = raw.residual;
      piece.add(in_, other, streaming());
    }
    Vec x[1];
    piece.decode(in_, x);
    const RowStats stats = row_stats(in_, piece.template moments<kCentered>(x));
    if (inside && patch_x() == 0) store_stats(in_, row, stats);
    return make_vec([&](int k) {
      return numerics::norm_output(x[0][k], stats.mu, stats.rsigma, affine_.g[k], affine_.beta[k]);
    });
  }

  const StatsParams& in_;
  const Weights& weights_;
  const Tile& tile_;
  PatchReader<Access> x_;
  PatchReader<Access> residual_;
  Affine affine_;
};

template <class Access, SinkKind kSink>
__global__ void __launch_bounds__(kTileThreads, 2)
    norm_one_tile(const __grid_constant__ NormTilesParams params) {
  using Source = NormalizedHere<Access>;
  const TileParams& tiles = params.tiles;
  admit_successor();
  for_each_item(tiles.grid.down, [&](std::uint32_t index) {
    const Tile tile(index, 0, kTile, tiles.target.rows, tiles.target.cols);
    Source source(params, tile);
    return TileEngine<Source, kSink, 64>(source, tile, tiles.format, tiles.target)
        .run(tiles.start, index < tiles.start.early_blocks, NoSums{});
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
