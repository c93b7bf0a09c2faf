#include "nvte/outputs.hpp"

#include "core/fail.hpp"
#include "nvte/buffers.hpp"

namespace fuse8::nvte {
namespace {

bool is_mxfp8(const Operand& tensor) { return tensor.mode() == NVTE_MXFP8_1D_SCALING; }

Scaling scaling_of(const Operand& tensor) {
  constexpr Scaling kByMode[] = {Scaling::PerTensor, Scaling::MXFP8, Scaling::Block1D, Scaling::Block2D};
  if (tensor.mode() < NVTE_DELAYED_TENSOR_SCALING || tensor.mode() > NVTE_BLOCK_SCALING_2D) {
    fail("{} has scaling mode {}; fuse8 serves modes 0 to 3: per tensor, MXFP8, 1 x 128 and 128 x 128",
         tensor.name(), static_cast<int>(tensor.mode()));
  }
  return kByMode[tensor.mode()];
}

NVTETensorParam scale_inv_param(Direction direction) {
  return direction == Direction::Rowwise ? kNVTERowwiseScaleInv : kNVTEColumnwiseScaleInv;
}

// One that is present gets written even if its direction has no data.
Scales single_scale_inv(const Operand& tensor, const View& data, Direction direction) {
  const NVTETensorParam param = scale_inv_param(direction);
  float* pointer = scalar(tensor, param);
  if (pointer == nullptr && data.present()) require_present(tensor, param, tensor.buffer(param));
  return {pointer};
}

Scales block_scale_inv(const Operand& tensor, const View& data, Direction direction) {
  const NVTETensorParam param = scale_inv_param(direction);
  if (!data.present()) return {};
  const NVTEBasicTensor scales = tensor.buffer(param);
  require_present(tensor, param, scales);
  // MXFP8 scales are bytes whatever they are called, and TensorWrapper's constructor calls them Float32.
  const bool bytes = scales.dtype == kNVTEFloat8E8M0 || scales.dtype == kNVTEByte;
  if (scales.shape.ndim != 2 || !(scales.dtype == kNVTEFloat32 || (bytes && is_mxfp8(tensor)))) {
    fail("{}'s {} is {}; scaling mode {} needs {} with 2 dimensions", tensor.name(), buffer_name(param),
         describe(scales), static_cast<int>(tensor.mode()), is_mxfp8(tensor) ? "Float8E8M0" : "Float32");
  }
  return {scales.data_ptr, product(scales.shape, 0, 1, tensor.name()),
          product(scales.shape, 1, 2, tensor.name())};
}

// A query need not describe its scales, so it gets the shapes that the call will have to bring.
Scales assumed_scale_inv(const Operand& tensor, const View& data, Direction direction) {
  const Scaling scaling = scaling_of(tensor);
  if (scaling == Scaling::PerTensor || !data.present()) return {};
  const bool transposed = direction == Direction::Columnwise && !is_mxfp8(tensor);
  const ScaleShape shape =
      scale_shape(scaling, direction, transposed ? data.cols : data.rows, transposed ? data.rows : data.cols);
  return {nullptr, shape.rows, shape.cols};
}

bool holds_fp8(const Output& out) {
  return is_fp8((out.rowwise.present() ? out.rowwise : out.columnwise).dtype);
}

// Gives one direction of MXFP8 data the input's extents, if it has as many elements.
void reshape_mxfp8(const Operand& input, const Operand& tensor, const Call& call, Direction direction,
                   Output& out) {
  const bool rowwise = direction == Direction::Rowwise;
  View& data = rowwise ? out.rowwise : out.columnwise;
  if (!data.present()) return;
  const NVTEBasicTensor declared = rowwise ? tensor.data() : tensor.buffer(kNVTEColumnwiseData);
  if (element_count(declared, tensor.name()) != element_count(input.data(), input.name())) return;
  const View model = raw_matrix(input, call);
  data = View(data.data, data.dtype, model.rows, model.cols, call.device);
  if (call.query) {
    (rowwise ? out.rowwise_scale_inv : out.columnwise_scale_inv) = assumed_scale_inv(tensor, data, direction);
  }
}

}  // namespace

Output stored_data(const Operand& tensor, const Call& call) {
  Output out;
  out.scaling = scaling_of(tensor);
  out.swizzled = is_mxfp8(tensor) && tensor.swizzled();
  if (present(tensor.data())) out.rowwise = as_matrix(tensor.data(), call.device, tensor.name());
  if (const NVTEBasicTensor columnwise = tensor.buffer(kNVTEColumnwiseData); present(columnwise)) {
    // The transpose of [a, b, c] is [c, a, b]. MXFP8 does not transpose.
    out.columnwise = is_mxfp8(tensor) ? as_matrix(columnwise, call.device, tensor.name())
                                      : as_matrix(columnwise, 1, call.device, tensor.name());
  } else if (!out.rowwise.present()) {
    fail("{} has neither rowwise nor columnwise data; it needs one or both", tensor.name());
  }

  if (holds_fp8(out)) {
    const auto read = out.scaling == Scaling::PerTensor ? single_scale_inv : block_scale_inv;
    const auto scale_inv = call.query ? assumed_scale_inv : read;
    out.rowwise_scale_inv = scale_inv(tensor, out.rowwise, Direction::Rowwise);
    out.columnwise_scale_inv = scale_inv(tensor, out.columnwise, Direction::Columnwise);
  } else if (!call.query) {
    require_no_scales(tensor);
  }
  return out;
}

Output destination(const Operand& tensor, const Call& call, const Settings& settings) {
  Output out = stored_data(tensor, call);
  if (call.query) return out;
  if (out.scaling == Scaling::Block1D || out.scaling == Scaling::Block2D) {
    out.rule = settings.rule;
    return out;
  }
  out.amax = scalar(tensor, kNVTEAmax);
  if (out.scaling == Scaling::PerTensor && holds_fp8(out)) out.scale = scalar(tensor, kNVTEScale);
  if (out.scaling == Scaling::MXFP8 && settings.mxfp8_2d) out.scaling = Scaling::MXFP8_2D;
  return out;
}

Output destination_like(const Operand& input, const Operand& tensor, const Call& call,
                        const Settings& settings) {
  // TransformerEngine compares neither the shape of an MXFP8 output nor that of a transpose beside rowwise
  // data. So programs may declare them loosely, and only the sizes have to be right.
  if (!is_mxfp8(tensor)) require_shape_of(input, tensor);
  Output out = destination(tensor, call, settings);
  if (is_mxfp8(tensor)) {
    reshape_mxfp8(input, tensor, call, Direction::Rowwise, out);
    reshape_mxfp8(input, tensor, call, Direction::Columnwise, out);
  }
  if (out.scaling == Scaling::PerTensor && out.rowwise.present() && out.columnwise.present() &&
      element_count(tensor.buffer(kNVTEColumnwiseData), tensor.name()) ==
          element_count(tensor.data(), tensor.name())) {
    out.columnwise =
        View(out.columnwise.data, out.columnwise.dtype, out.rowwise.cols, out.rowwise.rows, call.device);
  }
  return out;
}

}  // namespace fuse8::nvte
