#include "harness/target.hpp"

#ifdef FUSE8_WITH_CUDA
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#endif

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "support/buffer.hpp"

namespace fuse8::test {

std::ostream& operator<<(std::ostream& stream, Target target) {
  return stream << (target == Target::Cpu ? "cpu" : target == Target::Cuda ? "cuda" : "cudnn");
}

void OnTarget::SetUp() {
  if (GetParam() != Target::Cpu && !current_cuda_device().has_value()) {
    GTEST_SKIP() << "no usable GPU";
  }
  if (GetParam() == Target::Cudnn) {
    const SystemInfo info = system_info();
    if (info.cudnn_version == 0) {
      GTEST_SKIP() << info.cudnn_missing;
    }
  }
}

#ifdef FUSE8_WITH_CUDA

using support::check_cuda;

Stream make_stream(Device device) {
  if (!device.is_cuda()) return nullptr;
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  return std::shared_ptr<CUstream_st>(stream, cudaStreamDestroy);
}

void reset_gpu() { check_cuda(cudaDeviceReset(), "cudaDeviceReset"); }

void wait_for(const Stream& stream) {
  if (stream == nullptr) return;
  check_cuda(cudaStreamSynchronize(static_cast<cudaStream_t>(stream.get())), "cudaStreamSynchronize");
}

namespace {

std::shared_ptr<CUgraph_st> capture_graph(const Stream& stream, const std::function<void()>& enqueue) {
  auto* const handle = static_cast<cudaStream_t>(stream.get());
  cudaGraph_t graph = nullptr;
  check_cuda(cudaStreamBeginCapture(handle, cudaStreamCaptureModeGlobal), "cudaStreamBeginCapture");
  try {
    enqueue();
  } catch (...) {
    cudaStreamEndCapture(handle, &graph);  // A capture left open would fail every later test.
    throw;
  }
  check_cuda(cudaStreamEndCapture(handle, &graph), "cudaStreamEndCapture");
  return std::shared_ptr<CUgraph_st>(graph, cudaGraphDestroy);
}

// Through the driver, since this program's runtime does not know the library's kernels.
std::int64_t threads_of(cudaGraphNode_t node) {
  static auto* const get_params = reinterpret_cast<CUresult (*)(CUgraphNode, CUDA_KERNEL_NODE_PARAMS*)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGraphKernelNodeGetParams_v2"));
  CUDA_KERNEL_NODE_PARAMS params{};
  if (get_params == nullptr || get_params(node, &params) != CUDA_SUCCESS) {
    throw std::runtime_error("cuGraphKernelNodeGetParams failed");
  }
  const std::int64_t blocks = std::int64_t{params.gridDimX} * params.gridDimY * params.gridDimZ;
  return blocks * params.blockDimX * params.blockDimY * params.blockDimZ;
}

}  // namespace

NodeCounts count_nodes(const Stream& stream, const std::function<void()>& enqueue) {
  const std::shared_ptr<CUgraph_st> graph = capture_graph(stream, enqueue);
  std::size_t count = 0;
  check_cuda(cudaGraphGetNodes(graph.get(), nullptr, &count), "cudaGraphGetNodes");
  if (count == 0) return {};
  std::vector<cudaGraphNode_t> nodes(count);
  check_cuda(cudaGraphGetNodes(graph.get(), nodes.data(), &count), "cudaGraphGetNodes");
  NodeCounts counts;
  for (cudaGraphNode_t node : nodes) {
    cudaGraphNodeType type{};
    check_cuda(cudaGraphNodeGetType(node, &type), "cudaGraphNodeGetType");
    ++(type == cudaGraphNodeTypeKernel   ? counts.kernels
       : type == cudaGraphNodeTypeMemset ? counts.memsets
                                         : counts.others);
    if (type == cudaGraphNodeTypeKernel)
      counts.most_threads = std::max(counts.most_threads, threads_of(node));
  }
  return counts;
}

std::function<void()> capture(const Stream& stream, const std::function<void()>& enqueue) {
  const std::shared_ptr<CUgraph_st> graph = capture_graph(stream, enqueue);
  cudaGraphExec_t instance = nullptr;
  check_cuda(cudaGraphInstantiateWithFlags(&instance, graph.get(), 0), "cudaGraphInstantiateWithFlags");
  const std::shared_ptr<CUgraphExec_st> executable(instance, cudaGraphExecDestroy);
  return [executable, stream] {
    check_cuda(cudaGraphLaunch(executable.get(), static_cast<cudaStream_t>(stream.get())), "cudaGraphLaunch");
  };
}

#else

Stream make_stream(Device /*device*/) { return nullptr; }

void reset_gpu() {}

void wait_for(const Stream& /*stream*/) {}

NodeCounts count_nodes(const Stream& /*stream*/, const std::function<void()>& /*enqueue*/) {
  throw std::logic_error("this build has no CUDA");
}

std::function<void()> capture(const Stream& /*stream*/, const std::function<void()>& /*enqueue*/) {
  throw std::logic_error("this build has no CUDA");
}

#endif

}  // namespace fuse8::test
