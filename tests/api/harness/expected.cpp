#include "harness/expected.hpp"

#include <array>

#include "support/reference.hpp"

namespace fuse8::test {
namespace {

// For each code of a narrow format: a value closer to it than this rounds to it.
const std::vector<double>& reach_table(DType dtype) {
  static std::array<std::vector<double>, 5> tables;
  std::vector<double>& table = tables[static_cast<std::size_t>(dtype)];
  const std::uint32_t count = dtype == DType::F32 ? 0 : size_of(dtype) == 2 ? 65536 : 256;
  for (auto code = static_cast<std::uint32_t>(table.size()); code < count; ++code) {
    const double value = reference::decode(dtype, code);
    table.push_back(std::isfinite(value) ? reference::spacing(dtype, std::nextafter(value, 0.0)) / 2 : 0);
  }
  return table;
}

bool is_rounding(DType dtype, std::uint32_t code, double value, Range range, bool exact) {
  // Only FP8 fixes the bits of a NaN.
  if (std::isnan(range.low)) return exact && is_fp8(dtype) ? code == 0x7F : std::isnan(value);
  if (exact) return code == reference::encode(dtype, range.low);
  return reference::round_to(dtype, range.low) <= value && value <= reference::round_to(dtype, range.high);
}

}  // namespace

Expected exactly(const Matrix& matrix) {
  Expected expected{matrix.shape(), Origin::Exact, is_fp8(matrix.dtype()) ? DType::F32 : matrix.dtype()};
  expected.values.reserve(matrix.shape().size());
  for (const double value : matrix.initial()) expected.values.push_back({value});
  return expected;
}

Expected totals(const std::vector<Sum>& sums) {
  Expected expected{Shape{1, std::ssize(sums)}};
  for (const Sum& sum : sums) expected.values.push_back(sum.total());
  return expected;
}

void expect_roundings(const std::string& what, DType dtype, Index cols, const Codes& codes,
                      const std::vector<Range>& ranges, bool exact) {
  ASSERT_EQ(codes.size(), ranges.size()) << what;
  const std::vector<double> values = decode_all(dtype, codes);
  const std::vector<double>& reaches = reach_table(dtype);
  Mismatches wrong(what);
  for (Index k = 0; k < std::ssize(codes); ++k) {
    const double value = values[k];
    const Range range = ranges[k];
    // This settles nearly every element, and leaves ties, saturation and exact zeros to the slow reference.
    const bool near = dtype == DType::F32
                          ? range.low <= value && value <= range.high
                          : range.low < value + reaches[codes[k]] && value - reaches[codes[k]] < range.high;
    if (near && !(exact && value == 0)) continue;
    if (!is_rounding(dtype, codes[k], value, range, exact)) {
      wrong.add(k / cols, k % cols, value, range.low, range.high);
    }
  }
}

void expect_values(const Matrix& got, const Expected& expected) {
  std::vector<Range> ranges(expected.values.size());
  for (std::size_t k = 0; k < ranges.size(); ++k) ranges[k] = range_of(expected.values[k]);
  expect_roundings(got.label(), got.dtype(), got.shape().cols, got.codes(), ranges,
                   expected.origin == Origin::Exact);
}

}  // namespace fuse8::test
