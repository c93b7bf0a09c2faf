#include "numerics/rotary.hpp"
#include <bit>

#include "core/workspace.hpp"
#include "ops/check_rotary.hpp"
#include "ops/trace.hpp"
#include "plan/select.hpp"

namespace fuse8 {
namespace ops {
namespace {

// Kernels number a row's elements, and the heads of all rows, in 31 bits.
constexpr double kWidest = 0x1p28;
constexpr double kMostHeads = 0x1p31 - 1;
// In-place masks.
constexpr unsigned kOfQ = 2, kOfK = 4, kOfV = 8;

void check_tables(Checker& check, const Heads& heads, const Rotation& rotation, std::int64_t tokens) {
  const std::int64_t head_count = heads.cols() / heads.size;
  if (static_cast<double>(tokens) * static_cast<double>(head_count) > kMostHeads) {
    check.refuse("there are {} rows of {} heads, but at most 2^31 - 1 heads in all", tokens, head_count);
  }
  if (rotation.width == 0) return;
  const ConstView& cos = rotation.cos;
  if (cos.cols != rotation.width && cos.cols != rotation.width / 2) {
    check.refuse("cos has {} columns, but it needs {} or {}", cos.cols, rotation.width / 2, rotation.width);
  }
  check.input("cos", cos, Types::HighPrecision);
  check.input("sin", rotation.sin, Types::HighPrecision, Extent{cos.rows, cos.cols});
  check.same_dtype("sin", rotation.sin.dtype, "cos", cos.dtype);
  check_positions(check, cos, rotation.sin, tokens);
}

// The matrices that go with one that leads, in rows and dtype.
struct Alike {
  Checker& check;
  const char* leader;
  ConstView leading;

  void input(const char* name, const ConstView& view, std::int64_t cols, unsigned in_place = 0) const {
    if (cols == 0 && !view.present()) return;
    check.input(name, view, Types::HighPrecision, Extent{leading.rows, cols}, in_place);
    check.same_dtype(name, view.dtype, leader, leading.dtype);
  }
  void output(const char* name, const View& view, std::int64_t cols, unsigned in_place) const {
    if (cols == 0 && !view.present()) return;
    check.output(name, view, Types::HighPrecision, {leading.rows, cols}, in_place);
    check.same_dtype(name, view.dtype, leader, leading.dtype);
  }
};

template <class Args>
Alike check_shared(Checker& check, const Args& args) {
  const auto& [heads, norm, x] = std::tie(args.heads, args.norm, args.x);
  check_heads(check, heads, args.rotation.width, args.rotation.pairing, norm);
  if (x.cols != heads.cols()) check.refuse("x has {} columns, but its heads need {}", x.cols, heads.cols());
  const Alike alike{check, "x", x};
  if (heads.groups == 1) {
    alike.input("x", x.columns(0, heads.q_cols()), heads.q_cols(), kOfQ);
    alike.input("x", x.columns(heads.q_cols(), heads.k_cols()), heads.k_cols(), kOfK);
    alike.input("x", x.columns(heads.q_cols() + heads.k_cols(), heads.v_cols()), heads.v_cols(), kOfV);
  }
  if (x.rows > 1 && x.row_stride != 0 && x.row_stride < x.cols) {
    check.refuse("x has row_stride {}, but it must be at least its {} columns", x.row_stride, x.cols);
  }
  if (heads.groups > 1) alike.input("x", x, x.cols);
  check_tables(check, heads, args.rotation, x.rows);
  if (norm.span == NormSpan::None) {
    check.absent("a gamma", norm.q_gamma.present() || norm.k_gamma.present(), "norm.span is None");
  } else {
    check.input("q_gamma", norm.q_gamma, Types::HighPrecision,
                Extent{1, gamma_cols(norm.span, heads, heads.q_cols())});
    check.input("k_gamma", norm.k_gamma, Types::HighPrecision,
                Extent{1, gamma_cols(norm.span, heads, heads.k_cols())});
    check.same_dtype("k_gamma", norm.k_gamma.dtype, "q_gamma", norm.q_gamma.dtype);
  }
  return alike;
}

std::size_t check_backward(Checker& check, const QkNormBackward& args) {
  if (args.norm.span == NormSpan::None) check.refuse("norm.span is None, but it must be Head or AllHeads");
  const Alike alike = check_shared(check, args);
  constexpr unsigned kOfDq = 16, kOfDk = 32;
  alike.input("dq", args.dq, args.heads.q_cols(), kOfDq);
  alike.input("dk", args.dk, args.heads.k_cols(), kOfDk);
  alike.output("dq_in", args.dq_in, args.heads.q_cols(), kOfDq);
  alike.output("dk_in", args.dk_in, args.heads.k_cols(), kOfDk);
  if (args.dq_gamma.present())
    check.output("dq_gamma", args.dq_gamma, Types::HighPrecision, {1, args.norm.q_gamma.cols});
  if (args.dk_gamma.present())
    check.output("dk_gamma", args.dk_gamma, Types::HighPrecision, {1, args.norm.k_gamma.cols});
  return qk_norm_workspace_bytes(args.heads, args.x.rows);
}

}  // namespace

void check_heads(const Checker& check, const Heads& heads, int rotated, Pairing pairing, const QkNorm& norm) {
  if (heads.size < 1 || heads.size > numerics::kWidestHead) {
    check.refuse("heads.size is {}, but it must be from 1 to {}", heads.size, numerics::kWidestHead);
  }
  const double run = static_cast<double>(heads.queries) + heads.keys + heads.values;
  if (std::min(heads.groups, heads.queries) < 1 || std::min(heads.keys, heads.values) < 0 ||
      run * heads.groups * heads.size > kWidest) {
    check.refuse(
        "heads has {} groups of {} queries, {} keys and {} values, but it needs a query, no negative count "
        "and at "
        "most 2^28 elements",
        heads.groups, heads.queries, heads.keys, heads.values);
  }
  if (rotated < 0 || rotated > heads.size || rotated % 2 != 0) {
    check.refuse("the rotated width is {}, but it must be even and from 0 to the head's {}", rotated,
                 heads.size);
  }
  check.enumerator("pairing", pairing, Pairing::Interleaved);
  check.enumerator("the norm's span", norm.span, NormSpan::AllHeads);
  check.enumerator("gamma_mode", norm.gamma_mode, GammaMode::ZeroCenteredRounded);
  if (!(norm.epsilon >= 0.0F)) check.refuse("epsilon is {}, but it must be 0 or more", norm.epsilon);
  const std::int64_t most = std::int64_t{heads.groups} * std::max({heads.queries, heads.keys, heads.values});
  if (norm.span == NormSpan::AllHeads &&
      most * std::bit_ceil(std::max(static_cast<unsigned>(heads.size), 16U)) > numerics::kWidestSpan) {
    check.refuse(
        "a norm spans {} heads of {}, but at most {} elements, where a head counts as a power of two from 16 "
        "on",
        most, heads.size, numerics::kWidestSpan);
  }
}

void check_positions(const Checker& check, const ConstView& cos, const ConstView& sin, std::int64_t tokens) {
  if (cos.rows != sin.rows || (tokens > 0 && (cos.rows == 0 || tokens % cos.rows != 0))) {
    check.refuse(
        "cos and sin have {} and {} rows, but they need the same number, which divides the {} tokens",
        cos.rows, sin.rows, tokens);
  }
}

void check_rotary_grad(Checker& check, const RotaryGrad& source) {
  check_heads(check, source.heads, source.rotation.width, source.rotation.pairing);
  const Alike alike{check, "dq", source.dq};
  alike.input("dq", source.dq, source.heads.q_cols());
  alike.input("dk", source.dk, source.heads.k_cols());
  alike.input("dv", source.dv, source.heads.v_cols());
  check_tables(check, source.heads, source.rotation, source.dq.rows);
}

}  // namespace ops

void rotary_forward(const RotaryForward& args, const Context& context) {
  ops::Checker check("rotary_forward", ops::Mode::Call);
  const ops::Alike alike = ops::check_shared(check, args);
  alike.output("q", args.q, args.heads.q_cols(), ops::kOfQ);
  alike.output("k", args.k, args.heads.k_cols(), ops::kOfK);
  if (args.v.present()) alike.output("v", args.v, args.heads.v_cols(), ops::kOfV);
  check.finish(context);
  const ops::Trace trace(check.operation());
  plan::native_engine(check.operation(), check.device()).rotary(args, context);
}

void qk_norm_backward(const QkNormBackward& args, const Context& context) {
  ops::Checker check("qk_norm_backward", ops::Mode::Call);
  check.finish(context, ops::check_backward(check, args));
  const ops::Trace trace(check.operation());
  plan::native_engine(check.operation(), check.device()).qk_norm_backward(args, context);
}

std::size_t qk_norm_workspace_size(const QkNormBackward& args) {
  ops::Checker check("qk_norm_workspace_size", ops::Mode::Query);
  return ops::check_backward(check, args);
}

}  // namespace fuse8
