// The bodies of the norms, which the C functions and the entry points on structs share.
#pragma once

#include "nvte/library.hpp"

namespace fuse8::nvte {

void layer_forward(Handle x, Handle gamma, Handle beta, float epsilon, Handle z, Handle mu, Handle rsigma,
                   Scratch workspace, int sm_budget, bool zero_centered_gamma, cudaStream_t stream);
void layer_backward(Handle dz, Handle x, Handle mu, Handle rsigma, Handle gamma, Handle dx, Handle dgamma,
                    Handle dbeta, Scratch workspace, int sm_budget, bool zero_centered_gamma,
                    cudaStream_t stream);
void layer_backward_add(Handle dz, Handle x, Handle add, Handle mu, Handle rsigma, Handle gamma, Handle dx,
                        Handle dgamma, Handle dbeta, Scratch workspace, int sm_budget,
                        bool zero_centered_gamma, cudaStream_t stream);
void rms_forward(Handle x, Handle gamma, float epsilon, Handle z, Handle rsigma, Scratch workspace,
                 int sm_budget, bool zero_centered_gamma, cudaStream_t stream);
void rms_backward(Handle dz, Handle x, Handle rsigma, Handle gamma, Handle dx, Handle dgamma,
                  Scratch workspace, int sm_budget, bool zero_centered_gamma, cudaStream_t stream);
void rms_backward_add(Handle dz, Handle x, Handle add, Handle rsigma, Handle gamma, Handle dx, Handle dgamma,
                      Scratch workspace, int sm_budget, bool zero_centered_gamma, cudaStream_t stream);

}  // namespace fuse8::nvte
