#include "support/rotary_reference.hpp"

#include <cmath>

namespace fuse8::reference {
namespace {

// For q, k and v: their columns in the packed row.
std::array<std::vector<Index>, 3> packed_columns(const Heads& heads) {
  std::array<std::vector<Index>, 3> columns;
  const int counts[] = {heads.queries, heads.keys, heads.values};
  for (Index next = 0; next < heads.cols();) {
    for (std::size_t part = 0; part < 3; ++part) {
      for (Index k = 0; k < Index{counts[part]} * heads.size; ++k) columns[part].push_back(next++);
    }
  }
  return columns;
}

// Calls `term(to, from, factor)` for each entry of the matrix that turns row i.
void each_term(const Rotary& rotary, Index i, Index cols,
               const std::function<void(Index, Index, double)>& term) {
  const step::Rotate& step = rotary.step;
  const Index half = step.width / 2;
  for (Index j = 0; j < cols; ++j) {
    const Index at = j % step.heads.size;
    if (at >= step.width) {
      term(j, j, 1);
      continue;
    }
    const bool halves = step.pairing == Pairing::Halves;
    const bool is_first = halves ? at < half : at % 2 == 0;
    const Index angle = step.angle_per_element ? at : halves ? at % half : at / 2;
    const Index row = i % rotary.cos.rows;
    term(j, j, rotary.cos.at(row, angle));
    term(j, j + (is_first ? 1 : -1) * (halves ? half : 1), (is_first ? -1 : 1) * rotary.sin.at(row, angle));
  }
}

// The norm of one part.
struct Normed {
  Normed(const Rotary& rotary, const Dense& x, const std::vector<Index>& columns, std::size_t part)
      : is_there(part < 2 && rotary.step.norm != NormSpan::None),
        span(rotary.step.norm == NormSpan::Head ? rotary.step.heads.size : std::ssize(columns)),
        values(tabulate(x.rows, std::ssize(columns), [&](Index i, Index j) { return x.at(i, columns[j]); })) {
    if (!is_there || columns.empty()) return;
    const double shift = rotary.step.gamma_mode == GammaMode::Plain ? 0 : 1;
    gamma = tabulate(1, span, [&](Index, Index j) { return rotary.gammas[part].at(0, j) + shift; });
    rsigma = means([&](Index i, Index j) { return values.at(i, j) * values.at(i, j); });
    for (double& value : rsigma.values) value = 1 / std::sqrt(value + rotary.step.epsilon);
  }

  [[nodiscard]] Dense means(const std::function<double(Index, Index)>& term) const {
    return tabulate(values.rows, values.cols / span, [&](Index i, Index s) {
      return sum(span, [&](Index k) { return term(i, s * span + k); }) / static_cast<double>(span);
    });
  }
  [[nodiscard]] double unit(Index i, Index j) const { return values.at(i, j) * rsigma.at(i, j / span); }
  [[nodiscard]] double at(Index i, Index j) const {
    return is_there ? unit(i, j) * gamma.at(0, j % span) : values.at(i, j);
  }

  bool is_there;
  Index span;
  Dense values, gamma, rsigma;
};

}  // namespace

Qkv Rotary::forward(const Dense& x) const {
  const auto columns = packed_columns(step.heads);
  Qkv out;
  for (std::size_t part = 0; part < 3; ++part) {
    const Normed z(*this, x, columns[part], part);
    out[part] = part == 2 ? z.values : Dense{x.rows, z.values.cols};
    for (Index i = 0; i < x.rows && part < 2; ++i) {
      each_term(*this, i, z.values.cols,
                [&](Index to, Index from, double factor) { out[part].at(i, to) += factor * z.at(i, from); });
    }
  }
  return out;
}

Rotary::Gradients Rotary::backward(const Dense& x, const Qkv& grads) const {
  const auto columns = packed_columns(step.heads);
  Gradients out{{x.rows, x.cols}, {Dense{1, gammas[0].cols}, Dense{1, gammas[1].cols}}};
  for (std::size_t part = 0; part < 3; ++part) {
    const Normed z(*this, x, columns[part], part);
    Dense dz = part == 2 ? grads[2] : Dense{x.rows, z.values.cols};
    for (Index i = 0; i < x.rows && part < 2; ++i) {
      each_term(*this, i, dz.cols, [&](Index to, Index from, double factor) {
        dz.at(i, from) += factor * grads[part].at(i, to);
      });
    }
    const bool is_normed = z.is_there && dz.cols > 0;
    const Dense means =
        is_normed ? z.means([&](Index i, Index j) { return dz.at(i, j) * z.at(i, j); }) : Dense{};
    for (Index i = 0; i < dz.rows; ++i) {
      for (Index j = 0; j < dz.cols; ++j) {
        double& dx = out.x.at(i, columns[part][j]) = dz.at(i, j);
        if (!is_normed) continue;
        out.gammas[part].at(0, j % z.span) += dx * z.unit(i, j);
        dx = z.rsigma.at(i, j / z.span) *
             (dx * z.gamma.at(0, j % z.span) - z.unit(i, j) * means.at(i, j / z.span));
      }
    }
  }
  return out;
}

}  // namespace fuse8::reference
