// The norms on `transformer_engine::Tensor` structs. The operations see a struct's address as a handle.
#include <cstddef>
#include <type_traits>

#include "nvte/errors.hpp"
#include "nvte/handles/tensors.hpp"
#include "nvte/ops/norm.hpp"
#include "transformer_engine/normalization.h"

namespace fuse8::nvte {
namespace {

Tensor& struct_at(NVTETensor address) { return *static_cast<Tensor*>(address); }

NVTEScalingMode struct_mode(NVTETensor address) { return struct_at(address).scaling_mode; }

void get_struct_param(NVTETensor address, NVTETensorParam param, void* buffer, std::size_t bytes,
                      std::size_t* written) {
  get_member(struct_at(address), param, buffer, bytes, written);
}

void set_struct_param(NVTETensor address, NVTETensorParam param, const void* buffer, std::size_t bytes) {
  set_member(struct_at(address), param, buffer, bytes);
}

constexpr Accessors kStructAccessors{struct_mode, get_struct_param, set_struct_param};

template <class Parameter, class Argument>
Parameter adapt(const Argument& argument) {
  if constexpr (std::is_same_v<Argument, Tensor>) {
    // Only a workspace is ever set, and that comes by pointer.
    return Parameter(const_cast<Tensor*>(&argument), kStructAccessors);
  } else if constexpr (std::is_same_v<Argument, Tensor*>) {
    return Parameter(argument, kStructAccessors);
  } else {
    return argument;
  }
}

template <class... Parameters, class... Arguments>
void run_on_structs(const char* function, void (*body)(Parameters...), const Arguments&... arguments) {
  guarded(function, [&] { body(adapt<Parameters>(arguments)...); });
}

}  // namespace
}  // namespace fuse8::nvte

namespace transformer_engine {

namespace nvte = fuse8::nvte;

void layernorm_fwd(const Tensor& x, const Tensor& gamma, const Tensor& beta, float epsilon, Tensor* z,
                   Tensor* mu, Tensor* rsigma, Tensor* workspace, int multiprocessorCount,
                   bool zero_centered_gamma, cudaStream_t stream) {
  nvte::run_on_structs(__func__, nvte::layer_forward, x, gamma, beta, epsilon, z, mu, rsigma, workspace,
                       multiprocessorCount, zero_centered_gamma, stream);
}

void layernorm_bwd(const Tensor& dz, const Tensor& x, const Tensor& mu, const Tensor& rsigma,
                   const Tensor& gamma, Tensor* dx, Tensor* dgamma, Tensor* dbeta, Tensor* workspace,
                   int multiprocessorCount, bool zero_centered_gamma, cudaStream_t stream) {
  nvte::run_on_structs(__func__, nvte::layer_backward, dz, x, mu, rsigma, gamma, dx, dgamma, dbeta, workspace,
                       multiprocessorCount, zero_centered_gamma, stream);
}

void layernorm_bwd_add(const Tensor& dz, const Tensor& x, const Tensor& add, const Tensor& mu,
                       const Tensor& rsigma, const Tensor& gamma, Tensor* dx, Tensor* dgamma, Tensor* dbeta,
                       Tensor* workspace, int multiprocessorCount, bool zero_centered_gamma,
                       cudaStream_t stream) {
  nvte::run_on_structs(__func__, nvte::layer_backward_add, dz, x, add, mu, rsigma, gamma, dx, dgamma, dbeta,
                       workspace, multiprocessorCount, zero_centered_gamma, stream);
}

void rmsnorm_fwd(const Tensor& x, const Tensor& gamma, float epsilon, Tensor* z, Tensor* rsigma,
                 Tensor* workspace, int multiprocessorCount, bool zero_centered_gamma, cudaStream_t stream) {
  nvte::run_on_structs(__func__, nvte::rms_forward, x, gamma, epsilon, z, rsigma, workspace,
                       multiprocessorCount, zero_centered_gamma, stream);
}

void rmsnorm_bwd(const Tensor& dz, const Tensor& x, const Tensor& rsigma, const Tensor& gamma, Tensor* dx,
                 Tensor* dgamma, Tensor* workspace, int multiprocessorCount, bool zero_centered_gamma,
                 cudaStream_t stream) {
  nvte::run_on_structs(__func__, nvte::rms_backward, dz, x, rsigma, gamma, dx, dgamma, workspace,
                       multiprocessorCount, zero_centered_gamma, stream);
}

void rmsnorm_bwd_add(const Tensor& dz, const Tensor& x, const Tensor& add, const Tensor& rsigma,
                     const Tensor& gamma, Tensor* dx, Tensor* dgamma, Tensor* workspace,
                     int multiprocessorCount, bool zero_centered_gamma, cudaStream_t stream) {
  nvte::run_on_structs(__func__, nvte::rms_backward_add, dz, x, add, rsigma, gamma, dx, dgamma, workspace,
                       multiprocessorCount, zero_centered_gamma, stream);
}

}  // namespace transformer_engine
