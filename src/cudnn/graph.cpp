#include "cudnn/graph.hpp"

#include <cudnn_frontend.h>

#include <string>
#include <unordered_map>

#include "core/fail.hpp"
#include "cudnn/backend.hpp"
#include "numerics/scale_layout.hpp"

namespace fuse8::cudnn {
namespace {

namespace fe = cudnn_frontend;
using Builder = fe::graph::Graph;
using Attributes = fe::graph::Tensor_attributes;
using Tensor = std::shared_ptr<Attributes>;

constexpr std::size_t kFirstVersionWithAdd = 92100;

fe::DataType_t type_of(DType dtype) {
  switch (dtype) {
    case DType::F16:
      return fe::DataType_t::HALF;
    case DType::BF16:
      return fe::DataType_t::BFLOAT16;
    case DType::E4M3:
      return fe::DataType_t::FP8_E4M3;
    case DType::E5M2:
      return fe::DataType_t::FP8_E5M2;
    default:
      return fe::DataType_t::FLOAT;
  }
}

// A dense matrix.
struct Layout {
  std::int64_t rows;
  std::int64_t cols;
  fe::DataType_t type;
};

constexpr Layout kScalar{1, 1, fe::DataType_t::FLOAT};

Layout layout_of(const ConstView& view) { return {view.rows, view.cols, type_of(view.dtype)}; }

// For cuDNN, mu and rsigma are columns.
Layout statistics_of(const ConstView& x) { return {x.rows, 1, fe::DataType_t::FLOAT}; }

// cuDNN's norms take NHWC tensors, with a row as the channels of one pixel.
void declare(Attributes& tensor, Slot slot, const Layout& layout) {
  tensor.set_uid(static_cast<std::int64_t>(slot))
      .set_dim({layout.rows, layout.cols, 1, 1})
      .set_stride({layout.cols, 1, layout.cols, layout.cols})
      .set_data_type(layout.type);
}

Tensor input(Builder& graph, Slot slot, const Layout& layout) {
  Tensor tensor = graph.tensor(Attributes());
  declare(*tensor, slot, layout);
  return tensor;
}

void output(const Tensor& tensor, Slot slot, const Layout& layout) {
  declare(tensor->set_output(true), slot, layout);
}

Tensor pointwise(Builder& graph, fe::PointwiseMode_t mode, const Tensor& a, const Tensor& b) {
  return graph.pointwise(a, b, fe::graph::Pointwise_attributes().set_mode(mode));
}

Attributes one_in(DType dtype) {
  if (dtype == DType::F16) return {__float2half(1.0F)};
  if (dtype == DType::BF16) return {__float2bfloat16(1.0F)};
  return {1.0F};
}

Tensor effective_gamma(Builder& graph, const ConstView& gamma, GammaMode mode) {
  Tensor stored = input(graph, Slot::Gamma, layout_of(gamma));
  if (mode == GammaMode::Plain) return stored;
  // cuDNN recognizes this sum only when the 1 has the sum's dtype.
  const DType dtype = mode == GammaMode::ZeroCenteredRounded ? gamma.dtype : DType::F32;
  Tensor sum = pointwise(graph, fe::PointwiseMode_t::ADD, stored, graph.tensor(one_in(dtype)));
  sum->set_data_type(type_of(dtype));
  return sum;
}

// Stores the statistics, and returns the normalized values, which are not stored yet.
Tensor normalize(Builder& graph, const NormForward& args, const NormOptions& options) {
  constexpr auto kPhase = fe::NormFwdPhase_t::TRAINING;
  const Tensor x = input(graph, Slot::X, layout_of(args.x));
  const Tensor gamma = effective_gamma(graph, args.gamma, options.gamma_mode);
  Tensor epsilon = input(graph, Slot::Epsilon, kScalar);
  epsilon->set_is_pass_by_value(true);

  if (options.kind == Norm::Rms) {
    const auto [z, rsigma] = graph.rmsnorm(
        x, gamma, fe::graph::Rmsnorm_attributes().set_forward_phase(kPhase).set_epsilon(epsilon));
    output(rsigma, Slot::Rsigma, statistics_of(args.x));
    return z;
  }
  const Tensor beta = input(graph, Slot::Beta, layout_of(args.beta));
  const auto [z, mu, rsigma] = graph.layernorm(
      x, gamma, beta, fe::graph::Layernorm_attributes().set_forward_phase(kPhase).set_epsilon(epsilon));
  output(mu, Slot::Mu, statistics_of(args.x));
  output(rsigma, Slot::Rsigma, statistics_of(args.x));
  return z;
}

void store_per_tensor_fp8(Builder& graph, const Tensor& values, const View& data) {
  const Tensor scale = input(graph, Slot::Scale, kScalar);
  output(pointwise(graph, fe::PointwiseMode_t::MUL, values, scale), Slot::Rowwise, layout_of(data));
  output(graph.reduction(values, fe::graph::Reduction_attributes().set_mode(fe::ReductionMode_t::AMAX)),
         Slot::Amax, kScalar);
}

void store_mxfp8(Builder& graph, const Tensor& values, const View& data, Direction direction) {
  const bool rowwise = direction == Direction::Rowwise;
  const auto [codes, scales] =
      graph.block_scale_quantize(values, fe::graph::Block_scale_quantize_attributes()
                                             .set_block_size(numerics::block_length(Scaling::MXFP8))
                                             .set_axis(rowwise ? 1 : 0));
  const numerics::Extent used = numerics::used_scales(Scaling::MXFP8, direction, {data.rows, data.cols});
  output(codes, rowwise ? Slot::Rowwise : Slot::Columnwise, layout_of(data));
  output(scales, rowwise ? Slot::RowwiseScales : Slot::ColumnwiseScales,
         {used.rows, used.cols, fe::DataType_t::FP8_E8M0});
}

// Stores dgamma and dbeta, and returns dx, which is not stored yet.
Tensor differentiate(Builder& graph, const NormBackward& args, const NormOptions& options) {
  const Tensor dz = input(graph, Slot::Dz, layout_of(args.dz));
  const Tensor x = input(graph, Slot::X, layout_of(args.x));
  const Tensor rsigma = input(graph, Slot::Rsigma, statistics_of(args.x));
  const Tensor gamma = effective_gamma(graph, args.gamma, options.gamma_mode);

  const bool layer = options.kind == Norm::Layer;
  const auto [dx, dgamma, dbeta] =
      layer ? graph.layernorm_backward(
                  dz, x, gamma,
                  fe::graph::Layernorm_backward_attributes().set_saved_mean_and_inv_variance(
                      input(graph, Slot::Mu, statistics_of(args.x)), rsigma))
            : graph.rmsnorm_backward(dz, x, gamma, rsigma,
                                     fe::graph::Rmsnorm_backward_attributes().has_dbias(false));
  output(dgamma, Slot::Dgamma, layout_of(args.dgamma));
  if (layer) output(dbeta, Slot::Dbeta, layout_of(args.dbeta));
  return dx;
}

// A node copies these settings when it is added, so they come first.
std::unique_ptr<Builder> empty_graph(const Target& target) {
  auto graph = std::make_unique<Builder>();
  graph->set_intermediate_data_type(fe::DataType_t::FLOAT).set_compute_data_type(fe::DataType_t::FLOAT);
  // Left to find this out, the frontend would dlopen a libcudart, which need not be installed.
  graph->set_sm_version(target.compute_capability);
  if (target.sm_limit > 0) graph->set_sm_count(target.sm_limit);
  return graph;
}

void build(Builder& graph, const Target& target) {
  const fe::error_t status = graph.build(target.handle, {fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK});
  if (status.is_bad()) fail<UnsupportedError>("cuDNN has no plan: {}", status.err_msg);
}

}  // namespace

Graph::Graph(const NormForward& args, const NormOptions& options, const Target& target)
    : graph_(empty_graph(target)) {
  const Output& z = args.z;
  const Tensor values = normalize(*graph_, args, options);
  if (z.scaling == Scaling::MXFP8) {
    store_mxfp8(*graph_, values, z.rowwise, Direction::Rowwise);
    if (z.columnwise.present()) store_mxfp8(*graph_, values, z.columnwise, Direction::Columnwise);
  } else if (is_per_tensor_fp8(z)) {
    store_per_tensor_fp8(*graph_, values, z.rowwise);
  } else {
    output(values, Slot::Rowwise, layout_of(z.rowwise));
  }
  build(*graph_, target);
}

Graph::Graph(const NormBackward& args, const NormOptions& options, const Target& target)
    : graph_(empty_graph(target)) {
  Tensor dx = differentiate(*graph_, args, options);
  if (args.add.present()) {
    if (library().version < kFirstVersionWithAdd) {
      fail<UnsupportedError>("cuDNN adds to dx only from version 9.21, and this is {}",
                             fe::detail::get_backend_version_string());
    }
    dx = pointwise(*graph_, fe::PointwiseMode_t::ADD, dx, input(*graph_, Slot::Add, layout_of(args.add)));
  }
  output(dx, Slot::Dx, layout_of(args.dx));
  build(*graph_, target);
}

Graph::~Graph() = default;

std::size_t Graph::workspace_bytes() const { return static_cast<std::size_t>(graph_->get_workspace_size()); }

void Graph::execute(cudnnHandle_t handle, std::initializer_list<Binding> bindings, void* workspace) const {
  std::unordered_map<std::int64_t, void*> pointers(bindings.size());
  for (const Binding& binding : bindings) {
    if (binding.data == nullptr) continue;
    pointers.emplace(static_cast<std::int64_t>(binding.slot), const_cast<void*>(binding.data));
  }
  const std::scoped_lock lock(executing_);
  const fe::error_t status = graph_->execute(handle, pointers, workspace);
  if (status.is_bad()) fail<DeviceError>("cuDNN failed to run a norm: {}", status.err_msg);
}

}  // namespace fuse8::cudnn
