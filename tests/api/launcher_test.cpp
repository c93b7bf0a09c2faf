// How launches are batched, against a CUDA that only records them. A kernel is a letter, and its argument a
// digit.
#include "cuda/launcher.hpp"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <stdexcept>
#include <string>

#include "cuda/backend.hpp"
#include "cuda/runtime.hpp"

// CUDA leaves these opaque.
struct CUctx_st {};
struct CUstream_st {
  unsigned long long id;
  CUcontext context;
  bool is_capturing = false;
};
struct CUgraph_st {
  std::string kernels;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

struct FakeCuda {
  std::string launched;  // A graph's kernels are in brackets.
  int graphs_built = 0;
  std::function<cudaError_t()> instantiate = [] { return cudaSuccess; };
};

thread_local FakeCuda fake;
CUctx_st primary_context;
// A node is the address of its number here.
char node_places[64];

std::string describe(const void* kernel, void** arguments) {
  return {*static_cast<const char*>(kernel), *static_cast<const char*>(arguments[0])};
}

CUresult context_id(CUcontext /*context*/, unsigned long long* id) {
  *id = 1;
  return CUDA_SUCCESS;
}

CUresult stream_context(CUstream stream, CUcontext* context) {
  *context = stream->context;
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorName(cudaError_t /*error*/) { return ""; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return ""; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, const void* /*kernel*/) {
  return cudaSuccess;
}
cudaError_t cudaFuncSetAttribute(const void* /*kernel*/, cudaFuncAttribute /*which*/, int /*value*/) {
  return cudaSuccess;
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) { return cudaSuccess; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
  *address = name == std::string("cuCtxGetId") ? reinterpret_cast<void*>(context_id)
                                               : reinterpret_cast<void*>(stream_context);
  return cudaSuccess;
}

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  *id = stream->id;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream->is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* /*config*/, const void* kernel, void** arguments) {
  fake.launched += describe(kernel, arguments);
  return cudaSuccess;
}

cudaError_t cudaGraphCreate(cudaGraph_t* graph, unsigned /*flags*/) {
  *graph = new CUgraph_st;
  return cudaSuccess;
}

cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t* earlier,
                                   std::size_t count, const cudaKernelNodeParams* params) {
  char* const place = node_places + graph->kernels.size();
  const bool is_in_line =
      place == node_places ? count == 0 : count == 1 && reinterpret_cast<char*>(*earlier) == place - 2;
  EXPECT_TRUE(is_in_line);
  *node = reinterpret_cast<cudaGraphNode_t>(place);
  graph->kernels += describe(params->func, params->kernelParams);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  ++fake.graphs_built;
  const cudaError_t status = fake.instantiate();
  if (status == cudaSuccess) *executable = new CUgraphExec_st{*graph};
  return status;
}

cudaError_t cudaGraphExecKernelNodeSetParams(cudaGraphExec_t executable, cudaGraphNode_t node,
                                             const cudaKernelNodeParams* params) {
  executable->kernels.replace(reinterpret_cast<char*>(node) - node_places, 2,
                              describe(params->func, params->kernelParams));
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t /*stream*/) {
  fake.launched += "[" + executable->kernels + "]";
  return cudaSuccess;
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

namespace fuse8::cuda {

const char* architectures() { return ""; }
void* Driver::context() { return &primary_context; }

namespace {

constexpr Card kCard{90, 132, 227 * 1024, 3352};

CUstream_st new_stream() {
  static std::atomic<unsigned long long> count;
  return {++count, &primary_context};
}

// In `calls`, a bar is a GEMM and an exclamation mark an error. Returns what reached the stream.
std::string run(CUstream_st stream, std::string_view calls) {
  static constexpr std::string_view kKernels = "abc";
  fake.launched.clear();
  batch_launches(kCard, &stream, [&] {
    for (std::size_t at = 0; at < calls.size(); ++at) {
      if (calls[at] == '!') throw std::runtime_error("a step failed");
      if (calls[at] == '|') {
        flush_launches();
        fake.launched += '|';
        continue;
      }
      const KernelCall call{&kKernels[calls[at] - 'a'], 1, 32, 1, 0, false};
      const char argument = calls[++at];
      enqueue(call, std::as_bytes(std::span(&argument, 1)), kCard, &stream);
    }
  });
  return fake.launched;
}

class Launcher : public ::testing::Test {
 protected:
  void SetUp() override { fake = {}; }
};

TEST_F(Launcher, KeepsTheOrderAndGivesAGraphNewArguments) {
  const CUstream_st stream = new_stream();
  EXPECT_EQ(run(stream, "a1b2|c3||a4b5|b6a7c8"), "[a1b2]|c3||[a4b5]|[b6a7c8]");
  EXPECT_EQ(run(stream, "a9b0"), "[a9b0]");
  EXPECT_EQ(fake.graphs_built, 2);
  EXPECT_EQ(run(new_stream(), "a1b2"), "[a1b2]");
  EXPECT_EQ(fake.graphs_built, 3);
}

TEST_F(Launcher, LaunchesPlainlyUnderACaptureAndInAnotherContext) {
  CUstream_st capturing = new_stream();
  capturing.is_capturing = true;
  EXPECT_EQ(run(capturing, "a1b2"), "a1b2");
  CUctx_st green_context;
  EXPECT_EQ(run({new_stream().id, &green_context}, "a1b2"), "a1b2");
}

TEST_F(Launcher, LaunchesPlainlyIfAGraphCannotBeBuilt) {
  fake.instantiate = [] { return cudaErrorMemoryAllocation; };
  const CUstream_st stream = new_stream();
  EXPECT_EQ(run(stream, "a1b2|a3b4"), "a1b2|a3b4");
  EXPECT_EQ(fake.graphs_built, 1);
}

TEST_F(Launcher, AnErrorEndsTheBatch) {
  EXPECT_THROW(run(new_stream(), "a1b2!"), std::runtime_error);
  EXPECT_FALSE(is_batching());
  EXPECT_EQ(run(new_stream(), "c3"), "c3");
}

TEST_F(Launcher, AGraphThatIsBeingBuiltHoldsUpNoOtherStream) {
  std::future<std::string> other;
  fake.instantiate = [&] {
    other = std::async(std::launch::async, [] { return run(new_stream(), "a1b2"); });
    EXPECT_EQ(other.wait_for(std::chrono::seconds(10)), std::future_status::ready);
    return cudaSuccess;
  };
  EXPECT_EQ(run(new_stream(), "b3a4"), "[b3a4]");
  EXPECT_EQ(other.get(), "[a1b2]");
}

// It uses up the process's graphs, so it comes last.
TEST_F(Launcher, StopsBuildingGraphsAtItsLimit) {
  const CUstream_st first = new_stream();
  for (int n = 0; n <= 512; ++n) run(n == 0 ? first : new_stream(), "a1b2");
  EXPECT_EQ(run(new_stream(), "a1b2"), "a1b2");
  EXPECT_EQ(run(first, "a3b4"), "[a3b4]");
}

}  // namespace
}  // namespace fuse8::cuda
