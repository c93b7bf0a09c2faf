/* Activations and their gradients, computed in FP32 and stored as nvte_quantize would store them.
 *
 * gelu is the tanh form, qgelu is x * sigmoid(1.702 x) and srelu is relu squared. Their gated forms are
 * geglu, qgeglu and sreglu; swiglu gates with silu, reglu with relu and glu with sigmoid. */
#pragma once

#include "transformer_engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/* f(input) */
void nvte_gelu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_silu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_relu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_qgelu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_srelu(NVTETensor input, NVTETensor output, cudaStream_t stream);

/* grad * f'(input) */
void nvte_dgelu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dsilu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_drelu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dqgelu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dsrelu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);

/* f(a) * b, where a is the first half of each row of the input and b the second. */
void nvte_geglu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_swiglu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_reglu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_qgeglu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_sreglu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_glu(NVTETensor input, NVTETensor output, cudaStream_t stream);

/* Each row of the output is f'(a) * grad * b, then f(a) * grad. */
void nvte_dgeglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dswiglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dreglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dqgeglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dsreglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);

#ifdef __cplusplus
}

enum class NVTE_Activation_Type {
  GELU,
  GEGLU,
  GLU,
  SILU,
  SWIGLU,
  RELU,
  REGLU,
  QGELU,
  QGEGLU,
  SRELU,
  SREGLU,
  CLAMPED_SWIGLU,
};
#endif
