// The bytes that an argument covers, for finding arguments that overlap.
#pragma once

#include <cstdint>

namespace fuse8::ops {

// `Shared` is written, but with the same value as any other `Shared` region, so two may coincide.
enum class Access : std::uint8_t { Read, Write, Shared };

struct Region {
  const char* name;
  std::uintptr_t begin;
  std::uintptr_t rows;
  std::uintptr_t row_bytes;
  std::uintptr_t pitch;
  Access access;
  unsigned in_place;

  [[nodiscard]] std::uintptr_t end() const { return begin + (rows - 1) * pitch + row_bytes; }
};

// Exact for column ranges of one matrix, and cautious for other layouts that interleave.
inline bool overlap(const Region& a, const Region& b) {
  if (a.begin > b.begin) return overlap(b, a);
  if (a.end() <= b.begin) return false;
  if (a.pitch == 0 || (a.pitch != b.pitch && b.rows > 1)) return true;
  const std::uintptr_t phase = (b.begin - a.begin) % a.pitch;
  return phase < a.row_bytes || phase + b.row_bytes > a.pitch;
}

inline bool conflict(const Region& a, const Region& b) {
  if ((a.access == Access::Read && b.access == Access::Read) || !overlap(a, b)) return false;
  const bool identical = a.begin == b.begin && a.rows == b.rows && a.row_bytes == b.row_bytes &&
                         (a.pitch == b.pitch || a.rows == 1);
  const bool in_place =
      (a.in_place & b.in_place) != 0 && (a.access == Access::Read || b.access == Access::Read);
  return !identical || !(in_place || (a.access == Access::Shared && b.access == Access::Shared));
}

}  // namespace fuse8::ops
