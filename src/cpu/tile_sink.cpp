#include "cpu/tile_sink.hpp"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <initializer_list>
#include <variant>

#include "core/sources.hpp"
#include "numerics/scale_layout.hpp"
#include "numerics/scales.hpp"

namespace fuse8::cpu {
namespace {

void round_values(const Tile& tile, DType dtype) {
  if (dtype == DType::F32) return;
  alignas(64) std::uint16_t codes[kLongestRun];
  for_each_run(tile.rows * tile.cols, [&](Index first, Index count) {
    kernels().narrow(dtype, tile.values + first, 1.0F, codes, count);
    kernels().widen(dtype, codes, tile.values + first, count);
  });
}

}  // namespace

TileSink::TileSink(const Source& source, const Output& out)
    : out_(out),
      dtype_(out.columnwise.present() ? out.columnwise.dtype : out.rowwise.dtype),
      value_rounding_(intermediate_dtype(source, out.scaling)),
      amax_rounding_(std::holds_alternative<Normalized>(source) && !is_fp8(dtype_) ? dtype_ : DType::F32),
      scale_cap_(numerics::largest_finite(scale_cap_dtype(source))),
      amax_(out.scaling == Scaling::FromAmax ? nullptr : out.amax) {
  if (numerics::is_blockwise(out.scaling)) {
    if (out.rowwise.present()) clear_block_scales(out.rowwise_scale_inv);
    if (out.columnwise.present()) clear_block_scales(out.columnwise_scale_inv);
  } else if (is_fp8(dtype_)) {
    start_per_tensor();
  }
}

void TileSink::start_per_tensor() {
  if (out_.scaling == Scaling::FromAmax) {
    scale_ = numerics::scale_from_amax(*out_.amax, dtype_, out_.rule, numerics::kFloatMax);
  } else if (out_.scale != nullptr) {
    scale_ = *out_.scale;
  }
  for (void* scale_inv : {out_.rowwise_scale_inv.data, out_.columnwise_scale_inv.data}) {
    if (scale_inv != nullptr) *static_cast<float*>(scale_inv) = 1.0F / scale_;
  }
}

// Scales are at most 1/32 of the data, so clearing them all costs little, and it suits every layout.
void TileSink::clear_block_scales(const Scales& scales) const {
  const Index bytes = scales.rows * scales.cols * (numerics::is_mx(out_.scaling) ? 1 : size_of(DType::F32));
  if (scales.data != nullptr) std::memset(scales.data, 0, static_cast<std::size_t>(bytes));
}

bool TileSink::takes_strips(const Output& out) {
  return !out.columnwise.present() && !numerics::is_square(out.scaling);
}

float TileSink::store(const Tile& tile) const {
  const float amax =
      amax_ != nullptr ? kernels().largest_magnitude(tile.values, tile.rows * tile.cols) : 0.0F;
  round_values(tile, value_rounding_);

  // Under the other scalings both directions hold the same codes, which are then made only once.
  const bool scaled_apart = numerics::is_blockwise(out_.scaling) && !numerics::is_square(out_.scaling);
  const bool rowwise = out_.rowwise.present();
  const bool columnwise = out_.columnwise.present();
  if (rowwise && (scaled_apart || !columnwise)) encode(tile, window(out_.rowwise, tile));
  if (!columnwise) return amax;

  StagedTile staged(dtype_, tile);
  if (scaled_apart) {
    encode_columns(tile, staged.view());
  } else {
    encode(tile, staged.view());
    if (rowwise) staged.copy_to(out_.rowwise);
  }
  if (numerics::is_mx(out_.scaling)) {
    staged.copy_to(out_.columnwise);
  } else {
    staged.transpose_to(out_.columnwise);
  }
  return amax;
}

// Rounding is monotonic, so the rounded amax is the amax of the rounded values.
void TileSink::merge_amax(float amax) const {
  if (amax_ != nullptr) *amax_ = numerics::merge_amax(*amax_, numerics::round_to(amax_rounding_, amax));
}

TileSink::BlockScale TileSink::block_scale(float amax) const {
  if (!numerics::is_mx(out_.scaling))
    return {numerics::scale_from_amax(amax, dtype_, out_.rule, scale_cap_), 0};
  const std::uint32_t code = numerics::e8m0_from_amax(amax, dtype_, out_.rule);
  return {numerics::e8m0_multiplier(code), static_cast<std::uint8_t>(code)};
}

void TileSink::store_scale(Direction direction, Index line, Index block, BlockScale scale) const {
  const Scales& scales = direction == Direction::Rowwise ? out_.rowwise_scale_inv : out_.columnwise_scale_inv;
  const bool mx = numerics::is_mx(out_.scaling);
  const numerics::ScaleLayout layout{out_.scaling, direction, mx && out_.swizzled};
  const Index offset = layout.offset({scales.rows, scales.cols}, line, block);
  if (mx) {
    static_cast<std::uint8_t*>(scales.data)[offset] = scale.e8m0;
  } else {
    static_cast<float*>(scales.data)[offset] = 1.0F / scale.multiplier;
  }
}

void TileSink::encode(const Tile& tile, const View& codes) const {
  if (numerics::is_blockwise(out_.scaling)) {
    encode_blocks(tile, codes);
  } else {
    for (Index i = 0; i < tile.rows; ++i) store_run(codes, i, 0, tile.cols, tile.line(i), scale_);
  }
}

// Blocks that are one row high, or square. A square block's scale goes to every line that crosses it.
void TileSink::encode_blocks(const Tile& tile, const View& codes) const {
  const bool square = numerics::is_square(out_.scaling);
  const Index length = numerics::block_length(out_.scaling);
  const Index height = square ? length : 1;
  const Index first_block = tile.col / length;
  for (Index top = 0; top < tile.rows; top += height) {
    const Index bottom = std::min(top + height, tile.rows);
    for (Index left = 0, block = first_block; left < tile.cols; left += length, ++block) {
      const Index count = std::min(length, tile.cols - left);
      float amax = 0.0F;
      for (Index i = top; i < bottom; ++i) {
        amax = std::max(amax, kernels().largest_magnitude(tile.line(i) + left, count));
      }
      const BlockScale scale = block_scale(amax);
      for (Index i = top; i < bottom; ++i) {
        store_run(codes, i, left, count, tile.line(i) + left, scale.multiplier);
        if (out_.rowwise.present()) store_scale(Direction::Rowwise, tile.row + i, block, scale);
      }
      if (square && out_.columnwise.present()) {
        const Index block_down = (tile.row + top) / length;
        for (Index j = left; j < left + count; ++j)
          store_scale(Direction::Columnwise, tile.col + j, block_down, scale);
      }
    }
  }
}

// Blocks that are one column wide, a whole band of them at a time so that the loops run along rows.
// It scales the tile's values in place.
void TileSink::encode_columns(const Tile& tile, const View& codes) const {
  const Index length = numerics::block_length(out_.scaling);
  for (Index top = 0, block = tile.row / length; top < tile.rows; top += length, ++block) {
    const Index bottom = std::min(top + length, tile.rows);
    alignas(64) float maxima[kTile] = {};
    for (Index i = top; i < bottom; ++i) kernels().raise_maxima(maxima, tile.line(i), tile.cols);
    alignas(64) float multipliers[kTile] = {};
    for (Index j = 0; j < tile.cols; ++j) {
      const BlockScale scale = block_scale(maxima[j]);
      multipliers[j] = scale.multiplier;
      store_scale(Direction::Columnwise, tile.col + j, block, scale);
    }
    for (Index i = top; i < bottom; ++i) {
      kernels().multiply(tile.line(i), multipliers, tile.cols);
      store_run(codes, i, 0, tile.cols, tile.line(i));
    }
  }
}

}  // namespace fuse8::cpu
