// Tensors with memory behind them, and the fixture that runs a test on each device.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "support/buffer.hpp"
#include "transformer_engine/normalization.h"

namespace nvte_test {

using transformer_engine::DType;
using transformer_engine::QuantizationConfigWrapper;
using transformer_engine::TensorWrapper;
using Dims = std::vector<std::size_t>;
using Values = std::vector<double>;

inline constexpr NVTEScalingMode kPerTensor = NVTE_DELAYED_TENSOR_SCALING;
inline constexpr NVTEScalingMode kModes[] = {kPerTensor, NVTE_MXFP8_1D_SCALING, NVTE_BLOCK_SCALING_1D,
                                             NVTE_BLOCK_SCALING_2D};

enum class Directions { Rowwise, Columnwise, Both };

Dims dims_of(const NVTEShape& shape);

class TestTensor {
 public:
  explicit TestTensor(fuse8::Device device, NVTEScalingMode mode = kPerTensor)
      : wrapper(mode), device_(device) {}

  // Gives the buffer new memory, which holds `contents` or else junk. No elements means a null pointer.
  void allocate(NVTETensorParam param, DType dtype, const Dims& dims, const Values& contents = {});

  // Declares the same memory to be something else.
  void relabel(NVTETensorParam param, DType dtype, const Dims& dims);

  // The elements as stored, with no scale applied.
  [[nodiscard]] Values values(NVTETensorParam param = kNVTERowwiseData) const;

  // True if every buffer still holds what `allocate` put there.
  [[nodiscard]] bool untouched() const;

  [[nodiscard]] transformer_engine::Tensor as_struct() const;

  operator NVTETensor() const { return wrapper.data(); }

  TensorWrapper wrapper;

 private:
  using Bytes = std::vector<unsigned char>;
  static constexpr std::size_t kBuffers = kNVTEColumnwiseAmax + 1;

  [[nodiscard]] Bytes read(std::size_t param) const;

  fuse8::Device device_;
  std::array<fuse8::support::Buffer, kBuffers> memory_;
  std::array<Bytes, kBuffers> initial_;
};

// Each direction that the tensor has must decode to `expected`, within the rounding of its dtype.
void expect_holds(const TestTensor& tensor, const Values& expected);

void expect_contains(const std::string& text, const std::string& part);

// The call must throw a std::runtime_error whose message has this part.
void expect_refused(const std::string& part, const std::function<void()>& call);

Values transposed(const Values& matrix, std::size_t cols);
Values column_sums(const Values& matrix, std::size_t cols);

class NvteTest : public testing::TestWithParam<std::string> {
 public:
  [[nodiscard]] TestTensor plain(const Dims& dims, DType dtype = DType::kFloat32,
                                 const Values& contents = {}) const;

  // Multiples of 1/16 in [-2, 2], which every high-precision dtype holds exactly.
  TestTensor random_input(const Dims& dims, DType dtype = DType::kBFloat16);

  // All that an output of this kind needs. Per-tensor FP8 has a scale of 4 and an amax of 0.
  [[nodiscard]] TestTensor output(const Dims& dims, NVTEScalingMode mode = kPerTensor,
                                  Directions directions = Directions::Both,
                                  DType dtype = DType::kFloat8E4M3) const;

  // Calls twice: as a query, and with the workspace that it asked for.
  void with_workspace(const std::function<void(NVTETensor)>& call) const;

  fuse8::Device device{};

 protected:
  void SetUp() override;

 private:
  std::minstd_rand generator_;
};

}  // namespace nvte_test
