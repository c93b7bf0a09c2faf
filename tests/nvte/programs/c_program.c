/* Uses the library from C11, on host memory. It succeeds if the one error that it provokes is the only one.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <transformer_engine/activation.h>
#include <transformer_engine/cast.h>
#include <transformer_engine/cast_transpose_noop.h>
#include <transformer_engine/normalization.h>
#include <transformer_engine/recipe.h>
#include <transformer_engine/transformer_engine.h>
#include <transformer_engine/transpose.h>

_Static_assert(sizeof(NVTEBasicTensor) == 144 && sizeof(NVTETensorPack) == 88, "C has the layouts of C++");

static int errors = 0;

static void count_error(const char* message) {
  ++errors;
  printf("error: %s\n", message);
}

static void attach(NVTETensor tensor, NVTETensorParam param, void* data, NVTEDType dtype, NVTEShape shape) {
  const NVTEBasicTensor buffer = {data, dtype, shape};
  nvte_set_tensor_param_v2(tensor, param, &buffer, sizeof(buffer));
}

static const NVTEShape kOne = {{1}, 1};

static bool cast_transpose(void) {
  const NVTEShape square = {{2, 2}, 2};
  float values[] = {1, 2, -4, 0.5F};
  uint8_t rowwise[4] = {0};
  uint8_t columnwise[4] = {0};
  float scale_inv = 0;
  NVTETensor x = nvte_create_tensor(NVTE_DELAYED_TENSOR_SCALING);
  NVTETensor q = nvte_create_tensor(NVTE_DELAYED_TENSOR_SCALING);
  attach(x, kNVTERowwiseData, values, kNVTEFloat32, square);
  attach(q, kNVTERowwiseData, rowwise, kNVTEFloat8E4M3, square);
  attach(q, kNVTEColumnwiseData, columnwise, kNVTEFloat8E4M3, square);
  attach(q, kNVTERowwiseScaleInv, &scale_inv, kNVTEFloat32, kOne);
  attach(q, kNVTEColumnwiseScaleInv, &scale_inv, kNVTEFloat32, kOne);
  nvte_cast_transpose(x, q, NULL);
  nvte_transpose(x, NULL, NULL);
  nvte_destroy_tensor(x);
  nvte_destroy_tensor(q);
  return memcmp(rowwise, "\x38\x40\xC8\x30", 4) == 0 && memcmp(columnwise, "\x38\xC8\x40\x30", 4) == 0 &&
         scale_inv == 1;
}

/* RMSNorm of [1] is gamma + 1, which shows whether the switches had it rounded to BF16. */
static float gamma_plus_one(void) {
  const NVTEShape matrix = {{1, 1}, 2};
  float x = 1;
  uint16_t gamma = 0x3D81; /* 2^-4 + 2^-11 */
  float z = 0;
  float rsigma = 0;
  NVTETensor t[5];
  nvte_create_tensors(NVTE_DELAYED_TENSOR_SCALING, t, 5);
  attach(t[0], kNVTERowwiseData, &x, kNVTEFloat32, matrix);
  attach(t[1], kNVTERowwiseData, &gamma, kNVTEBFloat16, kOne);
  attach(t[2], kNVTERowwiseData, &z, kNVTEFloat32, matrix);
  attach(t[3], kNVTERowwiseData, &rsigma, kNVTEFloat32, kOne);
  nvte_rmsnorm_fwd(t[0], t[1], 0, t[2], t[3], t[4], 0, true, NULL);
  void* workspace = malloc(nvte_tensor_size_bytes(t[4]));
  attach(t[4], kNVTERowwiseData, workspace, nvte_tensor_type(t[4]), nvte_tensor_shape(t[4]));
  nvte_rmsnorm_fwd(t[0], t[1], 0, t[2], t[3], t[4], 0, true, NULL);
  free(workspace);
  nvte_destroy_tensors(t, 5);
  return z;
}

int main(void) {
  fuse8_nvte_set_error_handler(count_error);
  const bool cast_is_right = cast_transpose();
  printf("gamma + 1 = %.4f\n", (double)gamma_plus_one());
  const bool handler_came_back = fuse8_nvte_set_error_handler(NULL) == count_error;
  return cast_is_right && handler_came_back && errors == 1 ? EXIT_SUCCESS : EXIT_FAILURE;
}
