// Plans a norm on cuDNN and runs it, with our own kernels for what the graph leaves out.
#include <cstddef>
#include <exception>
#include <memory>

#include "core/workspace.hpp"
#include "cuda/backend.hpp"
#include "cudnn/backend.hpp"
#include "cudnn/graph.hpp"
#include "cudnn/runtime.hpp"
#include "fuse8/error.hpp"

namespace fuse8::cudnn {
namespace {

// The start of the workspace, in device memory. cuDNN's own part follows it.
struct alignas(kWorkspaceAlignment) Scalars {
  alignas(kTensorAlignment) float amax;  // Not the caller's, which must accumulate and may be absent.
  alignas(kTensorAlignment) float scale;
};

class GraphPlan final : public Plan {
 public:
  std::unique_ptr<const Graph> graph;
};

// cuDNN refuses a limit above the device's own count.
int sm_limit(int sm_budget, Device device) { return sm_budget < cuda::card(device).sm_count ? sm_budget : 0; }

template <class Args>
std::unique_ptr<Plan> make_plan(const Args& args, const NormOptions& options, int sm_budget) {
  auto result = std::make_unique<GraphPlan>();
  if (library().version == 0) {
    result->refusal = library().missing;
    return result;
  }
  try {
    const Device device = args.x.device;
    const DeviceScope scope(device);
    const Target target{.handle = scope.handle(nullptr),
                        .compute_capability = cuda::compute_capability(device),
                        .sm_limit = sm_limit(sm_budget, device)};
    result->graph = std::make_unique<const Graph>(args, options, target);
    result->workspace_bytes = kWorkspaceAlignment + sizeof(Scalars) + result->graph->workspace_bytes();
  } catch (const DeviceError&) {
    throw;  // It may pass, as a lack of memory does, but a refusal is remembered.
  } catch (const std::exception& error) {
    result->refusal = error.what();
  }
  return result;
}

void execute(const Plan& plan, const DeviceScope& scope, std::initializer_list<Binding> bindings,
             const Context& context) {
  void* workspace = workspace_start<Scalars>(context.workspace) + 1;
  static_cast<const GraphPlan&>(plan).graph->execute(scope.handle(context.stream), bindings, workspace);
}

// Zeroes the amax and returns a scale that cuDNN can read: the caller's may be absent or misaligned.
const float* prepare_scalars(Scalars* scalars, const float* scale, Device device, const Context& context) {
  cuda::fill_bytes(scalars, 0, sizeof(Scalars), device, context);
  if (scale == nullptr) {
    // 1.0 is 0x3F800000. Fills, unlike a copy from the host, never wait for the stream.
    auto* bytes = reinterpret_cast<std::byte*>(&scalars->scale);
    cuda::fill_bytes(bytes + 2, 0x80, 1, device, context);
    cuda::fill_bytes(bytes + 3, 0x3F, 1, device, context);
  } else if (is_aligned(scale)) {
    return scale;
  } else {
    check(cudaMemcpyAsync(&scalars->scale, scale, sizeof(float), cudaMemcpyDefault,
                          static_cast<cudaStream_t>(context.stream)),
          "cudaMemcpyAsync");
  }
  return &scalars->scale;
}

}  // namespace

std::unique_ptr<Plan> plan(const NormForward& args, const NormOptions& options, int sm_budget) {
  return make_plan(args, options, sm_budget);
}

std::unique_ptr<Plan> plan(const NormBackward& args, const NormOptions& options, int sm_budget) {
  return make_plan(args, options, sm_budget);
}

void norm(const Plan& plan, const NormForward& args, const NormOptions& options, const Context& context) {
  const Output& z = args.z;
  const Device device = args.x.device;
  const Engine& native = cuda::engine("norm_forward", device);  // It may refuse, so before any write.
  const DeviceScope scope(device);

  auto* scalars = workspace_start<Scalars>(context.workspace);
  const bool scaled = is_per_tensor_fp8(z);
  const float* scale = scaled ? prepare_scalars(scalars, z.scale, device, context) : nullptr;
  execute(plan, scope,
          {{Slot::X, args.x.data},
           {Slot::Gamma, args.gamma.data},
           {Slot::Beta, args.beta.data},
           {Slot::Epsilon, &options.epsilon},
           {Slot::Mu, args.mu.data},
           {Slot::Rsigma, args.rsigma.data},
           {Slot::Scale, scale},
           {Slot::Amax, &scalars->amax},
           {Slot::Rowwise, z.rowwise.data},
           {Slot::RowwiseScales, z.rowwise_scale_inv.data},
           {Slot::Columnwise, z.columnwise.data},
           {Slot::ColumnwiseScales, z.columnwise_scale_inv.data}},
          context);

  if (scaled) cuda::finish_per_tensor(z, &scalars->amax, device, context);
  if (z.scaling == Scaling::PerTensor && z.columnwise.present()) {
    native.transpose(z.rowwise, nullptr, z.columnwise, ColumnSums{}, context);
  }
}

void norm(const Plan& plan, const NormBackward& args, const NormOptions&, const Context& context) {
  const DeviceScope scope(args.x.device);
  execute(plan, scope,
          {{Slot::Dz, args.dz.data},
           {Slot::X, args.x.data},
           {Slot::Mu, args.mu.data},
           {Slot::Rsigma, args.rsigma.data},
           {Slot::Gamma, args.gamma.data},
           {Slot::Add, args.add.data},
           {Slot::Dx, args.dx.data},
           {Slot::Dgamma, args.dgamma.data},
           {Slot::Dbeta, args.dbeta.data}},
          context);
}

}  // namespace fuse8::cudnn
