// A case at one shape: its buffers, its call of the C++ API, and what that should give in FP64.
#pragma once

#include "cli/machine.hpp"
#include "fuse8/fuse8.hpp"

namespace fuse8::cli {

inline constexpr float kEpsilon = 1e-5F;
// No power of two, so that a scale and its inverse cannot stand in for each other unnoticed.
inline constexpr float kScale = 5.5F;

// Those that peers and the check need. What a case does not use is left out.
struct Operands {
  View x{};     // Both halves, for a gated case.
  View grad{};  // dz, for a norm.
  View add{};   // The residual, or what is added to dx.
  View gamma{};
  View beta{};
  View mu{};
  View rsigma{};

  Output out{};  // z or dx, for a norm.
  View sum{};
  View dbias{};  // dbeta, for a norm.
  View dgamma{};
};

// A call of the C++ API that lacks only its context.
struct Operation {
  std::size_t workspace_bytes;
  std::function<void(const Context&)> run;
};

template <class Function, class... Args>
Operation bind(std::size_t workspace_bytes, Function function, Args... args) {
  return {workspace_bytes, [=](const Context& context) { function(args..., context); }};
}

// The same row or column of any matrix. A matrix with fewer rows repeats, and one that is left out is empty.
struct Line {
  Machine& machine;
  int64_t index;
  bool is_column = false;

  Dense operator()(const View& x) const {
    if (!x.present()) return {};
    return is_column ? machine.read(x, 0, index, {x.rows, 1})
                     : machine.read(x, index % x.rows, 0, {1, x.cols});
  }
};

// It takes consecutive pieces of memory from `base`. With a null one it only counts them.
class Problem {
 public:
  Problem(const Case& c, Shape extents, Formats formats, std::byte* base = nullptr, Device where = {});

  // The traffic that no implementation can avoid: each matrix and its block scales once, and current
  // scaling's read-only pass. Vectors are left out, as they are in the peers' published scores.
  [[nodiscard]] std::size_t least_bytes() const;

  View plain(DType type, Shape extents);
  View input(Shape extents, DType type) { return inputs.emplace_back(plain(type, extents)); }
  View input(Shape extents) { return input(extents, dtype); }
  View result(Shape extents, DType type) { return results.emplace_back(plain(type, extents)); }
  View result(Shape extents) { return result(extents, dtype); }
  // In the case's format and directions.
  Output output(Shape extents);

  const Case& test;
  Shape shape;
  DType dtype;
  DType out_dtype;
  Device device;
  std::size_t used = 0;
  float* scale = nullptr;  // Holds kScale. An FP8 transpose takes it as its inverse scale.

  std::vector<View> inputs;       // They get normal values.
  std::vector<View> results;      // They start as NaN.
  std::vector<Operands> tensors;  // One, but for the multi-tensor case.
  // Makes the other inputs, once those are filled.
  std::function<Operation()> prepare;
  std::function<Operation(Backend)> call;
  // A row before scaling and rounding; with a dbias, also a column.
  std::function<Dense(const Line&, const Operands&)> expected;
  // That of the terms that make a value, to which FP32's error is proportional. 0 if nothing cancels.
  double term_size = 16;

 private:
  std::byte* base_;
};

// Each operation's definition, in problems/.
void define_norm_forward(Problem& p, Operands& o);
void define_norm_backward(Problem& p, Operands& o);
void define_norm_then_add(Problem& p, Operands& o);
void define_transpose(Problem& p, Operands& o);
void define_cast(Problem& p, Operands& o);
void define_cast_many(Problem& p);
void define_rotary(Problem& p, Operands& o);
void define_loss(Problem& p, Operands& o);
void define_routed(Problem& p, Operands& o);

template <class T>
void upload(const Dense& values, const View& to) {
  const std::vector<T> codes(values.values.begin(), values.values.end());
  support::copy_bytes(to.data, codes.data(), codes.size() * sizeof(T), to.device);
}

// The shape of this width that moves about 200 MB.
Shape shape_of_width(const Case& c, int64_t width, Formats formats);

}  // namespace fuse8::cli
