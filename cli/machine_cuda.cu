#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <exception>
#include <memory>
#include <stdexcept>

#include "cli/machine.hpp"

namespace fuse8::cli {
namespace {

using support::check_cuda;

constexpr unsigned kThreads = 256;

unsigned blocks_for(std::size_t items, std::size_t per_block) {
  return static_cast<unsigned>((items + per_block - 1) / per_block);
}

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

template <class T>
__global__ void fill_kernel(T* data, std::size_t count, std::uint64_t first_key) {
  const std::size_t k = thread_index();
  if (k < count) data[k] = T(normal_value(first_key + k));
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
    check_cuda(cudaRuntimeGetVersion(&info_.cuda_runtime), "cudaRuntimeGetVersion");
    check_cuda(cudaDriverGetVersion(&info_.cuda_driver), "cudaDriverGetVersion");
    cudaStream_t stream = nullptr;
    check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    stream_.reset(stream);

    info_.device = Device::cuda(index);
    info_.name = properties.name;
    info_.processors = properties.multiProcessorCount;
    info_.stream = stream;
    info_.method = Method{400'000'000, 12, 11};
    info_.copy_variants = 3;

    while (events_.size() <= info_.method.replays) {
      cudaEvent_t event = nullptr;
      check_cuda(cudaEventCreate(&event), "cudaEventCreate");
      events_.emplace_back(event, cudaEventDestroy);
    }
  }

  void fill_normal(const View& view, std::uint32_t seed) override {
    switch (view.dtype) {
      case DType::F32:
        return fill<float>(view, seed);
      case DType::F16:
        return fill<__half>(view, seed);
      case DType::BF16:
        return fill<__nv_bfloat16>(view, seed);
      case DType::E4M3:
        return fill<__nv_fp8_e4m3>(view, seed);
      case DType::E5M2:
        return fill<__nv_fp8_e5m2>(view, seed);
      default:
        throw std::invalid_argument("random values need a floating-point dtype");
    }
  }

  // A 2D copy of one tall column would be far slower than packing it first.
  void fetch(const ConstView& view, void* host) override {
    const auto width = static_cast<std::size_t>(view.cols * size_of(view.dtype));
    const auto pitch = static_cast<std::size_t>(view.row_stride * size_of(view.dtype));
    const std::size_t bytes = width * static_cast<std::size_t>(view.rows);
    std::byte* packed = staging_.reserve(bytes);
    gather_kernel<<<blocks_for(bytes, kThreads), kThreads, 0, stream_.get()>>>(
        packed, static_cast<const std::byte*>(view.data), width, pitch, bytes);
    check_cuda(cudaGetLastError(), "gathering a sample");
    check_cuda(cudaMemcpyAsync(host, packed, bytes, cudaMemcpyDeviceToHost, stream_.get()),
               "cudaMemcpyAsync");
    check_cuda(cudaStreamSynchronize(stream_.get()), "cudaStreamSynchronize");
  }

  // The best number of loads per thread depends on the size and on the card.
  void copy(int variant, void* to, const void* from, std::size_t bytes) override {
    if (variant == 0) {
      check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_.get()),
                 "cudaMemcpyAsync");
    } else if (variant == 1) {
      launch_copy<1>(to, from, bytes);
    } else {
      launch_copy<4>(to, from, bytes);
    }
  }

  std::vector<double> replay(const Work& work) override {
    const Owned<CUgraph_st> graph = capture(work);
    cudaGraphExec_t instance = nullptr;
    check_cuda(cudaGraphInstantiateWithFlags(&instance, graph.get(), 0), "cudaGraphInstantiateWithFlags");
    const Owned<CUgraphExec_st> owner(instance, cudaGraphExecDestroy);
    // Nothing waits in between, so the card never idles while the host launches.
    for (const Owned<CUevent_st>& event : events_) {
      check_cuda(cudaGraphLaunch(instance, stream_.get()), "cudaGraphLaunch");
      check_cuda(cudaEventRecord(event.get(), stream_.get()), "cudaEventRecord");
    }
    check_cuda(cudaStreamSynchronize(stream_.get()), "replaying the graph");
    std::vector<double> seconds(info_.method.replays);
    for (std::size_t k = 0; k < seconds.size(); ++k) {
      float ms = 0;
      check_cuda(cudaEventElapsedTime(&ms, events_[k].get(), events_[k + 1].get()), "cudaEventElapsedTime");
      seconds[k] = static_cast<double>(ms) * 1e-3;
    }
    return seconds;
  }

  std::size_t count_launches(const Work& work) override {
    std::size_t nodes = 0;
    check_cuda(cudaGraphGetNodes(capture(work).get(), nullptr, &nodes), "cudaGraphGetNodes");
    return nodes;
  }

  void launch_empty_kernel() override { empty_kernel<<<1, 32, 0, stream_.get()>>>(); }

 private:
  template <class T>
  void fill(const View& view, std::uint32_t seed) {
    const auto count = static_cast<std::size_t>(view.rows * view.cols);
    const std::uint64_t first_key = static_cast<std::uint64_t>(seed) << 42;
    fill_kernel<T><<<blocks_for(count, kThreads), kThreads, 0, stream_.get()>>>(static_cast<T*>(view.data),
                                                                                count, first_key);
    check_cuda(cudaGetLastError(), "filling an input");
  }

  template <unsigned kLoads>
  void launch_copy(void* to, const void* from, std::size_t bytes) {
    const std::size_t count = bytes / sizeof(uint4);
    copy_kernel<kLoads><<<blocks_for(count, kThreads * kLoads), kThreads, 0, stream_.get()>>>(
        static_cast<uint4*>(to), static_cast<const uint4*>(from), count);
    check_cuda(cudaGetLastError(), "launching the copy kernel");
  }

  // Relaxed, since a peer may make calls that the stricter modes forbid.
  Owned<CUgraph_st> capture(const Work& work) {
    check_cuda(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed), "cudaStreamBeginCapture");
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream_.get(), &graph);
    Owned<CUgraph_st> owner(graph, cudaGraphDestroy);
    cudaGetLastError();  // A failed capture must not be blamed on the next launch.
    if (failure) std::rethrow_exception(failure);
    check_cuda(status, "cudaStreamEndCapture");
    return owner;
  }

  Pool staging_;
  Owned<CUstream_st> stream_{nullptr, cudaStreamDestroy};
  std::vector<Owned<CUevent_st>> events_;
};

}  // namespace

std::unique_ptr<Machine> make_cuda_machine(int index) { return std::make_unique<CudaMachine>(index); }

}  // namespace fuse8::cli
