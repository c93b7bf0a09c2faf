#include <cuda_runtime.h>

#include <exception>

#include "cli/machine.hpp"
#include "numerics/formats.hpp"

namespace fuse8::cli {
namespace {

using support::check_cuda;

constexpr unsigned kThreads = 256;

__device__ std::size_t thread_index() { return std::size_t{blockIdx.x} * kThreads + threadIdx.x; }

// SplitMix64, then Box-Muller. 24 bits for the radius bound the result by 5.8.
__device__ float normal_value(std::uint64_t key) {
  std::uint64_t bits = (key + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  bits ^= bits >> 31;
  const float radius = static_cast<float>(static_cast<unsigned>(bits >> 40) + 1) / 16777216.0F;
  const float turn = static_cast<float>(static_cast<unsigned>(bits) >> 8) / 16777216.0F;
  // The fast logarithm may come out just above zero near 1.
  return sqrtf(fmaxf(-2.0F * __logf(radius), 0.0F)) * __cosf(6.2831853F * (turn - 0.5F));
}

__global__ void fill_kernel(void* data, DType dtype, int size, std::size_t count, std::uint64_t first_key) {
  const std::size_t k = thread_index();
  if (k >= count) return;
  const float value = normal_value(first_key + k);
  const std::uint32_t code = dtype == DType::BF16 ? numerics::encode_bf16(value)
                                                  : numerics::encode(numerics::minifloat(dtype), value);
  if (size == 4) static_cast<float*>(data)[k] = value;
  if (size == 2) static_cast<std::uint16_t*>(data)[k] = code;
  if (size == 1) static_cast<std::uint8_t*>(data)[k] = code;
}

__global__ void gather_kernel(std::byte* to, const std::byte* from, std::size_t width, std::size_t pitch,
                              std::size_t bytes) {
  const std::size_t k = thread_index();
  if (k < bytes) to[k] = from[k / width * pitch + k % width];
}

// A thread issues all its loads before its first store.
template <unsigned kLoads>
__global__ void __launch_bounds__(kThreads)
    copy_kernel(uint4* __restrict__ to, const uint4* __restrict__ from, std::size_t count) {
  const std::size_t first = std::size_t{blockIdx.x} * (kThreads * kLoads) + threadIdx.x;
  uint4 values[kLoads] = {};
#pragma unroll
  for (unsigned k = 0; k < kLoads; ++k) {
    if (first + k * kThreads < count) values[k] = from[first + k * kThreads];
  }
#pragma unroll
  for (unsigned k = 0; k < kLoads; ++k) {
    if (first + k * kThreads < count) to[first + k * kThreads] = values[k];
  }
}

__global__ void empty_kernel() {}

template <class Object>
using Owned = std::unique_ptr<Object, cudaError_t (*)(Object*)>;

class CudaMachine final : public Machine {
 public:
  explicit CudaMachine(int index) : staging_(Device::cuda(index), std::size_t{4} << 20) {
    check_cuda(cudaSetDevice(index), "cudaSetDevice");
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
    check_cuda(cudaRuntimeGetVersion(&cuda_runtime), "cudaRuntimeGetVersion");
    check_cuda(cudaDriverGetVersion(&cuda_driver), "cudaDriverGetVersion");
    check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    device = Device::cuda(index);
    name = properties.name;
    processors = properties.multiProcessorCount;
    stream = stream_;
    method = {.rotation_bytes = 400'000'000, .calls = 12, .replays = 11, .copy_variants = 3};
    events_.resize(method.replays + 1);
    for (cudaEvent_t& event : events_) check_cuda(cudaEventCreate(&event), "cudaEventCreate");
  }

  void fill_normal(const View& view, std::uint32_t seed) override {
    const auto count = static_cast<std::size_t>(view.rows * view.cols);
    launch(fill_kernel, count, view.data, view.dtype, size_of(view.dtype), count, std::uint64_t{seed} << 42);
  }

  // A 2D copy of one tall column would be far slower than packing it first.
  void fetch(const ConstView& view, void* host) override {
    const auto width = static_cast<std::size_t>(view.cols * size_of(view.dtype));
    const auto pitch = static_cast<std::size_t>(view.row_stride * size_of(view.dtype));
    const std::size_t bytes = width * static_cast<std::size_t>(view.rows);
    std::byte* packed = staging_.reserve(bytes);
    launch(gather_kernel, bytes, packed, static_cast<const std::byte*>(view.data), width, pitch, bytes);
    check_cuda(cudaMemcpyAsync(host, packed, bytes, cudaMemcpyDeviceToHost, stream_), "cudaMemcpyAsync");
    check_cuda(cudaStreamSynchronize(stream_), "cudaStreamSynchronize");
  }

  // The best number of loads per thread depends on the size and on the card.
  void copy(int variant, void* to, const void* from, std::size_t bytes) override {
    if (variant == 0)
      return check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_),
                        "cudaMemcpyAsync");
    const std::size_t count = bytes / sizeof(uint4);
    launch(variant == 1 ? copy_kernel<1> : copy_kernel<4>, variant == 1 ? count : (count + 3) / 4,
           static_cast<uint4*>(to), static_cast<const uint4*>(from), count);
  }

  std::vector<double> replay(const Work& work) override {
    const Owned<CUgraph_st> graph = capture(work);
    cudaGraphExec_t instance = nullptr;
    check_cuda(cudaGraphInstantiateWithFlags(&instance, graph.get(), 0), "cudaGraphInstantiateWithFlags");
    const Owned<CUgraphExec_st> owner(instance, cudaGraphExecDestroy);
    // Nothing waits in between, so the card never idles while the host launches.
    for (cudaEvent_t event : events_) {
      check_cuda(cudaGraphLaunch(instance, stream_), "cudaGraphLaunch");
      check_cuda(cudaEventRecord(event, stream_), "cudaEventRecord");
    }
    check_cuda(cudaStreamSynchronize(stream_), "replaying the graph");
    std::vector<double> seconds(method.replays);
    for (std::size_t k = 0; k < seconds.size(); ++k) {
      float ms = 0;
      check_cuda(cudaEventElapsedTime(&ms, events_[k], events_[k + 1]), "cudaEventElapsedTime");
      seconds[k] = static_cast<double>(ms) * 1e-3;
    }
    return seconds;
  }

  std::size_t count_launches(const Work& work) override {
    std::size_t nodes = 0;
    check_cuda(cudaGraphGetNodes(capture(work).get(), nullptr, &nodes), "cudaGraphGetNodes");
    return nodes;
  }

  void launch_empty_kernel() override { empty_kernel<<<1, 32, 0, stream_>>>(); }

 private:
  template <class Kernel, class... Args>
  void launch(Kernel kernel, std::size_t threads, Args... args) {
    kernel<<<static_cast<unsigned>((threads + kThreads - 1) / kThreads), kThreads, 0, stream_>>>(args...);
    check_cuda(cudaGetLastError(), "launching one of the benchmark's kernels");
  }

  // Relaxed, since a peer may make calls that the stricter modes forbid.
  Owned<CUgraph_st> capture(const Work& work) {
    check_cuda(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed), "cudaStreamBeginCapture");
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream_, &graph);
    Owned<CUgraph_st> owner(graph, cudaGraphDestroy);
    cudaGetLastError();  // A failed capture must not be blamed on the next launch.
    if (failure) std::rethrow_exception(failure);
    check_cuda(status, "cudaStreamEndCapture");
    return owner;
  }

  Pool staging_;
  cudaStream_t stream_ = nullptr;  // These last as long as the program.
  std::vector<cudaEvent_t> events_;
};

}  // namespace

std::unique_ptr<Machine> make_cuda_machine(int index) { return std::make_unique<CudaMachine>(index); }

}  // namespace fuse8::cli
