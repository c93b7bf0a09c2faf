/* A cast to FP8 through the nvte ABI, from C. It needs no GPU. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <transformer_engine/cast.h>

static void die(const char* message) {
  fprintf(stderr, "%s\n", message);
  abort();
}

static void attach(NVTETensor tensor, NVTETensorParam param, NVTEBasicTensor buffer) {
  nvte_set_tensor_param_v2(tensor, param, &buffer, sizeof(buffer));
}

int main(void) {
  fuse8_nvte_set_error_handler(die);

  float values[] = {1, 2, -4, 0.5F};
  uint8_t codes[4] = {0};
  float scale_inv = 0;
  NVTETensor x = nvte_create_tensor(NVTE_DELAYED_TENSOR_SCALING);
  NVTETensor q = nvte_create_tensor(NVTE_DELAYED_TENSOR_SCALING);
  attach(x, kNVTERowwiseData, (NVTEBasicTensor){values, kNVTEFloat32, {{2, 2}, 2}});
  attach(q, kNVTERowwiseData, (NVTEBasicTensor){codes, kNVTEFloat8E4M3, {{2, 2}, 2}});
  attach(q, kNVTERowwiseScaleInv, (NVTEBasicTensor){&scale_inv, kNVTEFloat32, {{1}, 1}});
  nvte_quantize(x, q, NULL);
  nvte_destroy_tensor(x);
  nvte_destroy_tensor(q);

  const bool right = memcmp(codes, "\x38\x40\xC8\x30", 4) == 0 && scale_inv == 1;
  printf("codes %02x %02x %02x %02x: %s\n", codes[0], codes[1], codes[2], codes[3], right ? "ok" : "WRONG");
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
