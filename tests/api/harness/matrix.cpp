#include "harness/matrix.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <utility>

#include "support/reference.hpp"

namespace fuse8::test {
namespace {

constexpr Index kGuardBytes = 1024;
// Large and finite in every format, so that reading a guard spoils an amax too, which would skip a NaN.
constexpr std::uint8_t kGuard = 0x7B;

// Small GPU buffers are reused, as allocating takes longer than most calls. The list is never destroyed: CUDA
// may shut down first.
std::multimap<std::size_t, std::unique_ptr<support::Buffer>>& spare_buffers() {
  static auto* const spare = new std::multimap<std::size_t, std::unique_ptr<support::Buffer>>;
  return *spare;
}

std::unique_ptr<support::Buffer> borrow(std::size_t bytes, Device device, bool fresh) {
  const auto found = device.is_cuda() && !fresh ? spare_buffers().find(bytes) : spare_buffers().end();
  if (found == spare_buffers().end()) return std::make_unique<support::Buffer>(bytes, device);
  return std::move(spare_buffers().extract(found).mapped());
}

void give_back(support::Buffer* borrowed) {
  constexpr std::size_t kLargestKept = std::size_t{1} << 20U;
  constexpr std::size_t kMostKept = 4096;  // Random shapes would otherwise fill the card.
  if (spare_buffers().size() == kMostKept) spare_buffers().clear();
  std::unique_ptr<support::Buffer> buffer(borrowed);
  const std::size_t bytes = buffer->size();
  if (buffer->device().is_cuda() && bytes <= kLargestKept) spare_buffers().emplace(bytes, std::move(buffer));
}

// SplitMix64's output function.
std::uint64_t mix(std::uint64_t seed, Index index) {
  std::uint64_t z = seed + 0x9E3779B97F4A7C15U * static_cast<std::uint64_t>(index + 1);
  z = (z ^ (z >> 30U)) * 0xBF58476D1CE4E5B9U;
  z = (z ^ (z >> 27U)) * 0x94D049BB133111EBU;
  return z ^ (z >> 31U);
}

float uniform(std::uint64_t bits, float low, float high) {
  return low + (high - low) * static_cast<float>(static_cast<std::int32_t>(bits >> 40U)) * 0x1p-24F;
}

// Test data needs no rounding, and cutting bits off is many times faster than the reference.
std::uint32_t nearby_code(DType dtype, float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (dtype == DType::F32) return bits;
  if (dtype == DType::BF16) return bits >> 16U;
  if (dtype == DType::F16 && std::fabs(value) >= 0x1p-14F && std::fabs(value) < 0x1p16F) {
    return ((bits >> 16U) & 0x8000U) | (((bits & 0x7FFFFFFFU) >> 13U) - (112U << 10U));
  }
  return reference::encode(dtype, value);
}

std::uint32_t special_code(DType dtype, Specials specials, std::uint64_t seed) {
  constexpr std::uint32_t kMantissas[] = {0x7FFFFF, 0x3FF, 0x7F, 0x7, 0x3};
  const std::uint32_t mantissa = kMantissas[static_cast<int>(dtype)];
  const std::uint32_t sign = 1U << (8 * size_of(dtype) - 1);
  const std::uint32_t subnormal = (static_cast<std::uint32_t>(mix(seed, 0)) & mantissa) | 1U;
  const std::uint32_t nan = sign - 1;
  const std::uint32_t inf = dtype == DType::E4M3 ? nan : nan - mantissa;
  const std::uint32_t magnitudes[] = {0, subnormal, inf, nan};
  const bool tiny = specials == Specials::All ? mix(seed, 1) % 2 == 0 : specials == Specials::Tiny;
  return magnitudes[(tiny ? 0 : 2) + mix(seed, 2) % 2] | (mix(seed, 3) % 2 == 0 ? sign : 0U);
}

// Few enough that most sums stay finite. Some come in runs, which fill whole blocks and short rows.
void plant_specials(Codes& codes, DType dtype, Specials specials, std::uint64_t seed) {
  if (specials == Specials::None || codes.empty() || mix(seed, -2) % 3 == 0) return;
  const auto count = static_cast<Index>(1 + mix(seed, -3) % 5);
  for (Index k = 0; k < count; ++k) {
    const std::uint64_t bits = mix(seed, -4 - k);
    const std::size_t places[] = {0, codes.size() - 1, mix(bits, 4) % codes.size()};
    const std::size_t first = places[std::min<std::size_t>(mix(bits, 5) % 8, 2)];
    const std::size_t length = mix(bits, 6) % 4 == 0 ? 1 + mix(bits, 7) % 200 : 1;
    std::fill_n(&codes[first], std::min(length, codes.size() - first), special_code(dtype, specials, bits));
  }
}

const std::vector<double>& decoding_table(DType dtype) {
  static std::array<std::vector<double>, 6> tables;
  std::vector<double>& table = tables[static_cast<std::size_t>(dtype)];
  const std::uint32_t count = size_of(dtype) == 2 ? 65536 : 256;
  for (auto code = static_cast<std::uint32_t>(table.size()); code < count; ++code) {
    table.push_back(dtype == DType::Byte ? code : reference::decode(dtype, code));
  }
  return table;
}

// Constant sizes keep the copy inline.
void copy_element(void* to, const void* from, Index bytes) {
  if (bytes >= 4) {
    std::memcpy(to, from, 4);
  } else if (bytes == 2) {
    std::memcpy(to, from, 2);
  } else {
    std::memcpy(to, from, 1);
  }
}

}  // namespace

std::string describe(Shape shape) { return fmt::format("{}x{}", shape.rows, shape.cols); }

std::vector<double> decode_all(DType dtype, const Codes& codes) {
  std::vector<double> values(codes.size());
  if (dtype == DType::F32) {
    for (std::size_t k = 0; k < codes.size(); ++k) values[k] = std::bit_cast<float>(codes[k]);
  } else if (dtype == DType::I64) {
    for (std::size_t k = 0; k < codes.size(); ++k) values[k] = std::bit_cast<std::int32_t>(codes[k]);
  } else {
    const std::vector<double>& table = decoding_table(dtype);
    for (std::size_t k = 0; k < codes.size(); ++k) values[k] = table[codes[k]];
  }
  return values;
}

Matrix::Matrix(std::string label, Device device, DType dtype, Shape shape, Layout layout, Filling filling)
    : label_(std::move(label)),
      filling_(filling),
      guard_bytes_(layout.bare ? 0 : kGuardBytes),
      start_(guard_bytes_ + layout.offset * size_of(dtype)),
      image_(start_ + shape.rows * (shape.cols + layout.gap) * size_of(dtype) + guard_bytes_, kGuard),
      buffer_(borrow(image_.size(), device, layout.bare).release(), give_back),
      view_(shape.size() == 0 ? nullptr : buffer_->data() + start_, dtype, shape.rows, shape.cols, device) {
  view_.row_stride += layout.gap;
  for (Index i = 0; i < shape.rows; ++i) {
    std::fill_n(&image_[row_start(i)], shape.cols * size_of(dtype), std::uint8_t{0xFF});
  }
  if (!layout.bare) restore();
}

Matrix& Matrix::set_codes(const Codes& codes) {
  const Index bytes = size_of(dtype());
  std::size_t next = 0;
  for (Index i = 0; i < view_.rows; ++i) {
    std::uint8_t* const row = &image_[row_start(i)];
    for (Index j = 0; j < view_.cols; ++j) {
      copy_element(row + j * bytes, &codes[next], bytes);
      if (bytes == 8) std::fill_n(row + j * bytes + 4, 4, codes[next] >> 31U == 0 ? 0 : 0xFF);
      if (++next == codes.size()) next = 0;
    }
  }
  restore();
  return *this;
}

Matrix& Matrix::set(const std::vector<double>& values) {
  Codes codes(values.size());
  for (std::size_t k = 0; k < values.size(); ++k) codes[k] = reference::encode(dtype(), values[k]);
  return set_codes(codes);
}

Matrix& Matrix::set_element(Index row, Index col, double value) {
  reference::store(&image_[row_start(row)], dtype(), col, value);
  restore();
  return *this;
}

Matrix& Matrix::randomize(std::uint64_t seed, Distribution distribution) {
  seed += filling_.salt;
  std::vector<float> column_gain(view_.cols);
  Codes codes(shape().size());
  for (Index i = 0; i < view_.rows; ++i) {
    if (i % 32 == 0) {
      const std::uint64_t band = mix(~seed, i);
      for (Index j = 0; j < view_.cols; ++j) {
        column_gain[j] = uniform(mix(band, j / 32), 0.125F, 1) * uniform(mix(seed << 32U, j), 0.25F, 1);
      }
    }
    const std::uint64_t row = mix(seed, i);
    const float center = distribution.center * uniform(mix(row, -2), 0.25F, 1);
    const float spread = distribution.spread * uniform(mix(row, -3), 0.25F, 1);
    for (Index j = 0; j < view_.cols; ++j) {
      codes[i * view_.cols + j] =
          nearby_code(dtype(), center + spread * column_gain[j] * uniform(mix(row, j), -1, 1));
    }
  }
  plant_specials(codes, dtype(), filling_.specials, seed);
  return set_codes(codes);
}

Matrix& Matrix::randomize_bits(std::uint64_t seed) {
  Codes codes(shape().size());
  for (Index k = 0; k < shape().size(); ++k)
    codes[k] = static_cast<std::uint32_t>(mix(seed + filling_.salt, k));
  return set_codes(codes);
}

void Matrix::restore() { buffer_->write(0, image_.data(), image_.size()); }

Matrix::Bytes Matrix::download() const {
  Bytes bytes(image_.size());
  buffer_->read(0, bytes.data(), bytes.size());
  return bytes;
}

Codes Matrix::gather(const Bytes& bytes) const {
  const Index size = size_of(dtype());
  Codes codes(shape().size());
  for (Index i = 0; i < view_.rows; ++i) {
    const std::uint8_t* const row = &bytes[row_start(i)];
    for (Index j = 0; j < view_.cols; ++j) copy_element(&codes[i * view_.cols + j], row + j * size, size);
  }
  return codes;
}

void Matrix::expect_same_bytes(bool elements_too) const {
  Bytes now = download();
  for (Index i = 0; !elements_too && i < view_.rows; ++i) {
    std::copy_n(&image_[row_start(i)], view_.cols * size_of(dtype()), &now[row_start(i)]);
  }
  if (now == image_) return;
  Mismatches wrong(fmt::format("{} of {}, counted from its first element",
                               elements_too ? "read-only bytes" : "guard bytes", label_));
  for (Index k = 0; k < std::ssize(now); ++k) {
    if (now[k] != image_[k]) wrong.add(0, k - start_, now[k], image_[k]);
  }
}

void expect_codes(const std::string& what, Index cols, const Codes& got, const Codes& wanted) {
  ASSERT_EQ(got.size(), wanted.size()) << what;
  if (got == wanted) return;
  Mismatches wrong(what + ", as bits");
  for (Index k = 0; k < std::ssize(got); ++k) {
    if (got[k] != wanted[k]) wrong.add(k / cols, k % cols, got[k], wanted[k]);
  }
}

void expect_codes(const Matrix& got, const Codes& pattern) {
  Codes wanted = pattern;
  wanted.resize(got.shape().size());
  for (std::size_t k = pattern.size(); k < wanted.size(); ++k) wanted[k] = wanted[k - pattern.size()];
  expect_codes(got.label(), got.shape().cols, got.codes(), wanted);
}

void expect_same_bits(const Snapshot& got, const Snapshot& wanted) {
  ASSERT_EQ(got.size(), wanted.size());
  for (std::size_t k = 0; k < got.size(); ++k) {
    expect_codes(got[k].label, got[k].cols, got[k].codes, wanted[k].codes);
  }
}

Codes transposed(const Codes& codes, Shape shape) {
  Codes result(codes.size());
  for (Index first = 0; first < shape.rows; first += 16) {
    const Index last = std::min(first + 16, shape.rows);
    for (Index j = 0; j < shape.cols; ++j) {
      for (Index i = first; i < last; ++i) result[j * shape.rows + i] = codes[i * shape.cols + j];
    }
  }
  return result;
}

}  // namespace fuse8::test
