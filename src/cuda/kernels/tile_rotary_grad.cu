// The tile engine's source for `RotaryGrad`. sources.cuh says what a source offers.
#include "cuda/device/elements.cuh"
#include "cuda/kernels/tile_kernel.cuh"

namespace fuse8::cuda {
namespace {

// Where a column of the packed gradient comes from.
struct Origin {
  const In* matrix;
  int head;  // Its first column in that matrix.
  int at;    // Within the head.
  bool turns;
};

__device__ __forceinline__ Origin origin_of(const SourceParams& params, std::int64_t col) {
  const Turning& turning = params.turning;
  const int packed = static_cast<int>(static_cast<std::uint32_t>(col) / turning.head_size);
  const auto [part, index] = numerics::unpacked_head(turning.heads, packed);
  const int at = static_cast<int>(col) - packed * turning.heads.size;
  return {part == numerics::kQ   ? &params.x
          : part == numerics::kK ? &params.b
                                 : &params.grad,
          index * turning.heads.size, at, part != numerics::kV && at < 2 * turning.pairs.count};
}

__device__ __noinline__ float element_gradient(const SourceParams& params, std::int64_t row,
                                               std::int64_t col) {
  const Turning& turning = params.turning;
  const auto [matrix, head, at, turns] = origin_of(params, col);
  const float own = load_element(params.dtype, row_of(*matrix, row), head + at);
  if (!turns) return own;
  const int partner = turning.pairs.partner(at);
  const std::uint32_t position = position_of(turning, row);
  return numerics::turned(
      own, load_element(params.dtype, row_of(*matrix, row), head + partner),
      load_element(turning.dtype, row_of(turning.cos, position), turning.pairs.angle(at)),
      load_element(turning.dtype, row_of(turning.sin, position), turning.pairs.angle(partner)),
      !turning.pairs.is_first(at));
}

}  // namespace

// Only a thread's own vectors wait in registers. Its partners' and the tables' come from L1 or L2 as each row
// is computed.
template <class Access>
class TileSource<RotaryGrad, Access> {
 public:
  using Fragment = typename Access::Raw;
  static constexpr bool kAligned = true;
  static constexpr bool kCheap = false;
  static constexpr bool kActivation = false;
  static constexpr int kHalves = 1;
  static constexpr int kRegisters = Access::kRegisters + 4;
  static constexpr bool kHoldsWeights = true;  // The tables' vectors need as many registers.

  __device__ __forceinline__ TileSource(const SourceParams& params, const SinkTarget& /*target*/,
                                        const Tile& tile)
      : turning_(params.turning), first_row_(static_cast<std::uint32_t>(tile.patch_row())) {
    const Origin origin = origin_of(params, tile.patch_cols() > 0 ? tile.patch_col() : 0);
    pitch_ = origin.matrix->pitch;
    patch_ = row_of(*origin.matrix, tile.patch_row()) + (origin.head + origin.at) * size_of(kType);
    rows_ = tile.patch_cols() > 0 ? min(tile.patch_rows(), kPatchRows) : 0;
    at_ = origin.turns ? origin.at : -1;
  }

  static __device__ __forceinline__ void prefetch(const SourceParams& params, const Tile& tile) {
    const int row = thread_x() / 2;
    const int col = thread_x() % 2 * kTile / 2;
    if (row >= tile.rows || col >= tile.cols) return;
    const Origin origin = origin_of(params, tile.col0() + col);
    prefetch_l2(row_of(*origin.matrix, tile.row0() + row) + (origin.head + origin.at) * size_of(kType));
  }

  __device__ __forceinline__ Fragment load(int r) const {
    const char* const from = patch_ + r * pitch_;
    if constexpr (Access::kRegisters == 4) {
      return load_cached<4>(from, r < rows_);
    } else {
      return Access::load(kType, {from, r < rows_ ? kVec : 0}, cache_policy(true));
    }
  }
  __device__ __forceinline__ void prepare() {}

  template <class Body>
  __device__ __forceinline__ void specialize(Body&& body) const {
    if (!__any_sync(kAllLanes, at_ >= 0)) {
      body([&](int /*r*/, const Fragment& raw) { return Access::decode(kType, raw); });
    } else if (turning_.pairs.halves && turning_.dtype == kType &&
               __all_sync(kAllLanes, at_ >= 0 && rows_ == kPatchRows)) {
      // The usual case has no branch between rows, so their loads overlap.
      body(
          [&](int r, const Fragment& raw) { return turn_halves_back(r, Access::decode(kType, raw), kType); });
    } else {
      body([&](int r, const Fragment& raw) {
        const Vec own = Access::decode(kType, raw);
        if (at_ < 0 || r >= rows_) return own;
        return turning_.pairs.halves ? turn_halves_back(r, own, turning_.dtype)
                                     : turn_neighbours_back(r, own);
      });
    }
  }

 private:
  static constexpr DType kType = Access::kDtype;

  // The cosines and the sines.
  __device__ __forceinline__ VecPair angles(int r, DType dtype, int cos_at, int sin_at) const {
    const std::uint32_t position = position_of(turning_, first_row_ + r);
    return {load_vector(dtype, row_of(turning_.cos, position), cos_at),
            load_vector(dtype, row_of(turning_.sin, position), sin_at)};
  }

  __device__ __forceinline__ Vec turn_halves_back(int r, const Vec& own, DType dtype) const {
    const numerics::Pairs pairs{turning_.pairs.count, true, turning_.pairs.angle_per_element};
    const int partner = pairs.partner(at_);
    const Vec other = load_vector(kType, patch_ + r * pitch_, partner - at_);
    const VecPair table = angles(r, dtype, pairs.angle(at_), pairs.angle(partner));
    return make_vec([&](int k) {
      return numerics::turned(own[k], other[k], table.left[k], table.right[k], partner < at_);
    });
  }

  __device__ __forceinline__ Vec turn_neighbours_back(int r, const Vec& own) const {
    const numerics::Pairs& pairs = turning_.pairs;
    const int angle = pairs.angle(at_);
    const VecPair table = angles(r, turning_.dtype, angle & -kVec, angle & -kVec);
    const auto of = [&](const Vec& x, int k) {
      return pairs.angle_per_element ? x[k] : angle % kVec == 0 ? x[k / 2] : x[kVec / 2 + k / 2];
    };
    return make_vec([&](int k) {
      return numerics::turned(own[k], own[k ^ 1], of(table.left, k), of(table.right, k ^ 1), k % 2 != 0);
    });
  }

  const Turning& turning_;
  std::uint32_t first_row_;
  const char* patch_;
  std::int64_t pitch_;
  int rows_;
  int at_;  // Within the head; negative if this vector does not turn.
};

// Any head and any alignment, element by element.
template <>
class TileSource<RotaryGrad, Loose> {
 public:
  using Fragment = Vec;
  static constexpr bool kAligned = false;
  static constexpr bool kCheap = false;
  static constexpr bool kActivation = false;
  static constexpr int kHalves = 1;
  static constexpr int kRegisters = kVec;

  __device__ __forceinline__ TileSource(const SourceParams& params, const SinkTarget& /*target*/,
                                        const Tile& tile)
      : params_(params), tile_(tile) {}

  static __device__ __forceinline__ void prefetch(const SourceParams& /*params*/, const Tile& /*tile*/) {}

  __device__ __forceinline__ Fragment load(int r) const {
    return make_vec([&](int k) {
      return k < tile_.count(r) ? element_gradient(params_, tile_.patch_row() + r, tile_.patch_col() + k)
                                : 0.0F;
    });
  }
  __device__ __forceinline__ void prepare() {}
  template <class Body>
  __device__ __forceinline__ void specialize(Body&& body) const {
    body([](int /*r*/, const Fragment& values) { return values; });
  }

 private:
  const SourceParams& params_;
  const Tile& tile_;
};

template Kernel<TileParams> tile_kernel<RotaryGrad>(Variant);

}  // namespace fuse8::cuda
