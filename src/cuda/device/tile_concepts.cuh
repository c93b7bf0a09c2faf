// What the tile engine needs of a source and of a sink. Each is made for one thread's patch.
#pragma once

#include <concepts>

#include "cuda/device/tile.cuh"

namespace fuse8::cuda {

// A body for `specialize`, and a row for `store`, to name in the requirements.
struct AnyBody {
  template <class Values>
  __device__ void operator()(Values&& /*values*/) const {}
};
struct AnyRow {
  __device__ Vec operator()(int /*r*/) const { return {}; }
};

// clang-format off

// Making one touches no memory. One that is short of instruction slots may add `load_plainly(r)`, which
// replaces `load` where `plain()` holds. One that keeps gamma and beta in registers adds `kHoldsWeights`, and
// one with large fragments `kRolls`, to load a row as soon as another is done.
template <class T>
concept PatchSource = requires(T source, int r, typename T::Fragment (&patch)[kPatchRows]) {
  { T::kAligned } -> std::convertible_to<bool>;
  { T::kActivation } -> std::convertible_to<bool>;
  { T::kCheap } -> std::convertible_to<bool>;     // Computing twice beats keeping the values.
  { T::kRegisters } -> std::convertible_to<int>;  // Of a Fragment.
  { T::kHalves } -> std::convertible_to<int>;     // At 2, a row is a VecPair.
  // Starts the loads of row r.
  { source.load(r) } -> std::same_as<typename T::Fragment>;
  // Fetches all else, once, while the first loads are in flight. The second form may change the whole patch.
  requires requires { source.prepare(); } || requires { source.prepare(patch); };
  // Calls `body(values)`, where `values(r, fragment)` is the row in FP32, with 0 outside the matrix. Run-time
  // choices are made here, so that no branch comes between rows.
  source.specialize(AnyBody{});
};

template <class T>
concept PatchSink = requires(T sink, const SinkFormat& format, const SinkTarget& target, const Tile& tile) {
  T(format, target, tile);
  T::write_header(format, target);  // Once for each tensor.
  sink.finish(nullptr);             // Stores what went through shared memory, and the amax.
};

// With one scale or none, it takes each row as it comes.
template <class T>
concept StreamingSink = PatchSink<T> && requires(T sink, DType dtype, int r, int phase, const Vec& row) {
  sink.put(dtype, r, phase, row);
};

// With block scales, it must see the whole tile before it can store any of it.
template <class T>
concept MeasuringSink = PatchSink<T> && requires(T sink, int r, const Vec& row) {
  sink.measure(r, row);
  sink.choose_scales();
  sink.store(AnyRow{});
};

// clang-format on

}  // namespace fuse8::cuda
