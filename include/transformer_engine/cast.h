/* Casts from Float32, Float16 or BFloat16, and back.
 *
 * The output's scaling mode, and which of its two data buffers are present, choose what is written. Each FP8
 * data buffer needs its scale_inv. In mode 0, FP8 data is multiplied by the scale, if there is one, and the
 * amax accumulates the largest unscaled magnitude. */
#pragma once

#include "transformer_engine.h"

#ifdef __cplusplus
extern "C" {
#endif

void nvte_quantize(NVTETensor input, NVTETensor output, cudaStream_t stream);

/* A null config means the defaults. */
void nvte_quantize_v2(NVTETensor input, NVTETensor output, NVTEQuantizationConfig config,
                      cudaStream_t stream);

/* `noop` is as in cast_transpose_noop.h, and may be null. */
void nvte_quantize_noop(NVTETensor input, NVTETensor output, NVTETensor noop, cudaStream_t stream);

/* Also overwrites dbias, [C], with each column's sum before scaling and rounding.
 * A call whose workspace has a null pointer is a query: it only sets the workspace's shape and dtype. */
void nvte_quantize_dbias(NVTETensor input, NVTETensor output, NVTETensor dbias, NVTETensor workspace,
                         cudaStream_t stream);

/* The same for input * f'(act_input), where `input` is a gradient. */
void nvte_quantize_dbias_dgelu(NVTETensor input, NVTETensor act_input, NVTETensor output, NVTETensor dbias,
                               NVTETensor workspace, cudaStream_t stream);
void nvte_quantize_dbias_dsilu(NVTETensor input, NVTETensor act_input, NVTETensor output, NVTETensor dbias,
                               NVTETensor workspace, cudaStream_t stream);
void nvte_quantize_dbias_drelu(NVTETensor input, NVTETensor act_input, NVTETensor output, NVTETensor dbias,
                               NVTETensor workspace, cudaStream_t stream);
void nvte_quantize_dbias_dqgelu(NVTETensor input, NVTETensor act_input, NVTETensor output, NVTETensor dbias,
                                NVTETensor workspace, cudaStream_t stream);
void nvte_quantize_dbias_dsrelu(NVTETensor input, NVTETensor act_input, NVTETensor output, NVTETensor dbias,
                                NVTETensor workspace, cudaStream_t stream);

/* Undoes nvte_quantize, from the input's rowwise data if it has any and otherwise from its columnwise data.
 */
void nvte_dequantize(NVTETensor input, NVTETensor output, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
