// The back ends on which a test runs, and the streams and graphs of the CUDA one.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <ostream>

#include "fuse8/fuse8.hpp"

namespace fuse8::test {

enum class Target : std::uint8_t { Cpu, Cuda, Cudnn };

std::ostream& operator<<(std::ostream& stream, Target target);

// Skips the test when this machine lacks the target.
class OnTarget : public ::testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
  static Device device() { return GetParam() == Target::Cpu ? Device::cpu() : Device::cuda(); }
  static Backend backend() { return GetParam() == Target::Cudnn ? Backend::Cudnn : Backend::Native; }
};

// Runs a suite on the listed targets, as Suite.Test/cpu and so on.
#define FUSE8_RUN_ON(Suite, ...) \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values(__VA_ARGS__), ::testing::PrintToStringParamName())

// Owns a cudaStream_t that does not wait for the default stream. It is null on the CPU.
using Stream = std::shared_ptr<void>;
Stream make_stream(Device device);

// Destroys the GPU's context, and all that was allocated in it.
void reset_gpu();

// Waits for this stream alone.
void wait_for(const Stream& stream);

// Captures what `enqueue` puts on the stream, in the mode that forbids allocation and synchronization.
// The result replays it.
std::function<void()> capture(const Stream& stream, const std::function<void()>& enqueue);

struct NodeCounts {
  int kernels = 0;
  int memsets = 0;
  int others = 0;
  std::int64_t most_threads = 0;  // In one grid.
};

// Captures likewise, and runs nothing.
NodeCounts count_nodes(const Stream& stream, const std::function<void()>& enqueue);

}  // namespace fuse8::test
