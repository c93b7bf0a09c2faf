// Non-owning views of row-major matrices.
#pragma once

#include <cstdint>
#include <type_traits>

namespace fuse8 {

/// `Byte` is opaque data, which only the operations of transpose.hpp take. `I64` is for labels.
enum class DType : std::uint8_t { F32, F16, BF16, E4M3, E5M2, Byte, I64 };

/// Bytes per element.
constexpr int size_of(DType dtype) {
  return dtype == DType::F32                           ? 4
         : dtype == DType::F16 || dtype == DType::BF16 ? 2
         : dtype == DType::I64                         ? 8
                                                       : 1;
}
constexpr bool is_fp8(DType dtype) { return dtype == DType::E4M3 || dtype == DType::E5M2; }
constexpr bool is_high_precision(DType dtype) {
  return dtype == DType::F32 || dtype == DType::F16 || dtype == DType::BF16;
}

/// Where memory lives, and so where an operation on it runs. The default is the CPU.
class Device {
 public:
  constexpr Device() = default;
  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {true, index}; }

  [[nodiscard]] constexpr bool is_cuda() const { return cuda_; }
  /// The CUDA ordinal; 0 for the CPU.
  [[nodiscard]] constexpr int index() const { return index_; }
  friend constexpr bool operator==(Device, Device) = default;

 private:
  constexpr Device(bool cuda, int index) : cuda_(cuda), index_(index) {}
  bool cuda_ = false;
  int index_ = 0;
};

/// A matrix whose rows are contiguous and `row_stride` elements apart. A vector is one row.
/// `data` needs only the alignment of one element, and may be null when there are no elements.
/// A default-constructed view stands for an argument that is left out.
template <class Void>
struct BasicView {
  Void* data = nullptr;
  DType dtype = DType::F32;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t row_stride = 0;
  Device device{};

  constexpr BasicView() = default;

  /// A dense matrix.
  constexpr BasicView(Void* pointer, DType type, std::int64_t row_count, std::int64_t col_count, Device where)
      : data(pointer), dtype(type), rows(row_count), cols(col_count), row_stride(col_count), device(where) {}

  /// A writable view converts to a read-only one.
  template <class Other, class = std::enable_if_t<std::is_convertible_v<Other*, Void*>>>
  constexpr BasicView(const BasicView<Other>& other)  // NOLINT(google-explicit-constructor)
      : data(other.data),
        dtype(other.dtype),
        rows(other.rows),
        cols(other.cols),
        row_stride(other.row_stride),
        device(other.device) {}

  /// False for an argument that is left out. A 0 x 128 matrix is present.
  [[nodiscard]] constexpr bool present() const { return data != nullptr || rows != 0 || cols != 0; }

  /// The same matrix with rows `stride` elements apart. An input may have stride 0, to repeat one row.
  [[nodiscard]] constexpr BasicView with_stride(std::int64_t stride) const {
    BasicView view = *this;
    view.row_stride = stride;
    return view;
  }

  /// Columns [first, first + count), such as one half of a packed gate.
  [[nodiscard]] BasicView columns(std::int64_t first, std::int64_t count) const {
    using Char = std::conditional_t<std::is_const_v<Void>, const char, char>;
    BasicView view = *this;
    view.data = data == nullptr ? nullptr : static_cast<Char*>(data) + first * size_of(dtype);
    view.cols = count;
    return view;
  }
};

using View = BasicView<void>;
using ConstView = BasicView<const void>;

}  // namespace fuse8
