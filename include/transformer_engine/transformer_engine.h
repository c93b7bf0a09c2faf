/* Tensor handles and quantization configs: the types that every nvte_* operation takes.
 *
 * The layouts and values are those of TransformerEngine's C ABI. A function that refuses its arguments writes
 * nothing, and throws a std::runtime_error unless an error handler is installed. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Programs written for TransformerEngine count on this include. Nothing here needs it. */
#if defined(__has_include)
#if __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#endif
#endif

#ifdef __cplusplus
/* A C caller can pass any int as an enum. Only a fixed base type lets C++ look at it and refuse it. */
#define FUSE8_ENUM_BASE : int
extern "C" {
#else
#define FUSE8_ENUM_BASE
#endif

/* The same as CUDA's own typedef, so the two may come in either order. */
typedef struct CUstream_st* cudaStream_t;

/* clang-format off */
typedef enum NVTEDType FUSE8_ENUM_BASE {
  kNVTEByte = 0,
  kNVTEInt16 = 1,
  kNVTEInt32 = 2,
  kNVTEInt64 = 3,
  kNVTEFloat32 = 4,
  kNVTEFloat16 = 5,
  kNVTEBFloat16 = 6,
  kNVTEFloat8E4M3 = 7,
  kNVTEFloat8E5M2 = 8,
  kNVTEFloat8E8M0 = 9,
  kNVTEFloat4E2M1 = 10,
  kNVTEFloat8UE5M3 = 11,
  kNVTENumTypes
} NVTEDType;

typedef enum NVTEScalingMode FUSE8_ENUM_BASE {
  NVTE_DELAYED_TENSOR_SCALING = 0, /* Unquantized data, and FP8 with one scale, delayed or current. */
  NVTE_MXFP8_1D_SCALING = 1,       /* One E8M0 scale for each 32 elements. */
  NVTE_BLOCK_SCALING_1D = 2,       /* One Float32 scale for each 128 elements. */
  NVTE_BLOCK_SCALING_2D = 3,       /* One Float32 scale for each 128 x 128 block. */
  NVTE_NVFP4_1D_SCALING = 4,       /* Handles can describe it, but fuse8 does not compute it. */
  NVTE_INVALID_SCALING = 100
} NVTEScalingMode;

/* The first seven are buffers, whose payload is an NVTEBasicTensor. */
typedef enum NVTETensorParam FUSE8_ENUM_BASE {
  kNVTERowwiseData = 0,
  kNVTEColumnwiseData = 1, /* The transpose; in MXFP8, the same layout scaled along the columns. */
  kNVTEScale = 2,
  kNVTEAmax = 3,
  kNVTERowwiseScaleInv = 4,
  kNVTEColumnwiseScaleInv = 5,
  kNVTEColumnwiseAmax = 6,
  kNVTEWithGEMMSwizzledScales = 7, /* uint8_t: MXFP8 scales are laid out for cuBLASLt. */
  kNVTERowScaledNVFP4 = 8,         /* uint8_t */
  kNVTENVFP4E4M3Max = 9,           /* int: 0, 256, 448 or 114688. */
  kNVTENumTensorParams
} NVTETensorParam;

typedef enum NVTEQuantizationConfigAttribute FUSE8_ENUM_BASE {
  kNVTEQuantizationConfigForcePow2Scales = 0,              /* uint8_t: round scales down to powers of two. */
  kNVTEQuantizationConfigAmaxEpsilon = 1,                  /* float: a floor on the amax. */
  kNVTEQuantizationConfigNoopTensor = 2,                   /* NVTETensor: see cast_transpose_noop.h. */
  kNVTEQuantizationConfigFloat8BlockScaleTensorFormat = 3, /* int: obsolete, and always reads as 2. */
  kNVTEQuantizationConfigRNGState = 4,                     /* NVTETensor: NVFP4 only. */
  kNVTEQuantizationConfigNVFP42DQuantization = 5,          /* uint8_t: NVFP4 only. */
  kNVTEQuantizationConfigStochasticRounding = 6,           /* uint8_t: nvte_quantize_v2 refuses it. */
  kNVTEQuantizationConfigUseFastMath = 7,                  /* uint8_t: no effect. */
  kNVTEQuantizationConfigNVFP44Over6Mode = 8,              /* uint8_t: an NVTENVFP44Over6Mode. */
  kNVTEQuantizationConfigNVFP44Over6ErrUseFastMath = 9,    /* uint8_t: NVFP4 only. */
  kNVTEQuantizationConfigMXFP82DQuantization = 10,         /* uint8_t: one MXFP8 scale for each 32 x 32. */
  kNVTEQuantizationConfigNumAttributes
} NVTEQuantizationConfigAttribute;

typedef enum NVTENVFP44Over6Mode FUSE8_ENUM_BASE {
  kNVTENVFP44Over6Disabled = 0,
  kNVTENVFP44Over6MinMAE = 1,
  kNVTENVFP44Over6MinMSE = 2
} NVTENVFP44Over6Mode;
/* clang-format on */

#undef FUSE8_ENUM_BASE

/* Handles are not addresses. Null means no object. */
typedef void* NVTETensor;
typedef void* NVTEQuantizationConfig;

typedef struct NVTEShape {
  size_t data[15];
  size_t ndim;
} NVTEShape;

/* Dense, row-major memory that the caller owns. It is absent when the pointer is null and the shape is [0].
 * Operations see it as a matrix whose columns are the last extent. */
typedef struct NVTEBasicTensor {
  void* data_ptr;
  NVTEDType dtype;
  NVTEShape shape;
} NVTEBasicTensor;

typedef struct NVTETensorPack {
  NVTETensor tensors[10];
#ifdef __cplusplus
  size_t size = 0;
  static constexpr int MAX_SIZE = 10;
#else
  size_t size;
#endif
} NVTETensorPack;

/* A fuse8 extension. While a handler is installed, a function that fails calls it on the same thread and then
 * returns (zero, if it has a result) instead of throwing. The message lasts until the handler returns.
 * The handler serves the whole process; null removes it. Returns the previous one. */
typedef void (*Fuse8NvteErrorHandler)(const char* message);
Fuse8NvteErrorHandler fuse8_nvte_set_error_handler(Fuse8NvteErrorHandler handler);

/* A new tensor has only absent buffers. Destroying one never frees a buffer, and skips a null handle.
 * Any thread may create and destroy; one tensor must not be changed while another thread uses it. */
NVTETensor nvte_create_tensor(NVTEScalingMode scaling_mode);
void nvte_create_tensors(NVTEScalingMode scaling_mode, NVTETensor* tensors, size_t count);
void nvte_tensor_pack_create(NVTETensorPack* pack);
void nvte_destroy_tensor(NVTETensor tensor);
void nvte_destroy_tensors(NVTETensor* tensors, size_t count);
void nvte_tensor_pack_destroy(NVTETensorPack* pack);

/* Up to 15 extents; null `data` gives zeros. */
NVTEShape nvte_make_shape(const size_t* data, size_t ndim);

/* Any parameter. The getter stores the payload's size in `written`, and only that when `buffer` is null. */
void nvte_set_tensor_param_v2(NVTETensor tensor, NVTETensorParam param, const void* buffer, size_t bytes);
void nvte_get_tensor_param_v2(NVTETensor tensor, NVTETensorParam param, void* buffer, size_t bytes,
                              size_t* written);

/* The seven buffers only. */
void nvte_set_tensor_param(NVTETensor* tensor, NVTETensorParam param, const NVTEBasicTensor* value);
NVTEBasicTensor nvte_get_tensor_param(NVTETensor tensor, NVTETensorParam param);

/* The logical shape and dtype: those of the rowwise data, or what it would be if only columnwise data is
 * present. */
NVTEShape nvte_tensor_shape(NVTETensor tensor);
size_t nvte_tensor_ndims(NVTETensor tensor);
size_t nvte_tensor_size(NVTETensor tensor, size_t dim);
size_t nvte_tensor_numel(NVTETensor tensor);
size_t nvte_tensor_size_bytes(NVTETensor tensor);
NVTEDType nvte_tensor_type(NVTETensor tensor);
size_t nvte_tensor_element_size(NVTETensor tensor);
size_t nvte_tensor_element_size_bits(NVTETensor tensor);

/* As stored. The scale_inv is the rowwise one. */
NVTEScalingMode nvte_tensor_scaling_mode(NVTETensor tensor);
void* nvte_tensor_data(NVTETensor tensor);
void* nvte_tensor_columnwise_data(NVTETensor tensor);
NVTEShape nvte_tensor_columnwise_shape(NVTETensor tensor);
float* nvte_tensor_amax(NVTETensor tensor);
float* nvte_tensor_scale(NVTETensor tensor);
float* nvte_tensor_scale_inv(NVTETensor tensor);
NVTEShape nvte_tensor_scale_inv_shape(NVTETensor tensor);

/* Zeroes the rowwise data and the amax. */
void nvte_zero_tensor(NVTETensor tensor, cudaStream_t stream);
void nvte_memset(void* pointer, int value, size_t bytes, cudaStream_t stream);

/* The setter and getter work as the _v2 functions of tensors do. */
NVTEQuantizationConfig nvte_create_quantization_config(void);
void nvte_destroy_quantization_config(NVTEQuantizationConfig config);
void nvte_set_quantization_config_attribute(NVTEQuantizationConfig config,
                                            NVTEQuantizationConfigAttribute attribute, const void* buffer,
                                            size_t bytes);
void nvte_get_quantization_config_attribute(NVTEQuantizationConfig config,
                                            NVTEQuantizationConfigAttribute attribute, void* buffer,
                                            size_t bytes, size_t* written);

/* 1 if the current GPU multiplies FP8 matrices in any layout, so that they need no transpose. */
int nvte_is_non_tn_fp8_gemm_supported(void);

#ifdef __cplusplus
}

#include "detail/wrappers.hpp"
#endif
