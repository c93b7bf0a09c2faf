/* The steps of current and delayed scaling that lie between the casts. */
#pragma once

#include "transformer_engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Overwrites the amax of `output` with the largest magnitude in `input`, skipping NaN. */
void nvte_compute_amax(NVTETensor input, NVTETensor output, cudaStream_t stream);

/* The same, under the config's noop flag. The config may be null. */
void nvte_compute_amax_with_config(NVTETensor input, NVTETensor output, NVTEQuantizationConfig config,
                                   cudaStream_t stream);

/* Sets the scale of `output` so that its amax becomes the largest value of its FP8 dtype, with the config's
 * epsilon, power-of-two and noop attributes. The next cast writes the scale_inv. */
void nvte_compute_scale_from_amax(NVTETensor output, NVTEQuantizationConfig config, cudaStream_t stream);

/* For n tensors: rolls the [L, n] amax history, clears its row 0 and derives the next n scales, which leave
 * `margin` powers of two of headroom. `algo` is "max" or "most_recent". The outputs may be the inputs. */
void nvte_delayed_scaling_recipe_amax_and_scale_update(NVTETensor history, NVTETensor scale,
                                                       NVTETensor new_history, NVTETensor new_scale,
                                                       const char* algo, NVTEDType fp8_dtype, float margin,
                                                       cudaStream_t stream);

#ifdef __cplusplus
}
#endif
