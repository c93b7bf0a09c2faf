// Tensors as plain structs. Include <transformer_engine/normalization.h>, not this file.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <numeric>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "../transformer_engine.h"

namespace transformer_engine {

/// Up to 15 extents, held in place. It is used like a std::vector<size_t>, and converts to and from one.
class Shape {
  template <class Container>
  using IfIntegers = std::enable_if_t<std::is_integral_v<typename Container::value_type>, bool>;

 public:
  using value_type = size_t;
  using size_type = size_t;
  using iterator = size_t*;
  using const_iterator = const size_t*;

  Shape() = default;
  Shape(std::initializer_list<size_t> extents) { assign(extents.begin(), extents.size()); }
  Shape(const std::vector<size_t>& extents) { assign(extents.data(), extents.size()); }
  Shape(const NVTEShape& shape) : shape_(shape) { require_room(shape.ndim); }

  operator std::vector<size_t>() const { return std::vector<size_t>(begin(), end()); }
  operator NVTEShape() const noexcept { return shape_; }

  static constexpr size_t capacity() noexcept { return std::extent_v<decltype(NVTEShape::data)>; }
  size_t size() const noexcept { return shape_.ndim; }
  bool empty() const noexcept { return size() == 0; }

  size_t* data() noexcept { return shape_.data; }
  iterator begin() noexcept { return data(); }
  iterator end() noexcept { return data() + size(); }
  size_t& operator[](size_t dim) noexcept { return shape_.data[dim]; }
  size_t& at(size_t dim) { return shape_.data[checked(dim)]; }
  size_t& front() { return at(0); }
  size_t& back() { return at(size() - 1); }

  const size_t* data() const noexcept { return shape_.data; }
  const_iterator begin() const noexcept { return data(); }
  const_iterator end() const noexcept { return data() + size(); }
  const size_t& operator[](size_t dim) const noexcept { return shape_.data[dim]; }
  const size_t& at(size_t dim) const { return shape_.data[checked(dim)]; }
  const size_t& front() const { return at(0); }
  const size_t& back() const { return at(size() - 1); }

  void clear() noexcept { shape_.ndim = 0; }
  void push_back(size_t extent) { resize(size() + 1, extent); }
  void resize(size_t ndim, size_t extent = 0) {
    require_room(ndim);
    for (size_t dim = size(); dim < ndim; ++dim) shape_.data[dim] = extent;
    shape_.ndim = ndim;
  }

  template <class Container, IfIntegers<Container> = true>
  bool operator==(const Container& other) const {
    return std::equal(begin(), end(), other.begin(), other.end(),
                      [](size_t mine, auto theirs) { return mine == static_cast<size_t>(theirs); });
  }
  template <class Container, IfIntegers<Container> = true>
  bool operator!=(const Container& other) const {
    return !operator==(other);
  }

 private:
  static void require_room(size_t ndim) {
    if (ndim > capacity()) {
      throw std::runtime_error("the shape has " + std::to_string(ndim) + " dimensions; at most 15 fit");
    }
  }

  size_t checked(size_t dim) const {
    if (dim >= size()) {
      throw std::out_of_range("no dimension " + std::to_string(dim) + " in a shape of rank " +
                              std::to_string(size()));
    }
    return dim;
  }

  void assign(const size_t* extents, size_t ndim) {
    require_room(ndim);
    std::copy_n(extents, ndim, shape_.data);
    shape_.ndim = ndim;
  }

  NVTEShape shape_{};
};

// C++17 does not try a comparison the other way round.
template <class Integer>
bool operator==(const std::vector<Integer>& left, const Shape& right) {
  return right.operator==(left);
}
template <class Integer>
bool operator!=(const std::vector<Integer>& left, const Shape& right) {
  return right.operator!=(left);
}

namespace detail {

// 0 for a value that names no dtype.
constexpr size_t bits_of(DType dtype) {
  constexpr size_t kBits[] = {8, 16, 32, 64, 32, 16, 16, 8, 8, 8, 4, 8};
  return dtype >= DType::kByte && dtype < DType::kNumTypes ? kBits[static_cast<int>(dtype)] : 0;
}

inline size_t product(const size_t* first, const size_t* last) {
  return std::accumulate(first, last, size_t{1}, std::multiplies<>());
}

}  // namespace detail

/// One buffer, as in NVTEBasicTensor. The default is an absent one.
struct SimpleTensor {
  void* dptr = nullptr;
  Shape shape = {0};
  DType dtype = DType::kFloat32;

  SimpleTensor() = default;
  SimpleTensor(void* pointer, const Shape& extents, DType type)
      : dptr(pointer), shape(extents), dtype(type) {}
  SimpleTensor(const NVTEBasicTensor& basic)
      : dptr(basic.data_ptr), shape(basic.shape), dtype(static_cast<DType>(basic.dtype)) {}

  operator NVTEBasicTensor() const {
    const NVTEShape extents = shape;
    return {dptr, static_cast<NVTEDType>(dtype), extents};
  }

  size_t numel() const { return detail::product(shape.begin(), shape.end()); }
  bool has_data() const { return dptr != nullptr || shape.size() != 1 || shape[0] != 0; }
  size_t buffer_size_bytes() const { return (numel() * detail::bits_of(dtype) + 7) / 8; }
  void clear() { *this = SimpleTensor(); }
};

/// What a tensor handle holds. It owns nothing, and can be copied.
struct Tensor {
  SimpleTensor data;
  SimpleTensor columnwise_data;
  SimpleTensor amax;
  SimpleTensor columnwise_amax;
  SimpleTensor scale;
  SimpleTensor scale_inv;
  SimpleTensor columnwise_scale_inv;
  NVTEScalingMode scaling_mode = NVTE_DELAYED_TENSOR_SCALING;
  NVTETensor nvte_tensor = nullptr;  ///< For the caller's own use.
  bool with_gemm_swizzled_scales = false;

  bool has_data() const { return data.has_data(); }
  bool has_columnwise_data() const { return columnwise_data.has_data(); }

  /// The logical shape and dtype, as for nvte_tensor_shape.
  Shape shape() const {
    if (scaling_mode < NVTE_DELAYED_TENSOR_SCALING || scaling_mode > NVTE_NVFP4_1D_SCALING) {
      throw std::runtime_error("the tensor has scaling mode " +
                               std::to_string(static_cast<int>(scaling_mode)) +
                               "; only modes 0 to 4 define a shape");
    }
    if (!columnwise_only()) return data.shape;
    Shape logical = columnwise_data.shape;
    if (scaling_mode != NVTE_MXFP8_1D_SCALING && !logical.empty()) {
      std::rotate(logical.begin(), logical.begin() + 1, logical.end());
    }
    return logical;
  }
  DType dtype() const { return columnwise_only() ? columnwise_data.dtype : data.dtype; }
  size_t dim() const { return shape().size(); }
  size_t numel() const { return flat_first_dim() * flat_last_dim(); }

  /// The rows and columns of the tensor as a matrix.
  size_t flat_first_dim() const {
    const Shape logical = shape();
    return logical.empty() ? 1 : detail::product(logical.begin(), logical.end() - 1);
  }
  size_t flat_last_dim() const {
    const Shape logical = shape();
    return logical.empty() ? 1 : logical.back();
  }

  /// Back to the defaults, except for `nvte_tensor`.
  void clear() {
    NVTETensor kept = nvte_tensor;
    *this = Tensor();
    nvte_tensor = kept;
  }

 private:
  bool columnwise_only() const { return !has_data() && has_columnwise_data(); }
};

}  // namespace transformer_engine
