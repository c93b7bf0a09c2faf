// The operations that move elements. Their inputs are random bits, NaN payloads included.
#include <fmt/format.h>

#include "harness/target.hpp"
#include "harness/transposes.hpp"

namespace fuse8::test {
namespace {

class Transpose : public OnTarget {};
FUSE8_RUN_ON(Transpose, Target::Cpu, Target::Cuda);

constexpr DType kDtypes[] = {DType::F32, DType::F16, DType::BF16, DType::E4M3, DType::E5M2, DType::Byte};
constexpr DType kOneOfEachSize[] = {DType::F32, DType::BF16, DType::Byte};
constexpr Shape kShapes[] = {{0, 128},   {5, 0},     {1, 1},     {1, 300},   {300, 1},
                             {8, 8},     {33, 17},   {128, 128}, {131, 141}, {136, 264},
                             {144, 272}, {384, 256}, {7, 2056},  {1100, 24}};

TEST_P(Transpose, KeepsTheBitsOfEveryDtype) {
  for (const DType dtype : kDtypes) {
    for (const Shape shape : kShapes) {
      Arena arena(device());
      check_transpose(arena, dtype, shape);
    }
  }
}

TEST_P(Transpose, WithDbias) {
  for (const DType dtype : kFp8) {
    for (const Shape shape : kShapes) {
      for (const SumsSpec sums : {SumsSpec{DType::F32, false}, SumsSpec{DType::F32, true},
                                  SumsSpec{DType::F16, false}, SumsSpec{DType::BF16, false}}) {
        Arena arena(device());
        check_transpose_dbias(arena, dtype, shape, sums.dtype != DType::BF16, sums);
      }
    }
  }
}

TEST_P(Transpose, SwapFirstDims) {
  for (const DType dtype : kDtypes) {
    for (const Shape leading : {Shape{0, 4}, Shape{1, 1}, Shape{1, 9}, Shape{3, 5}, Shape{17, 2}}) {
      for (const Index cols : {1, 7, 64, 2056}) {
        Arena arena(device());
        check_swap(arena, dtype, leading.rows, leading.cols, cols);
      }
    }
  }
}

TEST_P(Transpose, AnyOffsetAndStride) {
  for (const DType dtype : kOneOfEachSize) {
    expect_same_bits_in_any_layout(device(), [&](Arena& arena) {
      return check_transpose(arena, dtype, {144, 160});
    });
    expect_same_bits_in_any_layout(device(),
                                   [&](Arena& arena) { return check_swap(arena, dtype, 3, 5, 64); });
  }
  expect_same_bits_in_any_layout(device(), [](Arena& arena) {
    return check_transpose_dbias(arena, DType::E4M3, {144, 32}, true, {});
  });
}

TEST_P(Transpose, AnySmBudget) {
  for (const int budget : {1, 8, 10000}) {
    const Trace trace(fmt::format("SM budget {}", budget));
    Arena arena(device());
    check_transpose(arena, DType::BF16, {1168, 1040}, {.sm_budget = budget});
    check_transpose_dbias(arena, DType::E5M2, {521, 400}, true, {}, {.sm_budget = budget});
    check_swap(arena, DType::F32, 31, 17, 264, {.sm_budget = budget});
  }
}

// A grid's second and third dimensions end at 65,535.
TEST_P(Transpose, PastTheGridLimits) {
  constexpr Index kLong = Index{65536} * 128 + 1;
  Arena arena(device());
  check_swap(arena, DType::BF16, 65537, 2, 3);
  check_swap(arena, DType::BF16, 2, 65537, 3);
  check_transpose(arena, DType::Byte, {kLong, 1});
}

}  // namespace
}  // namespace fuse8::test
