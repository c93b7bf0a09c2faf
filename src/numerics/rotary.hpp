// Where rotary embedding finds each element, its partner and its angle.
#pragma once

#include "fuse8/heads.hpp"
#include "numerics/scalar.hpp"

namespace fuse8::numerics {

// The limits of a head, and of all the heads of q, k or v under one norm, where a head counts as the next
// power of two from 16 on.
inline constexpr int kWidestHead = 512;
inline constexpr int kWidestSpan = 8192;

enum Part : std::uint8_t { kQ, kK, kV, kParts };

// A head, numbered within q, k or v.
struct HeadPlace {
  int part;
  int index;
};

FUSE8_INLINE int heads_in_group(const Heads& heads, int part) {
  return part == kQ ? heads.queries : part == kK ? heads.keys : heads.values;
}

FUSE8_INLINE HeadPlace unpacked_head(const Heads& heads, int packed) {
  const int run = heads.queries + heads.keys + heads.values;
  const int group = heads.groups == 1 ? 0 : packed / run;
  int own = packed - group * run;
  int part = kQ;
  for (; own >= heads_in_group(heads, part); ++part) own -= heads_in_group(heads, part);
  return {part, group * heads_in_group(heads, part) + own};
}

FUSE8_INLINE int packed_head(const Heads& heads, HeadPlace head) {
  const int group = heads.groups == 1 ? 0 : head.index / heads_in_group(heads, head.part);
  const int before = (head.part > kQ ? heads.queries : 0) + (head.part > kK ? heads.keys : 0);
  const int run = heads.queries + heads.keys + heads.values;
  return group * (run - heads_in_group(heads, head.part)) + before + head.index;
}

// The elements of a head that do not turn are paired with their neighbours.
struct Pairs {
  int count;  // Of those that turn.
  bool halves;
  bool angle_per_element;

  [[nodiscard]] FUSE8_INLINE bool is_split(int pair) const { return halves && pair < count; }
  [[nodiscard]] FUSE8_INLINE int first(int pair) const { return is_split(pair) ? pair : 2 * pair; }
  [[nodiscard]] FUSE8_INLINE int second(int pair) const {
    return is_split(pair) ? pair + count : 2 * pair + 1;
  }

  // These are for an element that turns.
  [[nodiscard]] FUSE8_INLINE bool is_first(int at) const { return halves ? at < count : at % 2 == 0; }
  [[nodiscard]] FUSE8_INLINE int partner(int at) const {
    return !halves ? at ^ 1 : at < count ? at + count : at - count;
  }
  [[nodiscard]] FUSE8_INLINE int angle(int at) const {
    return angle_per_element ? at : !halves ? at / 2 : at < count ? at : at - count;
  }
};

inline Pairs pairs_of(const Rotation& rotation) {
  return {rotation.width / 2, rotation.pairing == Pairing::Halves, rotation.cos.cols == rotation.width};
}

// Forward subtracts for a pair's first element, with its own sine. Backward subtracts for the second, with
// its partner's.
FUSE8_INLINE float turned(float own, float partner, float cos, float sin, bool subtracts) {
  return mad(subtracts ? -partner : partner, sin, own * cos);
}

}  // namespace fuse8::numerics
