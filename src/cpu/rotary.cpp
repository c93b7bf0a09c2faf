// Rotary embedding, a head at a time.
#include <array>

#include "cpu/column_partials.hpp"
#include "cpu/operations.hpp"
#include "cpu/parallel.hpp"
#include "cpu/tile_source.hpp"
#include "numerics/norm.hpp"
#include "numerics/rotary.hpp"

namespace fuse8::cpu {
namespace {

using numerics::HeadPlace;
using numerics::kK;
using numerics::kQ;
using numerics::kV;

static_assert(numerics::kWidestHead <= kLongestRun, "a head is one run");
using Head = std::array<float, numerics::kWidestHead>;

// One token's angles.
class Angles {
 public:
  Angles(const Rotation& rotation, Index row) : pairs_(numerics::pairs_of(rotation)) {
    if (rotation.width == 0) return;
    load_run(rotation.cos, row % rotation.cos.rows, 0, rotation.cos.cols, cos_.data());
    load_run(rotation.sin, row % rotation.sin.rows, 0, rotation.sin.cols, sin_.data());
  }

  void turn(Head& x, bool back) const {
    for (int pair = 0; pair < pairs_.count; ++pair) {
      const int first = pairs_.first(pair), second = pairs_.second(pair);
      const int of_first = pairs_.angle(first), of_second = pairs_.angle(second);
      const float a = x[first], b = x[second];
      x[first] = numerics::turned(a, b, cos_[of_first], sin_[back ? of_second : of_first], !back);
      x[second] = numerics::turned(b, a, cos_[of_second], sin_[back ? of_first : of_second], back);
    }
  }

 private:
  numerics::Pairs pairs_;
  Head cos_;
  Head sin_;
};

// The heads that one norm covers in a row; without a norm, one head.
class Span {
 public:
  Span(const Heads& heads, const QkNorm& norm, const ConstView& x, Index row, HeadPlace first)
      : heads_(heads), norm_(norm), x_(x), row_(row), first_(first) {}

  [[nodiscard]] int part() const { return first_.part; }
  [[nodiscard]] int count() const {
    return norm_.span == NormSpan::AllHeads ? heads_.groups * numerics::heads_in_group(heads_, part()) : 1;
  }
  [[nodiscard]] Index col(int k) const { return Index{first_.index + k} * heads_.size; }

  void load_x(int k, Head& values) const {
    const Index packed = numerics::packed_head(heads_, {part(), first_.index + k});
    load_run(x_, row_, packed * heads_.size, heads_.size, values.data());
  }
  void load_gamma(int k, Head& values) const {
    cpu::load_gamma(part() == kQ ? norm_.q_gamma : norm_.k_gamma, norm_.gamma_mode, Index{k} * heads_.size,
                    heads_.size, values.data());
  }

  // The mean of x times what `load_other` gives.
  template <class Load>
  [[nodiscard]] float mean_with_x(const Load& load_other) const {
    double sum = 0.0;
    Head x, other;
    for (int k = 0; k < count(); ++k) {
      load_x(k, x);
      load_other(k, other);
      for (int j = 0; j < heads_.size; ++j) sum += static_cast<double>(x[j]) * other[j];
    }
    return static_cast<float>(sum / (count() * heads_.size));
  }
  [[nodiscard]] float rsigma() const {
    return numerics::inverse_sigma(mean_with_x([&](int k, Head& x) { load_x(k, x); }), norm_.epsilon);
  }

 private:
  const Heads& heads_;
  const QkNorm& norm_;
  const ConstView& x_;
  Index row_;
  HeadPlace first_;
};

template <class Args, class Body>
void for_each_span(const Args& args, Index row, int part, const Body& body) {
  for (int index = 0; index < args.heads.groups * numerics::heads_in_group(args.heads, part);) {
    const Span span(args.heads, args.norm, args.x, row, {part, index});
    body(span);
    index += span.count();
  }
}

void rotate_span(const RotaryForward& args, const Angles& angles, Index row, const Span& span,
                 const View& out) {
  const bool has_norm = args.norm.span != NormSpan::None && span.part() != kV;
  const float rsigma = has_norm ? span.rsigma() : 1.0F;
  Head x, gamma;
  for (int k = 0; k < span.count(); ++k) {
    span.load_x(k, x);
    if (has_norm) {
      span.load_gamma(k, gamma);
      kernels().multiply_all(x.data(), rsigma, args.heads.size);
      kernels().multiply(x.data(), gamma.data(), args.heads.size);
    }
    if (span.part() != kV) angles.turn(x, false);
    store_run(out, row, span.col(k), args.heads.size, x.data());
  }
}

// `dgamma` is null, or gets the span's terms.
void differentiate_span(const QkNormBackward& args, const Angles& angles, Index row, const Span& span,
                        float* dgamma) {
  const int size = args.heads.size;
  Head x, dz, d;
  const auto load_d = [&](int k, Head& values) {
    load_run(span.part() == kQ ? args.dq : args.dk, row, span.col(k), size, dz.data());
    angles.turn(dz, true);
    span.load_gamma(k, values);
    kernels().multiply(values.data(), dz.data(), size);
  };
  const float rsigma = span.rsigma();
  const float mean_dy = span.mean_with_x(load_d) * rsigma;
  for (int k = 0; k < span.count(); ++k) {
    span.load_x(k, x);
    load_d(k, d);
    for (int j = 0; j < size; ++j) {
      if (dgamma != nullptr) dgamma[k * size + j] += dz[j] * x[j] * rsigma;
      d[j] = numerics::norm_input_grad(d[j], x[j] * rsigma, 0.0F, mean_dy, rsigma);
    }
    store_run(span.part() == kQ ? args.dq_in : args.dk_in, row, span.col(k), size, d.data());
  }
}

}  // namespace

void run_rotary(const RotaryForward& args) {
  const View* const outputs[] = {&args.q, &args.k, &args.v};
  parallel_for(args.x.rows, args.x.rows * args.x.cols, [&](Index row) {
    const Angles angles(args.rotation, row);
    for (const int part : {kQ, kK, kV}) {
      if (!outputs[part]->present()) continue;
      for_each_span(args, row, part,
                    [&](const Span& span) { rotate_span(args, angles, row, span, *outputs[part]); });
    }
  });
}

void run_qk_norm_backward(const QkNormBackward& args, const Workspace& workspace) {
  const Index shares = qk_norm_shares(args.heads, args.x.rows);
  for (const int part : {kQ, kK}) {
    const View& dgamma = part == kQ ? args.dq_gamma : args.dk_gamma;
    const ColumnPartials partials({dgamma}, workspace, shares);
    parallel_for(shares, args.x.rows * args.x.cols, [&](Index share) {
      float* const sums = partials.wanted() ? partials.at(share, 0) : nullptr;
      std::fill_n(sums, dgamma.cols, 0.0F);
      for (Index row = share; row < args.x.rows; row += shares) {
        const Angles angles(args.rotation, row);
        for_each_span(args, row, part,
                      [&](const Span& span) { differentiate_span(args, angles, row, span, sums); });
      }
    });
    partials.finish();
  }
}

void fill(const RotaryGrad& s, const Tile& tile) {
  const ConstView* const grads[] = {&s.dq, &s.dk, &s.dv};
  const Index size = s.heads.size;
  Head values;
  for (Index i = 0; i < tile.rows; ++i) {
    const Angles angles(s.rotation, tile.row + i);
    for (Index j = 0; j < tile.cols;) {
      const auto [part, index] = numerics::unpacked_head(s.heads, static_cast<int>((tile.col + j) / size));
      load_run(*grads[part], tile.row + i, index * size, size, values.data());
      if (part != kV) angles.turn(values, true);
      const Index at = (tile.col + j) % size;
      const Index count = std::min(size - at, tile.cols - j);
      std::copy_n(&values[at], count, tile.line(i) + j);
      j += count;
    }
  }
}

}  // namespace fuse8::cpu
