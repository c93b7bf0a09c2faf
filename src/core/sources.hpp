// What every layer needs to know about a source and its output.
#pragma once

#include <algorithm>
#include <span>
#include <variant>

#include "fuse8/source.hpp"
#include "numerics/scale_layout.hpp"

namespace fuse8 {

// The matrix that gives a source its rows, dtype and device.
inline const ConstView& leading_view(const Source& source) {
  return std::visit(
      [](const auto& s) -> const ConstView& {
        if constexpr (requires { s.x; }) {
          return s.x;
        } else if constexpr (requires { s.a; }) {
          return s.a;
        } else if constexpr (requires { s.dq; }) {
          return s.dq;
        } else {
          return s.data;
        }
      },
      source);
}

inline numerics::Extent extent_of(const Source& source) {
  const ConstView& view = leading_view(source);
  if (const auto* packed = std::get_if<RotaryGrad>(&source)) return {view.rows, packed->heads.cols()};
  return {view.rows, std::holds_alternative<GatedGrad>(source) ? 2 * view.cols : view.cols};
}

inline bool has_data(const Output& out) { return out.rowwise.present() || out.columnwise.present(); }

// The output that gives a list its dtype. One with only an amax, or of 0 x 0, has none to give.
inline const Output& leading_output(std::span<const Output> outputs) {
  const auto found = std::ranges::find_if(outputs, has_data);
  return found != outputs.end() ? *found : outputs.front();
}

// The dtype whose largest value replaces a block scale that overflows.
inline DType scale_cap_dtype(const Source& source) {
  const DType dtype = leading_view(source).dtype;
  return is_fp8(dtype) ? DType::F32 : dtype;
}

// MXFP8 quantizes an activation's result as if it had been stored in the input's dtype. Column sums still
// take the unrounded values. F32 means no rounding.
inline DType intermediate_dtype(const Source& source, Scaling scaling) {
  const bool activation = std::visit(
      [](const auto& s) {
        return requires { s.f; };
      },
      source);
  return activation && numerics::is_mx(scaling) ? leading_view(source).dtype : DType::F32;
}

}  // namespace fuse8
