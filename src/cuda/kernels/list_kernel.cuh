// The tile engine over a list of tensors, which the kernel's arguments describe.
#pragma once

#include "cuda/device/scheduler.cuh"
#include "cuda/device/tile_engine.cuh"

namespace fuse8::cuda {

template <int kCapacity>
__device__ __forceinline__ int owner_of_tile(const ListParams<kCapacity>& params, std::uint32_t index) {
  int owner = 0;
#pragma unroll
  for (int step = kCapacity / 2; step > 0; step /= 2) {
    if (owner + step < params.count && params.first_tile[owner + step] <= index) owner += step;
  }
  return owner;
}

// A work item: one tile of one tensor.
struct ListItem {
  In x;
  const SinkTarget& target;
  Tile tile;
  bool streams;
};

template <bool kMayOverlap, int kCapacity>
__device__ __forceinline__ ListItem item_at(const ListParams<kCapacity>& params, std::uint32_t index) {
  const int owner = warp_uniform(owner_of_tile(params, index));
  const auto& tensor = params.tensors[owner];
  const SinkTarget& target = tensor.target;
  const auto across = max(static_cast<std::uint32_t>(numerics::ceil_div(target.cols, kTile)), 1U);
  const std::uint32_t within = index - params.first_tile[owner];
  return {{tensor.x, tensor.pitch,
           tensor.x + (target.rows - 1) * tensor.pitch + target.cols * size_of(params.dtype)},
          target,
          {within / across, within % across, kMayOverlap ? tensor.step : kTile, target.rows, target.cols},
          tensor.streams};
}

// The search delays a block's loads, which a fourth block makes up for where registers allow one.
template <class Source, SinkKind kSink, int kCapacity>
__global__ void __launch_bounds__(kTileThreads, kSink == SinkKind::Fp8 && Source::kRegisters == 4
                                                    ? 4
                                                    : TileEngine<Source, kSink>::kBlocks)
    quantize_list(const __grid_constant__ ListParams<kCapacity> params) {
  const auto item_of = [&](std::uint32_t index) { return item_at<kSink != SinkKind::Block>(params, index); };
  const auto prefetch = [&](const ListItem& item) {
    prefetch_tile(item.x, size_of(params.dtype), item.tile, item.tile.cols);
  };
  admit_successor();
  if (guess_was_good(params.check, params.start.noop)) return;
  const TileScheduler scheduler(params.first_tile[params.count], item_of);
  // Even an idle second search costs an aligned list 0.01.
  scheduler.template in_block_order<!Source::kAligned>(
      params.start.prefetch, prefetch, [&](const ListItem& item) {
        Source source(item.x, params.dtype, item.streams, item.tile);
        return TileEngine<Source, kSink>(source, item.tile, params.format, item.target)
            .run(params.start.noop, NoSums{});
      });
}

template <int kCapacity>
Kernel<ListParams<kCapacity>> list_kernel(Variant variant) {
  return visit_access(variant, [&]<class Access>(Access) {
    using Source = TileSource<Values, Access>;
    return visit_sink(variant.sink, [](auto sink) {
      return handle(quantize_list<Source, decltype(sink)::value, kCapacity>);
    });
  });
}

}  // namespace fuse8::cuda
