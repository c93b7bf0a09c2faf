#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "harness/busy_card.hpp"
#include "support/buffer.hpp"

namespace fuse8::test {
namespace {

using support::check_cuda;

constexpr std::uint64_t kTimeoutNs = 10000000000;

// The flags are in pinned memory, which the host reaches without a stream. Each block has its own `kStarted`.
constexpr int kRelease = 0;
constexpr int kTimedOut = 1;
constexpr int kStarted = 2;

__device__ std::uint64_t nanoseconds() {
  std::uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void __launch_bounds__(1024) spin(volatile int* flags) {
  if (threadIdx.x == 0) {
    flags[kStarted + blockIdx.x] = 1;
    __threadfence_system();
    const std::uint64_t deadline = nanoseconds() + kTimeoutNs;
    while (flags[kRelease] == 0 && nanoseconds() < deadline) __nanosleep(20000);
    if (flags[kRelease] == 0) flags[kTimedOut] = 1;
    __threadfence_system();
  }
  __syncthreads();
}

int attribute(cudaDeviceAttr which) {
  int device = 0;
  int value = 0;
  check_cuda(cudaGetDevice(&device), "cudaGetDevice");
  check_cuda(cudaDeviceGetAttribute(&value, which, device), "cudaDeviceGetAttribute");
  return value;
}

void free_flags(volatile int* flags) { cudaFreeHost(const_cast<int*>(flags)); }

}  // namespace

BusyCard::BusyCard(int free_sms) {
  const int blocks = std::max(attribute(cudaDevAttrMultiProcessorCount) - free_sms, 1);
  // A block with all of an SM's shared memory leaves no room for another.
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  check_cuda(cudaFuncSetAttribute(spin, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
             "cudaFuncSetAttribute");

  void* memory = nullptr;
  check_cuda(cudaHostAlloc(&memory, (kStarted + blocks) * sizeof(int), cudaHostAllocMapped), "cudaHostAlloc");
  std::fill_n(static_cast<int*>(memory), kStarted + blocks, 0);
  volatile int* const flags = static_cast<int*>(memory);
  flags_ = std::shared_ptr<volatile int>(flags, free_flags);
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  stream_ = std::shared_ptr<CUstream_st>(stream, cudaStreamDestroy);

  spin<<<blocks, 1024, shared_bytes, stream>>>(flags);
  check_cuda(cudaGetLastError(), "launching the spinning kernel");
  int started = 0;
  while (started < blocks && spinning()) {
    if (flags[kStarted + started] != 0) ++started;
  }
}

BusyCard::~BusyCard() {
  flags_.get()[kRelease] = 1;
  cudaStreamSynchronize(static_cast<cudaStream_t>(stream_.get()));
}

bool BusyCard::spinning() const {
  return cudaStreamQuery(static_cast<cudaStream_t>(stream_.get())) == cudaErrorNotReady &&
         flags_.get()[kTimedOut] == 0;
}

}  // namespace fuse8::test
