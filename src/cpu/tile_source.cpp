#include "cpu/tile_source.hpp"

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <variant>

#include "numerics/activations.hpp"
#include "numerics/scale_layout.hpp"
#include "numerics/scales.hpp"

namespace fuse8::cpu {
namespace {

// function(x) times each of the factors in turn: the form of every activation and of its gradient.
struct Product {
  ActivationKernel function;
  Activation f;
  const ConstView* x;
  const ConstView* grad = nullptr;
  const ConstView* b = nullptr;
  // What an activation that clamps `b` takes in its place.
  float (*of_b)(float) = numerics::ClampedSwish::factor;

  void evaluate(Index row, Index col, Index count, float* values) const {
    load_run(*x, row, col, count, values);
    function(f, values, count);
    alignas(64) float factors[kLongestRun];
    for (const ConstView* view : {grad, b}) {
      if (view == nullptr) continue;
      load_run(*view, row, col, count, factors);
      if (view == b && numerics::clamps_factor(f)) std::transform(factors, factors + count, factors, of_b);
      kernels().multiply(values, factors, count);
    }
  }
};

void fill(const Product& product, const Tile& tile) {
  for (Index i = 0; i < tile.rows; ++i) product.evaluate(tile.row + i, tile.col, tile.cols, tile.line(i));
}

void fill(const Values& s, const Tile& tile) {
  for (Index i = 0; i < tile.rows; ++i) load_run(s.x, tile.row + i, tile.col, tile.cols, tile.line(i));
}

void fill(const Activated& s, const Tile& tile) {
  fill(Product{kernels().activation_value, s.f, &s.x}, tile);
}

void fill(const ActivationGrad& s, const Tile& tile) {
  fill(Product{kernels().activation_slope, s.f, &s.x, &s.grad}, tile);
}

void fill(const Gated& s, const Tile& tile) {
  fill(Product{kernels().activation_value, s.f, &s.a, nullptr, &s.b}, tile);
}

// A tile may straddle the two halves.
void fill(const GatedGrad& s, const Tile& tile) {
  const Product grad_a{kernels().activation_slope, s.f, &s.a, &s.grad, &s.b};
  const Product grad_b{
      kernels().activation_value,          s.f, &s.a, &s.grad, numerics::clamps_factor(s.f) ? &s.b : nullptr,
      numerics::ClampedSwish::factor_slope};
  const Index half = s.a.cols;
  const Index left = std::clamp<Index>(half - tile.col, 0, tile.cols);
  const Index right = tile.cols - left;
  for (Index i = 0; i < tile.rows; ++i) {
    if (left > 0) grad_a.evaluate(tile.row + i, tile.col, left, tile.line(i));
    if (right > 0) grad_b.evaluate(tile.row + i, tile.col + left - half, right, tile.line(i) + left);
  }
}

void fill(const Normalized& s, const Tile& tile) {
  alignas(64) float gamma[kLongestRun];
  alignas(64) float beta[kLongestRun];
  load_gamma(s.gamma, s.gamma_mode, tile.col, tile.cols, gamma);
  if (s.beta.present()) {
    load_run(s.beta, 0, tile.col, tile.cols, beta);
  } else {
    std::fill_n(beta, tile.cols, 0.0F);
  }
  for (Index i = 0; i < tile.rows; ++i) {
    const Index row = tile.row + i;
    prefetch_below(s.x, row, tile.col, tile.cols);
    kernels().normalize(s.x.dtype, address(s.x, row, tile.col), gamma, beta,
                        load_statistics(s.mu, s.rsigma, row), tile.line(i), tile.cols);
  }
}

float block_scale_inv(const Dequantized& s, Direction direction, Index line, Index block) {
  const bool mx = numerics::is_mx(s.scaling);
  const numerics::ScaleLayout layout{s.scaling, direction, mx && s.swizzled};
  const Index offset = layout.offset({s.scale_inv.rows, s.scale_inv.cols}, line, block);
  return mx ? numerics::e8m0_value(static_cast<const std::uint8_t*>(s.scale_inv.data)[offset])
            : static_cast<const float*>(s.scale_inv.data)[offset];
}

void unscale_along_rows(const Dequantized& s, const Tile& tile) {
  const Index length = numerics::block_length(s.scaling);
  const Index first_block = tile.col / length;
  for (Index i = 0; i < tile.rows; ++i) {
    for (Index j = 0, block = first_block; j < tile.cols; j += length, ++block) {
      const float scale_inv = block_scale_inv(s, Direction::Rowwise, tile.row + i, block);
      kernels().multiply_all(tile.line(i) + j, scale_inv, std::min(length, tile.cols - j));
    }
  }
}

void unscale_along_columns(const Dequantized& s, const Tile& tile) {
  const Index length = numerics::block_length(s.scaling);
  alignas(64) float scale_inv[kLongestRun];
  for (Index i = 0; i < tile.rows;) {
    const Index block = (tile.row + i) / length;
    for (Index j = 0; j < tile.cols; ++j) {
      scale_inv[j] = block_scale_inv(s, Direction::Columnwise, tile.col + j, block);
    }
    const Index end = std::min(tile.rows, (block + 1) * length - tile.row);
    for (; i < end; ++i) kernels().multiply(tile.line(i), scale_inv, tile.cols);
  }
}

void fill(const Dequantized& s, const Tile& tile) {
  fill(Values{s.data}, tile);
  if (numerics::is_mx(s.scaling) && s.direction == Direction::Columnwise) {
    unscale_along_columns(s, tile);
  } else if (numerics::is_blockwise(s.scaling)) {
    unscale_along_rows(s, tile);
  } else if (s.scale_inv.data != nullptr) {
    kernels().multiply_all(tile.values, *static_cast<const float*>(s.scale_inv.data), tile.rows * tile.cols);
  }
}

}  // namespace

void fill_tile(const Source& source, const Tile& tile) {
  std::visit([&](const auto& s) { fill(s, tile); }, source);
}

}  // namespace fuse8::cpu
