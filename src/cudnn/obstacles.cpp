// The calls that cuDNN cannot serve, as far as the arguments alone tell.
#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <limits>

#include "cuda/backend.hpp"
#include "cudnn/backend.hpp"
#include "cudnn/runtime.hpp"
#include "numerics/scale_layout.hpp"

namespace fuse8::cudnn {
namespace {

constexpr int kFirstMxCapability = 100;
constexpr int kMxScaleTile = 128;

const char* extent_obstacle(const ConstView& x) {
  if (x.rows == 0 || x.cols == 0) return "cuDNN needs at least one element";
  // It finds the normalized axis by gamma's extents, which would all be 1.
  if (x.cols == 1) return "cuDNN needs at least two columns";
  if (x.rows > std::numeric_limits<std::int32_t>::max() / x.cols) {
    return "cuDNN needs fewer than 2^31 elements";
  }
  return nullptr;
}

const char* stride_obstacle(std::initializer_list<ConstView> views) {
  const auto dense = [](const ConstView& view) { return view.rows <= 1 || view.row_stride == view.cols; };
  return std::all_of(views.begin(), views.end(), dense) ? nullptr : "cuDNN needs dense rows, with no stride";
}

const char* mxfp8_obstacle(const ConstView& x, const Output& z) {
  if (cuda::compute_capability(x.device) < kFirstMxCapability) {
    return "cuDNN writes MXFP8 only from compute capability 10.0";
  }
  if (z.swizzled) return "cuDNN does not write swizzled scales";
  // Whole tiles leave no padding among the scales, which cuDNN would not zero.
  if (x.rows % kMxScaleTile != 0 || x.cols % kMxScaleTile != 0) {
    return "cuDNN writes MXFP8 only when both extents are multiples of 128";
  }
  return nullptr;
}

bool has_padding(const Scales& scales, Direction direction, const ConstView& x) {
  const numerics::Extent used = numerics::used_scales(Scaling::MXFP8, direction, {x.rows, x.cols});
  return scales.rows != used.rows || scales.cols != used.cols;
}

const char* scale_obstacle(const ConstView& x, const Output& z) {
  if (z.scaling == Scaling::MXFP8) {
    if (z.amax != nullptr) return "cuDNN finds no amax for MXFP8 output";
    if (has_padding(z.rowwise_scale_inv, Direction::Rowwise, x) ||
        (z.columnwise.present() && has_padding(z.columnwise_scale_inv, Direction::Columnwise, x))) {
      return "cuDNN needs scale matrices with no padding";
    }
    if (!is_aligned(z.rowwise_scale_inv.data) || !is_aligned(z.columnwise_scale_inv.data)) {
      return "cuDNN needs scales aligned to 16 bytes";
    }
  } else if (!is_fp8(z.rowwise.dtype)) {
    if (z.amax != nullptr) return "cuDNN finds no amax for F32, F16 or BF16 output";
    if (z.rowwise_scale_inv.data != nullptr || z.columnwise_scale_inv.data != nullptr) {
      return "cuDNN writes no scale_inv for F32, F16 or BF16 output";
    }
  }
  return nullptr;
}

const char* launch_obstacle(std::initializer_list<const void*> pointers, const Context& context) {
  if (context.noop != nullptr) return "cuDNN has no noop flag";
  const bool aligned = std::all_of(pointers.begin(), pointers.end(), is_aligned);
  return aligned ? nullptr : "cuDNN needs pointers aligned to 16 bytes";
}

// `norm_backend` may be given null pointers, which say nothing about aliasing.
bool same_memory(const ConstView& a, const ConstView& b) { return a.data != nullptr && a.data == b.data; }

}  // namespace

// Here and in backward, `mu` tells LayerNorm from RMSNorm.
const char* shape_obstacle(const NormForward& args) {
  const Output& z = args.z;
  if (z.scaling == Scaling::MXFP8) {
    if (const char* obstacle = mxfp8_obstacle(args.x, z)) return obstacle;
  } else if (z.scaling != Scaling::PerTensor) {
    return "cuDNN has only the PerTensor and MXFP8 scalings";
  }
  if (const char* obstacle = extent_obstacle(args.x)) return obstacle;
  if (!z.rowwise.present()) return "cuDNN needs a rowwise output";
  if (args.residual.present()) return "cuDNN does not add a residual";
  if (args.mu.present() && !args.beta.present()) return "cuDNN's LayerNorm needs beta";
  if (args.beta.present() && args.beta.dtype != args.gamma.dtype) return "cuDNN needs beta in gamma's dtype";
  return stride_obstacle({args.x, z.rowwise, z.columnwise});
}

const char* shape_obstacle(const NormBackward& args) {
  if (const char* obstacle = extent_obstacle(args.x)) return obstacle;
  if (args.accumulate) return "cuDNN does not accumulate into dgamma and dbeta";
  if (!args.dgamma.present()) return "cuDNN needs dgamma";
  if (args.mu.present() && !args.dbeta.present()) return "cuDNN's LayerNorm needs dbeta";
  if (args.dgamma.dtype != args.gamma.dtype ||
      (args.dbeta.present() && args.dbeta.dtype != args.gamma.dtype)) {
    return "cuDNN needs dgamma and dbeta in gamma's dtype";
  }
  return stride_obstacle({args.dz, args.x, args.add, args.dx});
}

const char* pointer_obstacle(const NormForward& args, const Context& context) {
  const Output& z = args.z;
  if (same_memory(z.rowwise, args.x)) return "cuDNN does not work in place";
  if (const char* obstacle = scale_obstacle(args.x, z)) return obstacle;
  return launch_obstacle({args.x.data, args.gamma.data, args.beta.data, z.rowwise.data, z.columnwise.data,
                          args.mu.data, args.rsigma.data},
                         context);
}

const char* pointer_obstacle(const NormBackward& args, const Context& context) {
  if (same_memory(args.dx, args.dz) || same_memory(args.dx, args.add)) return "cuDNN does not work in place";
  return launch_obstacle({args.dz.data, args.x.data, args.mu.data, args.rsigma.data, args.gamma.data,
                          args.add.data, args.dx.data, args.dgamma.data, args.dbeta.data},
                         context);
}

}  // namespace fuse8::cudnn
