// Transposes that keep every bit, NaN payloads included, so they bypass the tile engine's FP32 values and
// share its tiles and stage. FP8 input may also feed column sums.
#include "cuda/device/access.cuh"
#include "cuda/device/block_results.cuh"
#include "cuda/device/scheduler.cuh"
#include "cuda/device/stage.cuh"

namespace fuse8::cuda {
namespace {

template <int kSize, bool kAligned>
__global__ void __launch_bounds__(kTileThreads, kAligned ? (kSize == 1   ? 6
                                                            : kSize == 2 ? 4
                                                                         : 3)
                                                         : (kSize == 1 ? 4 : 2))
    transpose_tiles(const __grid_constant__ TransposeParams params) {
  using Read = Reader<kSize, kAligned>;
  const auto tile_of = [&](std::uint32_t index) {
    return tile_at(params.grid, index, params.rows, params.cols);
  };
  const auto prefetch = [&](const Tile& tile) { prefetch_tile(params.x, kSize, tile, tile.cols); };
  admit_successor();
  const TileScheduler scheduler(tile_count(params.grid), tile_of);
  scheduler.in_block_order(params.start.prefetch, prefetch, [&](const Tile& tile) {
    const char* patch = pinned(tile.patch_in(params.x, kSize));
    if (!await_predecessor(params.start.noop)) return false;
    typename Read::Raw raw[kPatchRows];
#pragma unroll
    for (int r = 0; r < kPatchRows; ++r)
      raw[r] = Read::load({patch + r * params.x.pitch, tile.count(r), params.x.end}, cache_policy(true));

    TileSums<> sums(kSize == 1 ? params.partials : nullptr);
    [[maybe_unused]] stage::ByteRows bytes;
#pragma unroll
    for (int r = 0; r < kPatchRows; ++r) {
      const auto row = Read::words(raw[r]);
      if constexpr (kSize == 1) {
        bytes.put(dynamic_shared(), r, r % 4, row);
        if (params.partials != nullptr) sums.add(unpack(params.dtype, row));
      } else {
        stage::put_row(dynamic_shared(), r, row);
      }
    }
    sums.post();
    __syncthreads();
    stage::drain(stage::columns_of(dynamic_shared(), tile, params.out, kSize));
    sums.commit(tile, params.cols);
    return true;
  });
}

// Rows move whole, in the widest unit that their alignment allows.
template <class Unit>
__global__ void __launch_bounds__(kSwapThreads) swap_rows(const SwapParams params) {
  if (!begin_kernel(params.noop)) return;
  constexpr std::int64_t kPerBlock = kSwapThreads * kSwapUnitsPerThread;
  const std::int64_t total = params.first * params.second * params.units_per_row;
  for (std::int64_t base = blockIdx.x * kPerBlock; base < total; base += gridDim.x * kPerBlock) {
    Unit units[kSwapUnitsPerThread];
    Unit* to[kSwapUnitsPerThread] = {};
#pragma unroll
    for (int n = 0; n < kSwapUnitsPerThread; ++n) {
      const std::int64_t index = base + n * kSwapThreads + threadIdx.x;
      if (index >= total) continue;
      const std::int64_t row = index / params.units_per_row;
      const std::int64_t col = index - row * params.units_per_row;
      const std::int64_t from_row = row % params.first * params.second + row / params.first;
      units[n] = reinterpret_cast<const Unit*>(params.x.data + from_row * params.x.pitch)[col];
      to[n] = reinterpret_cast<Unit*>(params.out.data + row * params.out.pitch) + col;
    }
#pragma unroll
    for (int n = 0; n < kSwapUnitsPerThread; ++n) {
      if (to[n] != nullptr) *to[n] = units[n];
    }
  }
}

template <int kSize>
Kernel<TransposeParams> transpose_of_size(bool aligned) {
  return handle(aligned ? transpose_tiles<kSize, true> : transpose_tiles<kSize, false>);
}

}  // namespace

Kernel<TransposeParams> transpose_kernel(int element_size, bool aligned) {
  if (element_size == 1) return transpose_of_size<1>(aligned);
  return element_size == 2 ? transpose_of_size<2>(aligned) : transpose_of_size<4>(aligned);
}

Kernel<SwapParams> swap_kernel(int unit_bytes) {
  if (unit_bytes >= 16) return handle(swap_rows<uint4>);
  if (unit_bytes >= 4) return handle(swap_rows<std::uint32_t>);
  return handle(unit_bytes == 2 ? swap_rows<std::uint16_t> : swap_rows<std::uint8_t>);
}

}  // namespace fuse8::cuda
