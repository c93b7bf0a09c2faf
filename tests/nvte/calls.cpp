#include "calls.hpp"

#include <limits>
#include <utility>

#include "transformer_engine/activation.h"
#include "transformer_engine/cast.h"
#include "transformer_engine/cast_transpose_noop.h"
#include "transformer_engine/recipe.h"
#include "transformer_engine/transpose.h"

namespace nvte_test {
namespace {

template <class Function>
struct Named {
  const char* name;
  Function* function;
};
#define FUSE8_NAMED(function) \
  { #function, function }

using TwoTensors = Named<decltype(nvte_gelu)>;
using ThreeTensors = Named<decltype(nvte_dgelu)>;

constexpr TwoTensors kElementwise[] = {FUSE8_NAMED(nvte_quantize), FUSE8_NAMED(nvte_cast_transpose),
                                       FUSE8_NAMED(nvte_gelu),     FUSE8_NAMED(nvte_silu),
                                       FUSE8_NAMED(nvte_relu),     FUSE8_NAMED(nvte_qgelu),
                                       FUSE8_NAMED(nvte_srelu)};
constexpr ThreeTensors kGradients[] = {FUSE8_NAMED(nvte_dgelu), FUSE8_NAMED(nvte_dsilu),
                                       FUSE8_NAMED(nvte_drelu), FUSE8_NAMED(nvte_dqgelu),
                                       FUSE8_NAMED(nvte_dsrelu)};
constexpr TwoTensors kGates[] = {FUSE8_NAMED(nvte_geglu),  FUSE8_NAMED(nvte_swiglu), FUSE8_NAMED(nvte_reglu),
                                 FUSE8_NAMED(nvte_qgeglu), FUSE8_NAMED(nvte_sreglu), FUSE8_NAMED(nvte_glu)};
constexpr ThreeTensors kGateGradients[] = {FUSE8_NAMED(nvte_dgeglu),
                                           FUSE8_NAMED(nvte_dswiglu),
                                           FUSE8_NAMED(nvte_dreglu),
                                           FUSE8_NAMED(nvte_dqgeglu),
                                           FUSE8_NAMED(nvte_dsreglu),
                                           FUSE8_NAMED(nvte_dglu),
                                           FUSE8_NAMED(nvte_dgeglu_cast_transpose),
                                           FUSE8_NAMED(nvte_dswiglu_cast_transpose),
                                           FUSE8_NAMED(nvte_dreglu_cast_transpose),
                                           FUSE8_NAMED(nvte_dqgeglu_cast_transpose),
                                           FUSE8_NAMED(nvte_dsreglu_cast_transpose)};
constexpr Named<decltype(nvte_quantize_dbias)> kSummingCasts[] = {FUSE8_NAMED(nvte_quantize_dbias),
                                                                  FUSE8_NAMED(nvte_cast_transpose_dbias)};
constexpr Named<decltype(nvte_quantize_dbias_dgelu)> kSummingGradients[] = {
    FUSE8_NAMED(nvte_quantize_dbias_dgelu),        FUSE8_NAMED(nvte_quantize_dbias_dsilu),
    FUSE8_NAMED(nvte_quantize_dbias_drelu),        FUSE8_NAMED(nvte_quantize_dbias_dqgelu),
    FUSE8_NAMED(nvte_quantize_dbias_dsrelu),       FUSE8_NAMED(nvte_cast_transpose_dbias_dgelu),
    FUSE8_NAMED(nvte_cast_transpose_dbias_dsilu),  FUSE8_NAMED(nvte_cast_transpose_dbias_drelu),
    FUSE8_NAMED(nvte_cast_transpose_dbias_dqgelu), FUSE8_NAMED(nvte_cast_transpose_dbias_dsrelu)};

constexpr DType kF32 = DType::kFloat32;
constexpr DType kHighPrecision[] = {kF32, DType::kFloat16, DType::kBFloat16};
constexpr DType kFp8[] = {DType::kFloat8E4M3, DType::kFloat8E5M2};

// One call's shapes and formats, and the steps that add its arguments in order.
struct Builder {
  Argument& add(const char* name, Use use, TestTensor tensor) {
    NVTETensor handle = tensor;
    call.arguments.push_back({name, use, std::move(tensor), handle});
    Argument& added = call.arguments.back();
    for (int index = kNVTERowwiseData; index <= kNVTEColumnwiseAmax; ++index) {
      const auto param = static_cast<NVTETensorParam>(index);
      if (added.tensor.wrapper.get_parameter(param).data_ptr != nullptr) added.buffers.push_back(param);
    }
    return added;
  }

  Argument& input(const char* name, const Dims& dims, DType type) {
    Values contents(transformer_engine::SimpleTensor(nullptr, dims, type).numel());
    for (double& value : contents) value = static_cast<double>(dice.between(1, 32)) / 16;
    return add(name, Use::Input, factory.plain(dims, type, contents));
  }

  Argument& plain_output(const char* name, const Dims& dims, DType type) {
    return add(name, Use::Output, factory.plain(dims, type));
  }

  Argument& output(const Dims& dims) {
    return add("output", Use::Output, factory.output(dims, mode, directions, output_dtype));
  }

  // A flag with a null pointer is no flag.
  void flag(bool optional) {
    Argument& added = add("noop", Use::Flag, factory.plain({1}, kF32, {0}));
    added.tolerated = {Fault::NullPointer, Fault::Mode};
    if (optional) added.tolerated.push_back(Fault::NullHandle);
  }

  // The last step, as it makes the query.
  Argument& workspace() {
    Argument& added = add("workspace", Use::Workspace, TestTensor(factory.device));
    call.run(call);
    added.tensor.allocate(kNVTERowwiseData, added.tensor.wrapper.dtype(),
                          dims_of(added.tensor.wrapper.shape()));
    added.buffers = {kNVTERowwiseData};
    added.tolerated = {Fault::Rank, Fault::Extent, Fault::Mode};
    return added;
  }

  // With a null pointer the call would be another query.
  void dbias_and_workspace() {
    plain_output("dbias", {cols}, weights);
    workspace().tolerated.push_back(Fault::NullPointer);
  }

  void bind(const char* function, std::function<void(const Call&)> run) {
    call.function = function;
    call.run = std::move(run);
  }
  void bind(TwoTensors f) {
    bind(f.name, [f](const Call& c) { f.function(c[0], c[1], nullptr); });
  }
  void bind(ThreeTensors f) {
    bind(f.name, [f](const Call& c) { f.function(c[0], c[1], c[2], nullptr); });
  }

  // For a call whose last argument is the flag, which reaches it inside a config.
  void bind_with_config(const char* function, void (*run)(const Call&, NVTEQuantizationConfig)) {
    flag(true);
    call.options = {"config"};
    bind(function, [run](const Call& c) {
      QuantizationConfigWrapper config;
      config.set_noop_tensor(c.arguments.back().handle);
      NVTEQuantizationConfig destroyed = nvte_create_quantization_config();
      nvte_destroy_quantization_config(destroyed);
      run(c, c.bad_option == "config" ? destroyed : static_cast<NVTEQuantizationConfig>(config));
    });
  }

  [[nodiscard]] Dims matrix() const { return {rows, cols}; }

  Dice& dice;
  const NvteTest& factory;
  std::size_t rows = 3 + dice.below(dice.one_in(8) ? 140 : 20);
  std::size_t cols = 3 + dice.below(dice.one_in(8) ? 140 : 40);
  DType dtype = dice.pick(kHighPrecision);
  DType weights = dice.pick(kHighPrecision);
  DType fp8 = dice.pick(kFp8);
  NVTEScalingMode mode = dice.pick(kModes);
  Directions directions = dice.pick({Directions::Rowwise, Directions::Columnwise, Directions::Both});
  DType output_dtype = mode == kPerTensor && dice.one_in(3) ? dtype : fp8;
  Call call{};
};

void elementwise(Builder& b) {
  b.input("input", b.matrix(), b.dtype);
  b.output(b.matrix());
  b.bind(b.dice.pick(kElementwise));
}

void flagged_cast(Builder& b) {
  b.input("input", b.matrix(), b.dtype);
  b.output(b.matrix());
  if (b.dice.one_in(3)) {
    b.bind_with_config("nvte_quantize_v2", [](const Call& c, NVTEQuantizationConfig config) {
      nvte_quantize_v2(c[0], c[1], config, nullptr);
    });
  } else if (b.dice.one_in(2)) {
    b.flag(true);
    b.bind("nvte_quantize_noop", [](const Call& c) { nvte_quantize_noop(c[0], c[1], c[2], nullptr); });
  } else {
    b.flag(false);
    b.bind("nvte_cast_transpose_with_noop",
           [](const Call& c) { nvte_cast_transpose_with_noop(c[0], c[2], c[1], nullptr); });
  }
}

void gradient(Builder& b) {
  b.input("grad", b.matrix(), b.dtype);
  b.input("input", b.matrix(), b.dtype);
  b.output(b.matrix());
  b.bind(b.dice.pick(kGradients));
}

void gate(Builder& b) {
  b.input("input", {b.rows, 2 * b.cols}, b.dtype);
  b.output(b.matrix());
  b.bind(b.dice.pick(kGates));
}

void gate_gradient(Builder& b) {
  b.input("grad", b.matrix(), b.dtype);
  b.input("input", {b.rows, 2 * b.cols}, b.dtype);
  b.output({b.rows, 2 * b.cols});
  b.bind(b.dice.pick(kGateGradients));
}

void summing_cast(Builder& b) {
  b.input("input", b.matrix(), b.dtype);
  if (b.dice.one_in(3)) {
    const auto f = b.dice.pick(kSummingCasts);
    b.bind(f.name, [f](const Call& c) { f.function(c[0], c[1], c[2], c[3], nullptr); });
  } else {
    b.input("act_input", b.matrix(), b.dtype);
    const auto f = b.dice.pick(kSummingGradients);
    b.bind(f.name, [f](const Call& c) { f.function(c[0], c[1], c[2], c[3], c[4], nullptr); });
  }
  b.output(b.matrix());
  b.dbias_and_workspace();
}

void many(Builder& b) {
  for (const std::size_t rows : {b.rows, b.rows + 5}) {
    b.input("input", {rows, b.cols}, b.dtype);
    b.output({rows, b.cols});
  }
  b.call.options = {"inputs", "outputs"};
  b.bind("nvte_multi_cast_transpose", [](const Call& c) {
    const NVTETensor inputs[] = {c[0], c[2]};
    NVTETensor outputs[] = {c[1], c[3]};
    nvte_multi_cast_transpose(2, c.bad_option == "inputs" ? nullptr : inputs,
                              c.bad_option == "outputs" ? nullptr : outputs, nullptr);
  });
}

// It reads one direction, and neither the scale nor the amax.
void uncast(Builder& b) {
  const Directions one = b.directions == Directions::Both ? Directions::Rowwise : b.directions;
  Argument& stored = b.add("input", Use::Input, b.factory.output(b.matrix(), b.mode, one, b.fp8));
  stored.buffers = {stored.buffers.front(), stored.buffers.back()};
  b.plain_output("output", b.matrix(), b.dtype);
  b.bind("nvte_dequantize", [](const Call& c) { nvte_dequantize(c[0], c[1], nullptr); });
}

// It moves bits, so the scaling modes mean nothing to it.
void plain_transpose(Builder& b) {
  b.input("input", b.matrix(), b.output_dtype).tolerated = {Fault::Mode};
  b.plain_output("output", {b.cols, b.rows}, b.output_dtype).tolerated = {Fault::Mode};
  if (b.dice.one_in(2)) {
    b.bind("nvte_transpose", [](const Call& c) { nvte_transpose(c[0], c[1], nullptr); });
  } else {
    b.flag(false);
    b.bind("nvte_transpose_with_noop",
           [](const Call& c) { nvte_transpose_with_noop(c[0], c[2], c[1], nullptr); });
  }
}

void summing_transpose(Builder& b) {
  b.input("input", b.matrix(), b.fp8);
  b.plain_output("output", {b.cols, b.rows}, b.fp8).tensor.allocate(kNVTERowwiseScaleInv, kF32, {1}, {0.5});
  b.bind("nvte_fp8_transpose_dbias",
         [](const Call& c) { nvte_fp8_transpose_dbias(c[0], c[1], c[2], c[3], nullptr); });
  b.dbias_and_workspace();
}

void swapped_dims(Builder& b) {
  b.input("input", {3, b.rows, b.cols}, b.output_dtype);
  b.plain_output("output", {b.rows, 3, b.cols}, b.output_dtype);
  b.bind("nvte_swap_first_dims", [](const Call& c) { nvte_swap_first_dims(c[0], c[1], nullptr); });
}

int sm_budget(const Call& c) { return c.bad_option == "multiprocessorCount" ? -1 : 8; }
float epsilon(const Call& c) { return c.bad_option == "epsilon" ? -1.0F : 1e-5F; }

void norm_forward(Builder& b) {
  b.input("x", b.matrix(), b.dtype);
  b.input("gamma", {b.cols}, b.weights);
  Argument& z = b.output(b.matrix());
  if (b.mode == NVTE_MXFP8_1D_SCALING) {
    // Here a null pointer switches the columnwise data off, and cuDNN may have sized the workspace.
    if (b.directions == Directions::Both) z.tolerated = {Fault::NullPointer};
    b.call.needs_whole_workspace = false;
  }
  b.plain_output("rsigma", {b.rows}, kF32);
  b.call.options = {"epsilon", "multiprocessorCount"};
  if (b.dice.one_in(2)) {
    b.input("beta", {b.cols}, b.weights);
    b.plain_output("mu", {b.rows}, kF32);
    b.bind("nvte_layernorm_fwd", [](const Call& c) {
      nvte_layernorm_fwd(c[0], c[1], c[4], epsilon(c), c[2], c[5], c[3], c[6], sm_budget(c), false, nullptr);
    });
  } else {
    b.bind("nvte_rmsnorm_fwd", [](const Call& c) {
      nvte_rmsnorm_fwd(c[0], c[1], epsilon(c), c[2], c[3], c[4], sm_budget(c), true, nullptr);
    });
  }
  b.workspace();
}

void norm_backward(Builder& b) {
  b.input("dz", b.matrix(), b.dtype);
  b.input("x", b.matrix(), b.dtype);
  b.input("rsigma", {b.rows}, kF32);
  b.input("gamma", {b.cols}, b.weights);
  b.plain_output("dx", b.matrix(), b.dtype);
  b.plain_output("dgamma", {b.cols}, b.weights);
  const bool layer = b.dice.one_in(2);
  const bool add = b.dice.one_in(2);
  if (layer) {
    b.input("mu", {b.rows}, kF32);
    b.plain_output("dbeta", {b.cols}, b.weights);
  }
  if (add) b.input("add", b.matrix(), b.dtype);
  b.call.options = {"multiprocessorCount"};
  if (layer && add) {
    b.bind("nvte_layernorm_bwd_add", [](const Call& c) {
      nvte_layernorm_bwd_add(c[0], c[1], c[8], c[6], c[2], c[3], c[4], c[5], c[7], c[9], sm_budget(c), false,
                             nullptr);
    });
  } else if (layer) {
    b.bind("nvte_layernorm_bwd", [](const Call& c) {
      nvte_layernorm_bwd(c[0], c[1], c[6], c[2], c[3], c[4], c[5], c[7], c[8], sm_budget(c), true, nullptr);
    });
  } else if (add) {
    b.bind("nvte_rmsnorm_bwd_add", [](const Call& c) {
      nvte_rmsnorm_bwd_add(c[0], c[1], c[6], c[2], c[3], c[4], c[5], c[7], sm_budget(c), false, nullptr);
    });
  } else {
    b.bind("nvte_rmsnorm_bwd", [](const Call& c) {
      nvte_rmsnorm_bwd(c[0], c[1], c[2], c[3], c[4], c[5], c[6], sm_budget(c), true, nullptr);
    });
  }
  b.workspace();
}

// Of this output the two steps of current scaling use only some scalars.
void scalars(Builder& b, std::vector<NVTETensorParam> used) {
  b.add("output", Use::Output, b.factory.output(b.matrix(), kPerTensor, b.directions, b.fp8)).buffers =
      std::move(used);
}

void amax(Builder& b) {
  // Nothing else tells the input's shape.
  b.input("input", b.matrix(), b.dtype).tolerated = {Fault::Rank, Fault::Extent};
  scalars(b, {kNVTEAmax});
  if (b.dice.one_in(2)) {
    b.bind("nvte_compute_amax", [](const Call& c) { nvte_compute_amax(c[0], c[1], nullptr); });
  } else {
    b.bind_with_config("nvte_compute_amax_with_config", [](const Call& c, NVTEQuantizationConfig config) {
      nvte_compute_amax_with_config(c[0], c[1], config, nullptr);
    });
  }
}

void scale(Builder& b) {
  scalars(b, {kNVTEScale, kNVTEAmax});
  b.call.arguments.back().tolerated = {Fault::Overlap};  // It only reads the amax.
  b.bind_with_config("nvte_compute_scale_from_amax", [](const Call& c, NVTEQuantizationConfig config) {
    nvte_compute_scale_from_amax(c[0], config, nullptr);
  });
}

void delayed_update(Builder& b) {
  b.input("history", b.matrix(), kF32);
  b.input("scale", {b.cols}, kF32);
  b.plain_output("new_history", b.matrix(), kF32);
  b.plain_output("new_scale", {b.cols}, kF32);
  for (Argument& argument : b.call.arguments) argument.tolerated = {Fault::Mode};
  b.call.options = {"algo", "null algo", "fp8_dtype", "margin"};
  b.bind("nvte_delayed_scaling_recipe_amax_and_scale_update", [](const Call& c) {
    const char* algo = c.bad_option == "algo" ? "mean" : "max";
    if (c.bad_option == "null algo") algo = nullptr;
    const NVTEDType fp8 = c.bad_option == "fp8_dtype" ? static_cast<NVTEDType>(99) : kNVTEFloat8E4M3;
    const float margin = c.bad_option == "margin" ? std::numeric_limits<float>::quiet_NaN() : 0.0F;
    nvte_delayed_scaling_recipe_amax_and_scale_update(c[0], c[1], c[2], c[3], algo, fp8, margin, nullptr);
  });
}

using Recipe = void (*)(Builder&);
constexpr Recipe kRecipes[] = {elementwise,       flagged_cast, gradient,     gate,          gate_gradient,
                               summing_cast,      summing_cast, many,         uncast,        plain_transpose,
                               summing_transpose, swapped_dims, norm_forward, norm_forward,  norm_backward,
                               norm_backward,     amax,         scale,        delayed_update};

}  // namespace

Call draw_call(Dice& dice, const NvteTest& factory) {
  Builder builder{dice, factory};
  dice.pick(kRecipes)(builder);
  return std::move(builder.call);
}

}  // namespace nvte_test
