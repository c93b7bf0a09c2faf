/* Transposes that a captured CUDA graph can skip.
 *
 * `noop` holds one Float32, which is read when the work runs. At exactly 1.0 no output changes. A tensor with
 * a null data pointer means "run". */
#pragma once

#include "transformer_engine.h"

#ifdef __cplusplus
extern "C" {
#endif

void nvte_transpose_with_noop(NVTETensor input, NVTETensor noop, NVTETensor output, cudaStream_t stream);
void nvte_cast_transpose_with_noop(NVTETensor input, NVTETensor noop, NVTETensor output, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
