// A norm as a cuDNN graph. cudnn-frontend is slow to compile, so only graph.cpp includes it.
#pragma once

#include <cudnn.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <mutex>

#include "fuse8/norm.hpp"

namespace cudnn_frontend::graph {
class Graph;
}  // namespace cudnn_frontend::graph

namespace fuse8::cudnn {

// The tensors that a graph may read or write. The values are their ids in cuDNN.
enum class Slot : std::uint8_t {
  X = 1,
  Gamma,
  Beta,
  Epsilon,  // The only one in host memory.
  Mu,
  Rsigma,
  Scale,
  Amax,
  Rowwise,
  RowwiseScales,
  Columnwise,  // For MXFP8 alone.
  ColumnwiseScales,
  Dz,
  Add,
  Dx,
  Dgamma,
  Dbeta,
};

struct Binding {
  Slot slot;
  const void* data;
};

// Where a graph will run.
struct Target {
  cudnnHandle_t handle = nullptr;
  int compute_capability = 0;
  int sm_limit = 0;  // 0 means all.
};

// Whether the graph has `Slot::Scale` and `Slot::Amax`.
inline bool is_per_tensor_fp8(const Output& z) {
  return z.scaling == Scaling::PerTensor && is_fp8(z.rowwise.dtype);
}

class Graph {
 public:
  // Both throw, with cuDNN's reason, when it has no plan.
  Graph(const NormForward& args, const NormOptions& options, const Target& target);
  Graph(const NormBackward& args, const NormOptions& options, const Target& target);
  ~Graph();

  [[nodiscard]] std::size_t workspace_bytes() const;

  // Slots that the graph does not have are ignored.
  void execute(cudnnHandle_t handle, std::initializer_list<Binding> bindings, void* workspace) const;

 private:
  std::unique_ptr<cudnn_frontend::graph::Graph> graph_;
  mutable std::mutex executing_;  // cuDNN does not promise that two threads can enqueue one plan at once.
};

}  // namespace fuse8::cudnn
