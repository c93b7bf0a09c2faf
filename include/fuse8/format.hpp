// How FP8 values are stored. `Scaling`, `Output` and `Dequantized` are shorthand over these two types.
#pragma once

#include <cstdint>

#include "fuse8/export.hpp"
#include "fuse8/output.hpp"
#include "fuse8/source.hpp"
#include "fuse8/view.hpp"

namespace fuse8 {

enum class ScaleType : std::uint8_t { F32, E8M0 };

struct Format {
  DType dtype = DType::E4M3;
  /// The elements that share a scale. 0 x 0 is the whole tensor.
  int block_rows = 0;
  int block_cols = 0;
  ScaleType scale_type = ScaleType::F32;
  /// E8M0 scales lie as cuBLASLt reads them.
  bool swizzled = false;
  /// `Columnwise` turns the blocks by a quarter, for data that is scaled along columns but not transposed.
  Direction direction = Direction::Rowwise;

  [[nodiscard]] constexpr bool is_blockwise() const { return block_cols != 0; }
  /// Whether an `Output`'s columnwise data is the rowwise data of the transposed matrix.
  [[nodiscard]] constexpr bool transposes() const { return scale_type == ScaleType::F32; }
  friend constexpr bool operator==(const Format&, const Format&) = default;
};

/// The format in which a scaling stores rowwise data. This is the one list of formats.
constexpr Format format_of(Scaling scaling, DType dtype = DType::E4M3, bool swizzled = false) {
  return scaling == Scaling::Block1D    ? Format{dtype, 1, 128, ScaleType::F32, swizzled}
         : scaling == Scaling::Block2D  ? Format{dtype, 128, 128, ScaleType::F32, swizzled}
         : scaling == Scaling::MXFP8    ? Format{dtype, 1, 32, ScaleType::E8M0, swizzled}
         : scaling == Scaling::MXFP8_2D ? Format{dtype, 32, 32, ScaleType::E8M0, swizzled}
                                        : Format{dtype, 0, 0, ScaleType::F32, swizzled};
}

/// `PerTensor` for one scale. Throws an `ArgumentError` for a format that no scaling has.
FUSE8_API Scaling scaling_of(const Format& format);

/// One matrix of FP8 data with its inverse scales.
struct Quantized {
  Format format{};
  View data{};
  Scales scale_inv{};
};

/// What an output holds in one direction. With one scale for the tensor, either direction's serves.
FUSE8_API Quantized quantized_in(const Output& out, Direction direction);

/// The output that fills either or both. They share a format, apart from its direction.
FUSE8_API Output output_to(const Quantized& rowwise, const Quantized& columnwise = {});

/// The source of the values that it stands for.
FUSE8_API Dequantized values_of(const Quantized& stored);

}  // namespace fuse8
