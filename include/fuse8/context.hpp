#pragma once

#include <cstddef>

namespace fuse8 {

/// Scratch memory on the operation's device. It may hold anything, have any alignment and be larger than
/// asked. It is in use until the call's work on the stream is done.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// How a call runs. On the CPU a call returns when it is done, and `stream` is not used.
struct Context {
  /// A `cudaStream_t`; null is the legacy default stream.
  void* stream = nullptr;
  Workspace workspace{};
  /// Launch at most as many blocks as this many SMs hold at once. 0 means all. On the CPU it only
  /// limits the threads of norm backward, whose workspace it bounds.
  int sm_budget = 0;
  /// Optional flag on the operation's device, read when the work runs. At exactly 1.0 no output changes.
  const float* noop = nullptr;
};

}  // namespace fuse8
