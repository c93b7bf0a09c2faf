/* LayerNorm and RMSNorm over the rows of an [R, C] matrix.
 *
 * gamma, beta and their gradients are [C]; mu and rsigma are Float32 [R]. `zero_centered_gamma` multiplies by
 * gamma + 1. `multiprocessorCount` is a budget of SMs; 0 means all.
 *
 * A call whose workspace has no elements is a query: it only sets the workspace's shape and dtype, and every
 * data pointer may be null. Give the workspace that much memory and call again. */
#pragma once

#include "transformer_engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/* z = gamma * (x - mu) * rsigma + beta. z may have any scaling mode from 0 to 3, and either direction. */
void nvte_layernorm_fwd(NVTETensor x, NVTETensor gamma, NVTETensor beta, float epsilon, NVTETensor z,
                        NVTETensor mu, NVTETensor rsigma, NVTETensor workspace, int multiprocessorCount,
                        bool zero_centered_gamma, cudaStream_t stream);
void nvte_layernorm_bwd(NVTETensor dz, NVTETensor x, NVTETensor mu, NVTETensor rsigma, NVTETensor gamma,
                        NVTETensor dx, NVTETensor dgamma, NVTETensor dbeta, NVTETensor workspace,
                        int multiprocessorCount, bool zero_centered_gamma, cudaStream_t stream);

/* A fuse8 extension: the same, with `add` summed into dx before it is rounded. */
void nvte_layernorm_bwd_add(NVTETensor dz, NVTETensor x, NVTETensor add, NVTETensor mu, NVTETensor rsigma,
                            NVTETensor gamma, NVTETensor dx, NVTETensor dgamma, NVTETensor dbeta,
                            NVTETensor workspace, int multiprocessorCount, bool zero_centered_gamma,
                            cudaStream_t stream);

/* z = gamma * x * rsigma. The rest is as for LayerNorm. */
void nvte_rmsnorm_fwd(NVTETensor x, NVTETensor gamma, float epsilon, NVTETensor z, NVTETensor rsigma,
                      NVTETensor workspace, int multiprocessorCount, bool zero_centered_gamma,
                      cudaStream_t stream);
void nvte_rmsnorm_bwd(NVTETensor dz, NVTETensor x, NVTETensor rsigma, NVTETensor gamma, NVTETensor dx,
                      NVTETensor dgamma, NVTETensor workspace, int multiprocessorCount,
                      bool zero_centered_gamma, cudaStream_t stream);
void nvte_rmsnorm_bwd_add(NVTETensor dz, NVTETensor x, NVTETensor add, NVTETensor rsigma, NVTETensor gamma,
                          NVTETensor dx, NVTETensor dgamma, NVTETensor workspace, int multiprocessorCount,
                          bool zero_centered_gamma, cudaStream_t stream);

/* Use cuDNN where it can serve the call. The switches hold for the whole process, and start from
 * NVTE_NORM_FWD_USE_CUDNN and NVTE_NORM_BWD_USE_CUDNN. */
void nvte_enable_cudnn_norm_fwd(bool enable);
void nvte_enable_cudnn_norm_bwd(bool enable);

/* Round gamma + 1 to gamma's dtype in calls whose cuDNN switch is on, and in forward calls with MXFP8 output.
 * It starts from NVTE_ZERO_CENTERED_GAMMA_IN_WTYPE. */
void nvte_enable_zero_centered_gamma_in_weight_dtype(bool enable);

#ifdef __cplusplus
}

#include "detail/tensor.hpp"

enum class NVTE_Norm_Type { LayerNorm, RMSNorm };

/* The same operations on structs. A query sets `workspace->data.shape` and `workspace->data.dtype`. */
namespace transformer_engine {

void layernorm_fwd(const Tensor& x, const Tensor& gamma, const Tensor& beta, float epsilon, Tensor* z,
                   Tensor* mu, Tensor* rsigma, Tensor* workspace, int multiprocessorCount,
                   bool zero_centered_gamma, cudaStream_t stream);
void layernorm_bwd(const Tensor& dz, const Tensor& x, const Tensor& mu, const Tensor& rsigma,
                   const Tensor& gamma, Tensor* dx, Tensor* dgamma, Tensor* dbeta, Tensor* workspace,
                   int multiprocessorCount, bool zero_centered_gamma, cudaStream_t stream);
void layernorm_bwd_add(const Tensor& dz, const Tensor& x, const Tensor& add, const Tensor& mu,
                       const Tensor& rsigma, const Tensor& gamma, Tensor* dx, Tensor* dgamma, Tensor* dbeta,
                       Tensor* workspace, int multiprocessorCount, bool zero_centered_gamma,
                       cudaStream_t stream);
void rmsnorm_fwd(const Tensor& x, const Tensor& gamma, float epsilon, Tensor* z, Tensor* rsigma,
                 Tensor* workspace, int multiprocessorCount, bool zero_centered_gamma, cudaStream_t stream);
void rmsnorm_bwd(const Tensor& dz, const Tensor& x, const Tensor& rsigma, const Tensor& gamma, Tensor* dx,
                 Tensor* dgamma, Tensor* workspace, int multiprocessorCount, bool zero_centered_gamma,
                 cudaStream_t stream);
void rmsnorm_bwd_add(const Tensor& dz, const Tensor& x, const Tensor& add, const Tensor& rsigma,
                     const Tensor& gamma, Tensor* dx, Tensor* dgamma, Tensor* workspace,
                     int multiprocessorCount, bool zero_centered_gamma, cudaStream_t stream);

}  // namespace transformer_engine
#endif
