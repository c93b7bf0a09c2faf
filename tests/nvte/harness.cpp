#include "harness.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <stdexcept>

#include "fuse8/system.hpp"
#include "support/reference.hpp"

namespace nvte_test {
namespace {

namespace reference = fuse8::reference;
using fuse8::Direction;
using transformer_engine::SimpleTensor;

fuse8::DType format_of(DType dtype) {
  constexpr std::array kFormats = {fuse8::DType::F32, fuse8::DType::F16, fuse8::DType::BF16,
                                   fuse8::DType::E4M3, fuse8::DType::E5M2};
  return kFormats.at(static_cast<std::size_t>(dtype) - static_cast<std::size_t>(DType::kFloat32));
}

fuse8::Scaling scaling_of(NVTEScalingMode mode) {
  constexpr std::array kScalings = {fuse8::Scaling::PerTensor, fuse8::Scaling::MXFP8, fuse8::Scaling::Block1D,
                                    fuse8::Scaling::Block2D};
  return kScalings.at(static_cast<std::size_t>(mode));
}

NVTETensorParam data_param(Direction direction) {
  return direction == Direction::Rowwise ? kNVTERowwiseData : kNVTEColumnwiseData;
}

NVTETensorParam scale_param(Direction direction) {
  return direction == Direction::Rowwise ? kNVTERowwiseScaleInv : kNVTEColumnwiseScaleInv;
}

bool is_transposed(NVTEScalingMode mode, Direction direction) {
  return direction == Direction::Columnwise && mode != NVTE_MXFP8_1D_SCALING;
}

// One direction's values, in the order of the logical matrix.
Values decode(const TestTensor& tensor, Direction direction) {
  const transformer_engine::Tensor facts = tensor.as_struct();
  Values values = tensor.values(data_param(direction));
  if (is_transposed(facts.scaling_mode, direction)) values = transposed(values, facts.flat_first_dim());
  if (!is_fp8_dtype(facts.dtype())) return values;

  const Values scale_inv = tensor.values(scale_param(direction));
  const Dims dims = dims_of(tensor.wrapper.get_parameter(scale_param(direction)).shape);
  const fuse8::Scales layout{nullptr, static_cast<std::int64_t>(dims.front()),
                             static_cast<std::int64_t>(dims.back())};
  const auto cols = static_cast<std::int64_t>(facts.flat_last_dim());
  std::int64_t index = 0;
  for (double& value : values) {
    value *= scale_inv.at(reference::scale_offset(scaling_of(facts.scaling_mode), direction,
                                                  facts.with_gemm_swizzled_scales, layout, index / cols,
                                                  index % cols));
    ++index;
  }
  return values;
}

void allocate_scales(TestTensor& tensor, Direction direction) {
  const transformer_engine::Tensor facts = tensor.as_struct();
  const fuse8::ScaleShape shape = fuse8::scale_shape(scaling_of(facts.scaling_mode), direction,
                                                     static_cast<std::int64_t>(facts.flat_first_dim()),
                                                     static_cast<std::int64_t>(facts.flat_last_dim()));
  tensor.allocate(scale_param(direction),
                  facts.scaling_mode == NVTE_MXFP8_1D_SCALING ? DType::kFloat8E8M0 : DType::kFloat32,
                  {static_cast<std::size_t>(shape.rows), static_cast<std::size_t>(shape.cols)});
}

}  // namespace

Dims dims_of(const NVTEShape& shape) { return Dims(shape.data, shape.data + shape.ndim); }

void TestTensor::allocate(NVTETensorParam param, DType dtype, const Dims& dims, const Values& contents) {
  const std::size_t size = SimpleTensor(nullptr, dims, dtype).buffer_size_bytes();
  Bytes& bytes = initial_.at(param);
  bytes.assign(size, 0x55);
  std::int64_t index = 0;
  for (const double value : contents) reference::store(bytes.data(), format_of(dtype), index++, value);
  fuse8::support::Buffer& memory = memory_.at(param);
  memory = size == 0 ? fuse8::support::Buffer() : fuse8::support::Buffer(size, device_);
  memory.write(0, bytes.data(), size);
  relabel(param, dtype, dims);
}

void TestTensor::relabel(NVTETensorParam param, DType dtype, const Dims& dims) {
  wrapper.set_parameter(param, memory_.at(param).data(), dtype, dims);
}

TestTensor::Bytes TestTensor::read(std::size_t param) const {
  Bytes bytes(memory_.at(param).size());
  memory_.at(param).read(0, bytes.data(), bytes.size());
  return bytes;
}

Values TestTensor::values(NVTETensorParam param) const {
  const SimpleTensor buffer = wrapper.get_parameter(param);
  const Bytes bytes = read(param);
  Values result(buffer.numel());
  for (std::size_t k = 0; k < result.size(); ++k) {
    result[k] = buffer.dtype == DType::kFloat8E8M0
                    ? reference::e8m0_value(bytes[k])
                    : reference::load(bytes.data(), format_of(buffer.dtype), static_cast<std::int64_t>(k));
  }
  return result;
}

bool TestTensor::untouched() const {
  for (std::size_t param = 0; param < kBuffers; ++param) {
    if (read(param) != initial_[param]) return false;
  }
  return true;
}

transformer_engine::Tensor TestTensor::as_struct() const {
  return {wrapper.get_rowwise_data(),
          wrapper.get_columnwise_data(),
          wrapper.get_amax(),
          wrapper.get_columnwise_amax(),
          wrapper.get_scale(),
          wrapper.get_rowwise_scale_inv(),
          wrapper.get_columnwise_scale_inv(),
          wrapper.scaling_mode(),
          nullptr,
          wrapper.get_with_gemm_swizzled_scales()};
}

void expect_holds(const TestTensor& tensor, const Values& expected) {
  // Half a step of the format, and a little for FP32 arithmetic and for values far below their block's scale.
  const DType dtype = tensor.wrapper.dtype();
  const double relative = 0.55 * reference::spacing(format_of(dtype), 1.0) + 1e-4;
  const double absolute = is_fp8_dtype(dtype) ? 1e-3 : 1e-4;
  for (const Direction direction : {Direction::Rowwise, Direction::Columnwise}) {
    const SimpleTensor data = tensor.wrapper.get_parameter(data_param(direction));
    if (!data.has_data()) continue;
    const Values actual = decode(tensor, direction);
    ASSERT_EQ(actual.size(), expected.size());
    for (std::size_t k = 0; k < actual.size(); ++k) {
      ASSERT_NEAR(actual[k], expected[k], absolute + relative * std::fabs(expected[k]))
          << "element " << k << " of direction " << static_cast<int>(direction) << " in scaling mode "
          << static_cast<int>(tensor.wrapper.scaling_mode());
    }
  }
}

void expect_contains(const std::string& text, const std::string& part) {
  EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text);
}

void expect_refused(const std::string& part, const std::function<void()>& call) {
  try {
    call();
    ADD_FAILURE() << "the call succeeded, but should have failed with: " << part;
  } catch (const std::runtime_error& error) {
    expect_contains(error.what(), part);
  }
}

Values transposed(const Values& matrix, std::size_t cols) {
  Values result(matrix.size());
  for (std::size_t k = 0; k < matrix.size(); ++k)
    result[k % cols * (matrix.size() / cols) + k / cols] = matrix[k];
  return result;
}

Values column_sums(const Values& matrix, std::size_t cols) {
  Values sums(cols);
  for (std::size_t k = 0; k < matrix.size(); ++k) sums[k % cols] += matrix[k];
  return sums;
}

void NvteTest::SetUp() {
  if (GetParam() == "cpu") return;
  if (!fuse8::current_cuda_device()) GTEST_SKIP() << "no usable GPU";
  device = fuse8::Device::cuda();
}

TestTensor NvteTest::plain(const Dims& dims, DType dtype, const Values& contents) const {
  TestTensor tensor(device);
  tensor.allocate(kNVTERowwiseData, dtype, dims, contents);
  return tensor;
}

TestTensor NvteTest::random_input(const Dims& dims, DType dtype) {
  Values contents(SimpleTensor(nullptr, dims, dtype).numel());
  for (double& value : contents) value = static_cast<double>(generator_() % 65) / 16 - 2;
  return plain(dims, dtype, contents);
}

TestTensor NvteTest::output(const Dims& dims, NVTEScalingMode mode, Directions directions,
                            DType dtype) const {
  TestTensor tensor(device, mode);
  for (const Direction direction : {Direction::Rowwise, Direction::Columnwise}) {
    if (directions == (direction == Direction::Rowwise ? Directions::Columnwise : Directions::Rowwise))
      continue;
    Dims stored = dims;
    if (is_transposed(mode, direction)) std::rotate(stored.begin(), stored.end() - 1, stored.end());
    tensor.allocate(data_param(direction), dtype, stored);
    if (is_fp8_dtype(dtype)) allocate_scales(tensor, direction);
  }
  if (mode == kPerTensor && is_fp8_dtype(dtype)) {
    tensor.allocate(kNVTEScale, DType::kFloat32, {1}, {4});
    tensor.allocate(kNVTEAmax, DType::kFloat32, {1}, {0});
  }
  return tensor;
}

void NvteTest::with_workspace(const std::function<void(NVTETensor)>& call) const {
  TestTensor workspace(device);
  call(workspace);
  ASSERT_NE(workspace.wrapper.numel(), 0U);
  workspace.allocate(kNVTERowwiseData, workspace.wrapper.dtype(), dims_of(workspace.wrapper.shape()));
  call(workspace);
  fuse8::support::synchronize(device);
}

INSTANTIATE_TEST_SUITE_P(Devices, NvteTest, testing::Values(std::string("cpu"), std::string("cuda")),
                         [](const testing::TestParamInfo<std::string>& test) { return test.param; });

}  // namespace nvte_test
