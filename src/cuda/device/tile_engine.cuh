// The tile engine: any source into any sink.
//
// Bytes  Each input is read once and each output written once; 8192 x 8192 from BF16 into FP8 in both
//        directions is 268 MB, or 89 us at 3 TB/s.
// Tile   128 x 128 for a block of 256 threads, with 8 x 8 values for each thread (tile.cuh).
// Plan   1. A thread starts as many rows' loads as its registers allow, then turns each row into FP32.
//        2. The sink casts it and stores its rowwise part; a block scaling measures the tile first.
//        3. The transposed part goes through shared memory (stage.cuh), as do unaligned rows of bytes.
// Order  Sums have a fixed order and the only atomic is a maximum, so results repeat bit for bit.
#pragma once

#include "cuda/device/block_sink.cuh"
#include "cuda/device/sources.cuh"
#include "cuda/device/tensor_sink.cuh"
#include "cuda/device/tile_concepts.cuh"

namespace fuse8::cuda {

// Rows are loaded as many at once as fit in `kLoadRegisters`. A block scaling needs 64 anyway.
template <PatchSource Source, SinkKind kSink,
          int kLoadRegisters = kSink == SinkKind::Block&& Source::kAligned ? 64 : 48>
class TileEngine {
  static constexpr bool kBlockwise = kSink == SinkKind::Block;
  using Sink = std::conditional_t<kBlockwise, BlockSink<Source::kAligned>,
                                  TensorSink<Source::kAligned, kSink == SinkKind::Fp8, Source::kHalves>>;
  static_assert(kBlockwise ? MeasuringSink<Sink> : StreamingSink<Sink>);

  static constexpr int kStep = 8 * Source::kRegisters <= kLoadRegisters   ? 8
                               : 4 * Source::kRegisters <= kLoadRegisters ? 4
                                                                          : 2;
  // Between a block scaling's two passes, a thread keeps either its packed input or 64 floats.
  static constexpr bool kKeepsInput = Source::kCheap && Source::kRegisters <= 4;
  static constexpr bool kHoldsWeights = requires { requires Source::kHoldsWeights; };
  // With so few blocks, a thread's loads must not pause while it computes.
  static constexpr bool kRolls = Source::kHalves == 2 || requires { requires Source::kRolls; };
  // Without a branch between them, rows overlap. That pays only where instruction slots are short.
  static constexpr bool kCopyForEachFormat =
      kSink == SinkKind::Fp8 && Source::kAligned && requires(Source source) {
    source.peek();
  };

 public:
  // Blocks for each SM, which caps a thread at 128 or 80 registers. Even a few spilled ones cost 0.03.
  static constexpr bool kNeedsManyRegisters = kBlockwise ? !kKeepsInput
                                                         : Source::kRegisters > 4 &&
                                                               (kSink == SinkKind::Floats || kHoldsWeights);
  static constexpr int kBlocks = !Source::kAligned || kRolls || kNeedsManyRegisters ? 2 : 3;

  __device__ __forceinline__ TileEngine(Source& source, const Tile& tile, const SinkFormat& format,
                                        const SinkTarget& target)
      : source_(source), tile_(tile), format_(format), target_(target) {}

  // One whole work item. Returns false when the noop flag is set.
  template <class Sums>
  __device__ __forceinline__ bool run(const float* noop, Sums sums) {
    if (!await_predecessor(noop)) return false;
    if (!tile_.empty()) {
      load(0);
      finish(sums, [] {});
    }
    if (tile_.first()) write_header(format_, target_);
    return true;
  }

  // Once for each tensor, by a whole block.
  static __device__ __forceinline__ void write_header(const SinkFormat& format, const SinkTarget& target) {
    Sink::write_header(format, target);
  }

  // The parts of `run`, for a kernel that has other work while the first loads are in flight.
  __device__ __forceinline__ void load(int first) {
    if constexpr (requires { source_.plain(); }) {
      if (source_.plain()) {
#pragma unroll
        for (int i = 0; i < kStep; ++i) raw_[i] = source_.load_plainly(first + i);
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < kStep; ++i) raw_[i] = source_.load(first + i);
  }

  // `meanwhile` runs once all that the tile needs has been asked for. A block that takes many tiles can
  // gather their maxima in `running_amax`, and commit that once; a block scaling ignores it.
  template <class Sums, class Meanwhile>
  __device__ __forceinline__ void finish(Sums sums, Meanwhile&& meanwhile, float* running_amax = nullptr) {
    Sink sink(format_, target_, tile_);
    if constexpr (requires { source_.prepare(raw_); }) {
      source_.prepare(raw_);
    } else {
      source_.prepare();
    }
    meanwhile();
    if constexpr (kBlockwise) {
      measure_then_store(sink, sums);
    } else if constexpr (kCopyForEachFormat) {
      format_.dtype == DType::E4M3 ? stream(sink, DType::E4M3, sums) : stream(sink, DType::E5M2, sums);
    } else {
      stream(sink, format_.dtype, sums);
    }
    sink.finish(running_amax);
    sums.commit(tile_, target_.cols);
  }

 private:
  // Calls `take(i, values)` for the rows that are loaded.
  template <class Take>
  __device__ __forceinline__ void each_row(int first, Take&& take) {
    source_.specialize([&](auto&& values) {
#pragma unroll
      for (int i = 0; i < kStep; ++i) take(i, values(first + i, raw_[i]));
    });
  }

  template <class Sums>
  __device__ __forceinline__ void stream(Sink& sink, DType dtype, Sums& sums) {
    // The sink transposes four rows at a time; beyond that, a real loop keeps the code small.
    constexpr int kUnrolled = kStep < 4 ? 4 : kStep;
#pragma unroll 1
    for (int base = 0; base < kPatchRows; base += kUnrolled) {
#pragma unroll
      for (int step = 0; step < kUnrolled; step += kStep) {
        const int next = base + step + kStep;
        each_row(base + step, [&](int i, const auto& x) {
          if constexpr (kRolls) raw_[i] = source_.load(next + i);
          sums.add(x);
          sink.put(dtype, base + step + i, (step + i) % 4, x);
        });
        if (!kRolls && next < kPatchRows) load(next);
      }
    }
    sums.post();
  }

  template <class Sums>
  __device__ __forceinline__ void measure_then_store(Sink& sink, Sums& sums) {
    Vec kept[kPatchRows];
    if constexpr (!kKeepsInput) {
#pragma unroll
      for (int step = 0; step < kPatchRows; step += kStep) {
        each_row(step, [&](int i, const Vec& x) {
          kept[step + i] = x;
          sink.measure(step + i, x);
        });
        if (step + kStep < kPatchRows) load(step + kStep);
      }
    }
    // Calls `pass(row)`, where `row(r)` gives the values.
    const auto with_rows = [&](auto&& pass) {
      if constexpr (kKeepsInput) {
        source_.specialize([&](auto&& values) {
          pass([&](int r) {
            forget_origin(raw_[r]);
            return values(r, raw_[r]);
          });
        });
      } else {
        pass([&](int r) { return kept[r]; });
      }
    };
    with_rows([&](auto&& row) {
      if (sums.wanted()) {
#pragma unroll
        for (int r = 0; r < kPatchRows; ++r) sums.add(row(r));
        sums.post();
      }
#pragma unroll
      for (int r = 0; r < kPatchRows && kKeepsInput; ++r) sink.measure(r, row(r));
    });
    sink.choose_scales();
    if (Source::kActivation && format_.intermediate == DType::BF16) round_all<DType::BF16>(kept);
    if (Source::kActivation && format_.intermediate == DType::F16) round_all<DType::F16>(kept);
    with_rows([&](auto&& row) { sink.store(row); });
  }

  template <DType kType>
  static __device__ __forceinline__ void round_all(Vec (&rows)[kPatchRows]) {
#pragma unroll
    for (Vec& row : rows) row = round_to(kType, row);
  }

  Source& source_;
  const Tile& tile_;
  const SinkFormat& format_;
  const SinkTarget& target_;
  typename Source::Fragment raw_[kStep];
};

// For a whole block, first of all: whether this is a second cast that a good guess has made needless. If it
// is not, the barrier shows the block the scale that it must use.
__device__ __forceinline__ bool guess_was_good(const numerics::GuessCheck& check, const float* noop) {
  if (check.scale == nullptr) return false;
  if (!await_predecessor(noop)) return true;
  return __syncthreads_or(thread_x() == 0 && numerics::check_guess(check, blockIdx.x == 0)) == 0;
}

// Calls `pick` with the kind as a constant.
template <class F>
auto visit_sink(SinkKind sink, F&& pick) {
  if (sink == SinkKind::Fp8) return pick(std::integral_constant<SinkKind, SinkKind::Fp8>{});
  if (sink == SinkKind::Floats) return pick(std::integral_constant<SinkKind, SinkKind::Floats>{});
  return pick(std::integral_constant<SinkKind, SinkKind::Block>{});
}

}  // namespace fuse8::cuda
