/* Transposes, alone and fused with casts and activation gradients. */
#pragma once

#include "transformer_engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/* [R, C] into the rowwise data of [C, R], bit for bit. Scales are neither read nor written. */
void nvte_transpose(NVTETensor input, NVTETensor output, cudaStream_t stream);

/* [A, B, ...] into [B, A, ...], for any dtype. */
void nvte_swap_first_dims(NVTETensor input, NVTETensor output, cudaStream_t stream);

/* nvte_transpose of FP8 data. dbias gets each column's sum, times the scale_inv of `output`.
 * The workspace is as in cast.h. */
void nvte_fp8_transpose_dbias(NVTETensor input, NVTETensor output, NVTETensor dbias, NVTETensor workspace,
                              cudaStream_t stream);

/* The same as nvte_quantize. An output with rowwise and columnwise data gets both in one pass. */
void nvte_cast_transpose(NVTETensor input, NVTETensor output, cudaStream_t stream);

/* nvte_cast_transpose for `count` matrices of any sizes, which share their dtypes and scaling mode. */
void nvte_multi_cast_transpose(size_t count, const NVTETensor* inputs, NVTETensor* outputs,
                               cudaStream_t stream);

/* The same as the nvte_quantize_dbias functions of cast.h. */
void nvte_cast_transpose_dbias(NVTETensor input, NVTETensor output, NVTETensor dbias, NVTETensor workspace,
                               cudaStream_t stream);
void nvte_cast_transpose_dbias_dgelu(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                     NVTETensor dbias, NVTETensor workspace, cudaStream_t stream);
void nvte_cast_transpose_dbias_dsilu(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                     NVTETensor dbias, NVTETensor workspace, cudaStream_t stream);
void nvte_cast_transpose_dbias_drelu(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                     NVTETensor dbias, NVTETensor workspace, cudaStream_t stream);
void nvte_cast_transpose_dbias_dqgelu(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                      NVTETensor dbias, NVTETensor workspace, cudaStream_t stream);
void nvte_cast_transpose_dbias_dsrelu(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                      NVTETensor dbias, NVTETensor workspace, cudaStream_t stream);

/* The gated gradients of activation.h, for an [R, H] gradient `input` and an [R, 2H] `act_input`. */
void nvte_dgeglu_cast_transpose(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                cudaStream_t stream);
void nvte_dswiglu_cast_transpose(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                 cudaStream_t stream);
void nvte_dreglu_cast_transpose(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                cudaStream_t stream);
void nvte_dqgeglu_cast_transpose(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                 cudaStream_t stream);
void nvte_dsreglu_cast_transpose(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                 cudaStream_t stream);

#ifdef __cplusplus
}
#endif
