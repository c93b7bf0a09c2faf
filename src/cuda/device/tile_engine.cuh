// The tile engine: any source into any sink.
//
// Bytes  Each input is read once and each output written once; 8192 x 8192 from BF16 into FP8 in both
// directions
//        is 268 MB, or 89 us at 3 TB/s.
// Tile   128 x 128 for a block of 256 threads, with 8 x 8 values for each thread (tile.cuh).
// Plan   1. A thread starts as many rows' loads as its registers allow, then turns each row into FP32.
//        2. The sink casts it and stores its rowwise part at once; a block scaling measures the tile first.
//        3. The transposed part goes through shared memory (stage.cuh).
// Order  Sums have a fixed order and the only atomic is a maximum, so results repeat bit for bit.
#pragma once

#include "cuda/device/block_sink.cuh"
#include "cuda/device/sources.cuh"
#include "cuda/device/tensor_sink.cuh"

namespace fuse8::cuda {

template <class Source, SinkKind kSink>
struct TileEngine {
  static constexpr bool kBlockwise = kSink == SinkKind::Block;
  using Sink = std::conditional_t<kBlockwise, BlockSink<Source::kAligned>,
                                  TensorSink<Source::kAligned, kSink == SinkKind::Fp8>>;

  // Rows loaded at once: at most 48 registers of them.
  static constexpr int kStep = Source::kRegisters <= 6 ? 8 : Source::kRegisters <= 12 ? 4 : 2;
  // Between a block scaling's two passes, a thread keeps either its packed input or 64 floats.
  static constexpr bool kKeepsInput = Source::kCheap && kStep == kPatchRows;
  // Blocks for each SM, which caps a thread at 128, 80 or 64 registers.
  static constexpr int kBlocks =
      !Source::kAligned ? 2
      : kBlockwise      ? (kKeepsInput ? 3 : 2)
      : kSink == SinkKind::Fp8 && kStep * Source::kRegisters + Source::kExtraRegisters <= 32 ? 4
                                                                                             : 3;

  // `make_source` is called only for a tile with elements.
  template <class MakeSource, class Sums>
  static __device__ __forceinline__ void run(const Tile& tile, const SinkFormat& format,
                                             const SinkTarget& target, Sums sums, MakeSource&& make_source) {
    if (!tile.empty()) {
      Source source = make_source();
      Sink sink(format, target, tile);
      if constexpr (kBlockwise) {
        measure_then_store(source, sink, sums, format.intermediate);
      } else {
        stream(source, sink, sums);
      }
      sink.finish();
      sums.commit(tile, target.cols);
    }
    if (tile.first()) Sink::write_header(format, target);
  }

 private:
  using Fragment = typename Source::Fragment;

  static __device__ __forceinline__ void load_step(Source& source, int first, Fragment (&raw)[kStep]) {
#pragma unroll
    for (int i = 0; i < kStep; ++i) raw[i] = source.load(first + i);
    if (first == 0) source.prepare();
  }

  template <class Sums>
  static __device__ __forceinline__ void stream(Source& source, Sink& sink, Sums& sums) {
    // The sink transposes four rows at a time; beyond that, a real loop keeps the code small.
    constexpr int kUnrolled = kStep < 4 ? 4 : kStep;
#pragma unroll 1
    for (int base = 0; base < kPatchRows; base += kUnrolled) {
#pragma unroll
      for (int step = 0; step < kUnrolled; step += kStep) {
        Fragment raw[kStep];
        load_step(source, base + step, raw);
#pragma unroll
        for (int i = 0; i < kStep; ++i) {
          const Vec x = source.values(base + step + i, raw[i]);
          sums.add(x);
          sink.put(base + step + i, (step + i) % 4, x);
        }
      }
    }
    sums.post();
  }

  template <class Sums>
  static __device__ __forceinline__ void measure_then_store(Source& source, Sink& sink, Sums& sums,
                                                            DType intermediate) {
    Fragment raw[kStep];
    Vec kept[kPatchRows];
#pragma unroll
    for (int step = 0; step < kPatchRows; step += kStep) {
      load_step(source, step, raw);
#pragma unroll
      for (int r = step; r < step + kStep; ++r) {
        kept[r] = source.values(r, raw[r - step]);
        sums.add(kept[r]);
        sink.measure(r, kept[r]);
      }
    }
    sums.post();
    sink.choose_scales();
#pragma unroll
    for (int r = 0; r < kPatchRows; ++r) {
      if constexpr (kKeepsInput) {
        forget_origin(raw[r]);
        kept[r] = source.values(r, raw[r]);
      }
      sink.put(r, Source::kCheap ? kept[r] : round_to(intermediate, kept[r]));
    }
  }
};

// Calls `pick` with the kind as a constant.
template <class F>
auto visit_sink(SinkKind sink, F&& pick) {
  if (sink == SinkKind::Fp8) return pick(std::integral_constant<SinkKind, SinkKind::Fp8>{});
  if (sink == SinkKind::Floats) return pick(std::integral_constant<SinkKind, SinkKind::Floats>{});
  return pick(std::integral_constant<SinkKind, SinkKind::Block>{});
}

}  // namespace fuse8::cuda
