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

// A row's partner and angles are loaded with it, mostly from L1 and L2.
template <VectorAccess Access>
class TileSource<RotaryGrad, Access> {
 public:
  struct Fragment {
    typename Access::Raw own, partner;
    Words<4> cos[2], sin[2];  // The second of each is for F32 tables.
  };
  static constexpr bool kAligned = true;
  static constexpr bool kCheap = false;
  static constexpr bool kActivation = false;
  static constexpr bool kRolls = true;
  static constexpr int kHalves = 1;
  static constexpr int kRegisters = 2 * Access::kRegisters + 16;

  __device__ __forceinline__ TileSource(const SourceParams& params, const SinkTarget& /*target*/,
                                        const Tile& tile)
      : turning_(params.turning), first_row_(static_cast<std::uint32_t>(tile.patch_row())) {
    const Origin origin = origin_of(params, tile.patch_cols() > 0 ? tile.patch_col() : 0);
    const numerics::Pairs& pairs = turning_.pairs;
    pitch_ = origin.matrix->pitch;
    patch_ = row_of(*origin.matrix, tile.patch_row()) + (origin.head + origin.at) * size_of(kType);
    rows_ = tile.patch_cols() > 0 ? min(tile.patch_rows(), kPatchRows) : 0;
    turning_rows_ = origin.turns ? rows_ : 0;
    to_partner_ = pairs.halves ? (pairs.partner(origin.at) - origin.at) * size_of(kType) : 0;
    cos_at_ = pairs.angle(origin.at);
    sin_at_ = pairs.halves ? pairs.angle(pairs.partner(origin.at)) : cos_at_;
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
    const bool turns = r < turning_rows_, is_wide = turning_.dtype == DType::F32;
    const std::uint32_t position = position_of(turning_, first_row_ + r);
    const char* const cos = row_of(turning_.cos, position) + (cos_at_ & -kVec) * (is_wide ? 4 : 2);
    const char* const sin = row_of(turning_.sin, position) + (sin_at_ & -kVec) * (is_wide ? 4 : 2);
    return {vector(from, r < rows_),
            vector(from + to_partner_, turns && to_partner_ != 0),
            {load_cached<4>(cos, turns), load_cached<4>(cos + 16, turns && is_wide)},
            {load_cached<4>(sin, turns), load_cached<4>(sin + 16, turns && is_wide)}};
  }
  __device__ __forceinline__ void prepare() {}

  template <class Body>
  __device__ __forceinline__ void specialize(Body&& body) const {
    body([&](int /*r*/, const Fragment& raw) {
      const Vec own = Access::decode(kType, raw.own);
      if (turning_rows_ == 0) return own;
      const Vec cos = angles(raw.cos), sin = angles(raw.sin);
      if (turning_.pairs.halves) {
        const Vec other = Access::decode(kType, raw.partner);
        return make_vec(
            [&](int k) { return numerics::turned(own[k], other[k], cos[k], sin[k], to_partner_ < 0); });
      }
      const auto of = [&](const Vec& x, int k) {
        return turning_.pairs.angle_per_element ? x[k] : cos_at_ % kVec == 0 ? x[k / 2] : x[kVec / 2 + k / 2];
      };
      return make_vec([&](int k) {
        return numerics::turned(own[k], own[k ^ 1], of(cos, k), of(sin, k ^ 1), k % 2 != 0);
      });
    });
  }

 private:
  static constexpr DType kType = Access::kDtype;

  static __device__ __forceinline__ typename Access::Raw vector(const char* from, bool wanted) {
    if constexpr (Access::kRegisters == 4) {
      return load_cached<4>(from, wanted);
    } else {
      return Access::load(kType, {from, int{wanted}}, cache_policy(true));
    }
  }

  __device__ __forceinline__ Vec angles(const Words<4> (&raw)[2]) const {
    if (turning_.dtype == DType::BF16) return unpack(DType::BF16, raw[0]);
    if (turning_.dtype == DType::F16) return unpack(DType::F16, raw[0]);
    return make_vec([&](int k) { return __uint_as_float(raw[k / 4].w[k % 4]); });
  }

  const Turning& turning_;
  std::uint32_t first_row_;
  const char* patch_;
  std::int64_t pitch_;
  int rows_;
  int turning_rows_;
  int to_partner_;  // In bytes; 0 if it is in the same vector.
  int cos_at_;
  int sin_at_;
};

// Any head and any alignment, element by element.
template <>
class TileSource<RotaryGrad, AnyAlignment> {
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
