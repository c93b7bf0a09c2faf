#include "fuse8/transpose.hpp"

#include "core/workspace.hpp"
#include "ops/check_output.hpp"
#include "ops/trace.hpp"
#include "plan/select.hpp"

namespace fuse8 {
namespace {

using ops::Checker;
using ops::Mode;
using ops::Types;

void check_transposed(Checker& check, const ConstView& x, const View& out, Types types) {
  check.input("x", x, types);
  check.output("out", out, types, {x.cols, x.rows});
  check.same_dtype("out", out.dtype, "x", x.dtype);
}

std::size_t check_with_dbias(Checker& check, const ConstView& x, const View& out, const ColumnSums& dbias) {
  check_transposed(check, x, out, Types::Fp8);
  ops::check_sums(check, "dbias", dbias.out, dbias.accumulate, x.cols);
  return dbias_workspace_bytes(x.rows, x.cols);
}

}  // namespace

void transpose(const ConstView& x, const View& out, const Context& context) {
  Checker check("transpose", Mode::Call);
  check_transposed(check, x, out, Types::Any);
  check.finish(context);
  const ops::Trace trace(check.operation());
  plan::native_engine(check.operation(), x.device).transpose(x, nullptr, out, {}, context);
}

void transpose_dbias(const ConstView& x, const float* scale_inv, const View& out, const ColumnSums& dbias,
                     const Context& context) {
  Checker check("transpose_dbias", Mode::Call);
  check.scalar("scale_inv", scale_inv, ops::Access::Read);
  check.finish(context, check_with_dbias(check, x, out, dbias));
  const ops::Trace trace(check.operation());
  plan::native_engine(check.operation(), x.device).transpose(x, scale_inv, out, dbias, context);
}

std::size_t transpose_dbias_workspace_size(const ConstView& x, const View& out, const ColumnSums& dbias) {
  Checker check("transpose_dbias_workspace_size", Mode::Query);
  return check_with_dbias(check, x, out, dbias);
}

void swap_first_dims(const ConstView& x, std::int64_t first, std::int64_t second, const View& out,
                     const Context& context) {
  Checker check("swap_first_dims", Mode::Call);
  check.input("x", x, Types::Any);
  std::int64_t rows = 0;
  if (first < 0 || second < 0 || __builtin_mul_overflow(first, second, &rows) || rows != x.rows) {
    check.refuse("first and second are {} and {}, but their product must be the {} rows of x", first, second,
                 x.rows);
  }
  check.output("out", out, Types::Any, {x.rows, x.cols});
  check.same_dtype("out", out.dtype, "x", x.dtype);
  check.finish(context);
  const ops::Trace trace(check.operation());
  plan::native_engine(check.operation(), x.device).swap_first_dims(x, first, second, out, context);
}

}  // namespace fuse8
