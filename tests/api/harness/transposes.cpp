#include "harness/transposes.hpp"

#include <fmt/format.h>

#include "fuse8/transpose.hpp"

namespace fuse8::test {

Snapshot check_transpose(Arena& arena, DType dtype, Shape shape, Context context) {
  const Trace trace(fmt::format("{} {}", name(dtype), describe(shape)));
  const Matrix& x = arena.input("x", dtype, shape).randomize_bits(1);
  const Matrix& out = arena.output("out", dtype, shape.transposed());
  transpose(x.view(), out.view(), context);
  expect_codes(out, transposed(x.codes(), shape));
  arena.expect_intact();
  return {out.save()};
}

Snapshot check_transpose_dbias(Arena& arena, DType dtype, Shape shape, bool scaled, SumsSpec sums,
                               Context context) {
  const Trace trace(
      fmt::format("{} {}, scaled {}, {} dbias", name(dtype), describe(shape), scaled, name(sums.dtype)));
  const Matrix& x = arena.input("x", dtype, shape).randomize(1, {.center = 10, .spread = 400});
  const Matrix& out = arena.output("out", dtype, shape.transposed());
  const float scale_inv = scaled ? 0.037F : 1.0F;
  const TestSums dbias(arena, "dbias", sums, shape.cols);
  context.workspace = arena.workspace(transpose_dbias_workspace_size(x.view(), out.view(), dbias.get()));
  transpose_dbias(x.view(), scaled ? arena.constant("scale_inv", scale_inv) : nullptr, out.view(),
                  dbias.get(), context);

  expect_codes(out, transposed(x.codes(), shape));
  Expected terms = exactly(x);
  for (Approx& term : terms.values) term = term * Approx{scale_inv};
  dbias.check(terms);
  arena.expect_intact();
  return {out.save()};
}

Snapshot check_swap(Arena& arena, DType dtype, Index first, Index second, Index cols, Context context) {
  const Trace trace(fmt::format("{} [{}, {}, {}]", name(dtype), first, second, cols));
  const Matrix& x = arena.input("x", dtype, {first * second, cols}).randomize_bits(1);
  const Matrix& out = arena.output("out", dtype, x.shape());
  swap_first_dims(x.view(), first, second, out.view(), context);

  const Codes codes = x.codes();
  Codes wanted;
  for (Index b = 0; b < second; ++b) {
    for (Index a = 0; a < first; ++a) {
      for (Index j = 0; j < cols; ++j) wanted.push_back(codes[(a * second + b) * cols + j]);
    }
  }
  expect_codes(out, wanted);
  arena.expect_intact();
  return {out.save()};
}

}  // namespace fuse8::test
