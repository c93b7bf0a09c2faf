#include "ops/check_source.hpp"

#include "numerics/activations.hpp"
#include "ops/check_output.hpp"
#include "ops/check_rotary.hpp"

namespace fuse8::ops {
namespace {

void check_first(Checker& check, const char* name, const ConstView& view, unsigned in_place = kElementwise) {
  check.input(name, view, Types::HighPrecision, {}, in_place);
}

void check_alike(Checker& check, const char* name, const ConstView& view, const char* first_name,
                 const ConstView& first, unsigned in_place = kElementwise) {
  check.input(name, view, Types::HighPrecision, Extent{first.rows, first.cols}, in_place);
  check.same_dtype(name, view.dtype, first_name, first.dtype);
}

void check_matrices(Checker& check, const Values& s) { check_first(check, "x", s.x); }

void check_matrices(Checker& check, const Activated& s) { check_first(check, "x", s.x); }

void check_matrices(Checker& check, const ActivationGrad& s) {
  check_first(check, "x", s.x);
  check_alike(check, "grad", s.grad, "x", s.x);
}

void check_matrices(Checker& check, const Gated& s) {
  check_first(check, "a", s.a);
  check_alike(check, "b", s.b, "a", s.a);
}

// Never in place: a row of 2H narrower values can fill the very bytes of an input row, but in other places.
void check_matrices(Checker& check, const GatedGrad& s) {
  check_first(check, "a", s.a, 0);
  check_alike(check, "b", s.b, "a", s.a, 0);
  check_alike(check, "grad", s.grad, "a", s.a, 0);
}

void check_matrices(Checker& check, const Normalized& s) {
  check_first(check, "x", s.x);
  check_weights(check, s.gamma, s.beta, s.gamma_mode, s.x.cols);
  if (s.mu.present()) check.input("mu", s.mu, Types::F32, Extent{1, s.x.rows});
  check.input("rsigma", s.rsigma, Types::F32, Extent{1, s.x.rows});
}

void check_matrices(Checker& check, const Dequantized& s) {
  check.input("data", s.data, Types::Fp8, {}, kElementwise);
  check.enumerator("direction", s.direction, Direction::Columnwise);
  check_scaling(check, s.scaling, s.swizzled);
  // Transposed data is the rowwise data of the transposed matrix, scales included.
  const Direction direction = numerics::is_mx(s.scaling) ? s.direction : Direction::Rowwise;
  check_scales(check, "scale_inv", s.scale_inv, s.scaling, direction, {s.data.rows, s.data.cols},
               Access::Read);
}

void check_matrices(Checker& check, const RotaryGrad& s) { check_rotary_grad(check, s); }

}  // namespace

void check_weights(Checker& check, const ConstView& gamma, const ConstView& beta, GammaMode mode,
                   std::int64_t cols) {
  check.enumerator("gamma_mode", mode, GammaMode::ZeroCenteredRounded);
  check.input("gamma", gamma, Types::HighPrecision, Extent{1, cols});
  if (beta.present()) {
    check.input("beta", beta, Types::HighPrecision, Extent{1, cols});
    check.same_dtype("beta", beta.dtype, "gamma", gamma.dtype);
  }
}

void check_source(Checker& check, const Source& source) {
  std::visit(
      [&](const auto& s) {
        if constexpr (requires { s.f; }) check.enumerator("activation f", s.f, numerics::kLastActivation);
        check_matrices(check, s);
      },
      source);
}

}  // namespace fuse8::ops
