#include "nvte/ops/norm.hpp"

#include <optional>

#include "fuse8/norm.hpp"
#include "nvte/ops/switches.hpp"
#include "nvte/outputs.hpp"
#include "nvte/serve.hpp"
#include "transformer_engine/normalization.h"

namespace fuse8::nvte {
namespace {

// What LayerNorm has and RMSNorm lacks. In a backward call `beta` is its gradient.
struct Centering {
  Handle mu;
  Handle beta;
};

struct BackwardTensors {
  Handle dz;
  Handle x;
  Handle rsigma;
  Handle gamma;
  Handle dx;
  Handle dgamma;
  std::optional<Handle> add;
};

// The arguments that every norm ends with.
struct Launch {
  Scratch workspace;
  int sm_budget;
  bool zero_centered_gamma;
  cudaStream_t stream;
};

bool is_query(const Operand& workspace) { return element_count(workspace.data(), workspace.name()) == 0; }

View matrix_like(const Operand& x, const Operand& tensor, const Call& call) {
  require_shape_of(x, tensor);
  return plain_matrix(tensor, call);
}

template <class Args>
void query_or_run(void (*run)(const Args&, const NormOptions&, const Context&), const Args& args,
                  const NormOptions& options, const Operand& workspace, const Launch& launch) {
  if (is_query(workspace)) {
    workspace.request(kNVTEByte, NVTEShape{{norm_workspace_size(args, options, launch.sm_budget)}, 1});
  } else {
    run(args, options,
        {.stream = launch.stream, .workspace = as_workspace(workspace), .sm_budget = launch.sm_budget});
  }
}

void forward(Handle input, Handle weight, float epsilon, Handle output, Handle statistic,
             const std::optional<Centering>& centering, const Launch& launch) {
  const Operand x("x", input);
  const Operand gamma("gamma", weight);
  const Operand z("z", output);
  const Operand rsigma("rsigma", statistic);
  const Operand workspace("workspace", launch.workspace);
  require_two_dims(x);
  require_shape_of(x, z);
  const Call call = locate({&x, &gamma, &z, &rsigma}, is_query(workspace));
  NormForward args{.x = plain_matrix(x, call),
                   .gamma = plain_vector(gamma, call),
                   .z = destination(z, call),
                   .rsigma = plain_vector(rsigma, call)};

  const bool mxfp8 = z.mode() == NVTE_MXFP8_1D_SCALING;
  // Here alone TransformerEngine chooses a direction by its pointer, not by its presence.
  if (mxfp8 && !call.query && args.z.rowwise.present() && args.z.columnwise.data == nullptr) {
    args.z.columnwise = View();
    args.z.columnwise_scale_inv = Scales();
  }

  NormOptions options = forward_options(launch.zero_centered_gamma, mxfp8);
  options.epsilon = epsilon;
  options.kind = centering ? Norm::Layer : Norm::Rms;
  if (centering) {
    args.beta = plain_vector(Operand("beta", centering->beta), call);
    args.mu = plain_vector(Operand("mu", centering->mu), call);
  }
  query_or_run(norm_forward, args, options, workspace, launch);
}

void backward(const BackwardTensors& tensors, const std::optional<Centering>& centering,
              const Launch& launch) {
  const Operand dz("dz", tensors.dz);
  const Operand x("x", tensors.x);
  const Operand gamma("gamma", tensors.gamma);
  const Operand dgamma("dgamma", tensors.dgamma);
  const Operand workspace("workspace", launch.workspace);
  require_two_dims(x);
  const Call call = locate({&dz, &x, &gamma, &dgamma}, is_query(workspace));
  NormBackward args{.dz = matrix_like(x, dz, call),
                    .x = plain_matrix(x, call),
                    .rsigma = plain_vector(Operand("rsigma", tensors.rsigma), call),
                    .gamma = plain_vector(gamma, call),
                    .dx = matrix_like(x, Operand("dx", tensors.dx), call),
                    .dgamma = plain_vector(dgamma, call)};
  if (tensors.add) args.add = matrix_like(x, Operand("add", *tensors.add), call);

  NormOptions options = backward_options(launch.zero_centered_gamma);
  options.kind = centering ? Norm::Layer : Norm::Rms;
  if (centering) {
    args.mu = plain_vector(Operand("mu", centering->mu), call);
    args.dbeta = plain_vector(Operand("dbeta", centering->beta), call);
  }
  query_or_run(norm_backward, args, options, workspace, launch);
}

}  // namespace

void layer_forward(Handle x, Handle gamma, Handle beta, float epsilon, Handle z, Handle mu, Handle rsigma,
                   Scratch workspace, int sm_budget, bool zero_centered_gamma, cudaStream_t stream) {
  forward(x, gamma, epsilon, z, rsigma, Centering{mu, beta},
          {workspace, sm_budget, zero_centered_gamma, stream});
}

void layer_backward(Handle dz, Handle x, Handle mu, Handle rsigma, Handle gamma, Handle dx, Handle dgamma,
                    Handle dbeta, Scratch workspace, int sm_budget, bool zero_centered_gamma,
                    cudaStream_t stream) {
  backward({dz, x, rsigma, gamma, dx, dgamma, std::nullopt}, Centering{mu, dbeta},
           {workspace, sm_budget, zero_centered_gamma, stream});
}

void layer_backward_add(Handle dz, Handle x, Handle add, Handle mu, Handle rsigma, Handle gamma, Handle dx,
                        Handle dgamma, Handle dbeta, Scratch workspace, int sm_budget,
                        bool zero_centered_gamma, cudaStream_t stream) {
  backward({dz, x, rsigma, gamma, dx, dgamma, add}, Centering{mu, dbeta},
           {workspace, sm_budget, zero_centered_gamma, stream});
}

void rms_forward(Handle x, Handle gamma, float epsilon, Handle z, Handle rsigma, Scratch workspace,
                 int sm_budget, bool zero_centered_gamma, cudaStream_t stream) {
  forward(x, gamma, epsilon, z, rsigma, std::nullopt, {workspace, sm_budget, zero_centered_gamma, stream});
}

void rms_backward(Handle dz, Handle x, Handle rsigma, Handle gamma, Handle dx, Handle dgamma,
                  Scratch workspace, int sm_budget, bool zero_centered_gamma, cudaStream_t stream) {
  backward({dz, x, rsigma, gamma, dx, dgamma, std::nullopt}, std::nullopt,
           {workspace, sm_budget, zero_centered_gamma, stream});
}

void rms_backward_add(Handle dz, Handle x, Handle add, Handle rsigma, Handle gamma, Handle dx, Handle dgamma,
                      Scratch workspace, int sm_budget, bool zero_centered_gamma, cudaStream_t stream) {
  backward({dz, x, rsigma, gamma, dx, dgamma, add}, std::nullopt,
           {workspace, sm_budget, zero_centered_gamma, stream});
}

extern "C" {

void nvte_layernorm_fwd(NVTETensor x, NVTETensor gamma, NVTETensor beta, float epsilon, NVTETensor z,
                        NVTETensor mu, NVTETensor rsigma, NVTETensor workspace, int multiprocessorCount,
                        bool zero_centered_gamma, cudaStream_t stream) {
  serve<nvte_layernorm_fwd>(__func__, layer_forward, x, gamma, beta, epsilon, z, mu, rsigma, workspace,
                            multiprocessorCount, zero_centered_gamma, stream);
}

void nvte_layernorm_bwd(NVTETensor dz, NVTETensor x, NVTETensor mu, NVTETensor rsigma, NVTETensor gamma,
                        NVTETensor dx, NVTETensor dgamma, NVTETensor dbeta, NVTETensor workspace,
                        int multiprocessorCount, bool zero_centered_gamma, cudaStream_t stream) {
  serve<nvte_layernorm_bwd>(__func__, layer_backward, dz, x, mu, rsigma, gamma, dx, dgamma, dbeta, workspace,
                            multiprocessorCount, zero_centered_gamma, stream);
}

void nvte_layernorm_bwd_add(NVTETensor dz, NVTETensor x, NVTETensor add, NVTETensor mu, NVTETensor rsigma,
                            NVTETensor gamma, NVTETensor dx, NVTETensor dgamma, NVTETensor dbeta,
                            NVTETensor workspace, int multiprocessorCount, bool zero_centered_gamma,
                            cudaStream_t stream) {
  serve<nvte_layernorm_bwd_add>(__func__, layer_backward_add, dz, x, add, mu, rsigma, gamma, dx, dgamma,
                                dbeta, workspace, multiprocessorCount, zero_centered_gamma, stream);
}

void nvte_rmsnorm_fwd(NVTETensor x, NVTETensor gamma, float epsilon, NVTETensor z, NVTETensor rsigma,
                      NVTETensor workspace, int multiprocessorCount, bool zero_centered_gamma,
                      cudaStream_t stream) {
  serve<nvte_rmsnorm_fwd>(__func__, rms_forward, x, gamma, epsilon, z, rsigma, workspace, multiprocessorCount,
                          zero_centered_gamma, stream);
}

void nvte_rmsnorm_bwd(NVTETensor dz, NVTETensor x, NVTETensor rsigma, NVTETensor gamma, NVTETensor dx,
                      NVTETensor dgamma, NVTETensor workspace, int multiprocessorCount,
                      bool zero_centered_gamma, cudaStream_t stream) {
  serve<nvte_rmsnorm_bwd>(__func__, rms_backward, dz, x, rsigma, gamma, dx, dgamma, workspace,
                          multiprocessorCount, zero_centered_gamma, stream);
}

void nvte_rmsnorm_bwd_add(NVTETensor dz, NVTETensor x, NVTETensor add, NVTETensor rsigma, NVTETensor gamma,
                          NVTETensor dx, NVTETensor dgamma, NVTETensor workspace, int multiprocessorCount,
                          bool zero_centered_gamma, cudaStream_t stream) {
  serve<nvte_rmsnorm_bwd_add>(__func__, rms_backward_add, dz, x, add, rsigma, gamma, dx, dgamma, workspace,
                              multiprocessorCount, zero_centered_gamma, stream);
}

}  // extern "C"
}  // namespace fuse8::nvte
