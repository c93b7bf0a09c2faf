// Norm calls over random data, which check their own results.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fuse8/norm.hpp"
#include "harness/sources.hpp"

namespace fuse8::test {

inline constexpr Norm kNorms[] = {Norm::Layer, Norm::Rms};

// Whether forward adds a residual, and where the sum goes.
enum class Residual : std::uint8_t { None, Separate, SumOverX, SumOverResidual };
enum class Dx : std::uint8_t { Separate, OverDz, OverAdd };

struct ForwardSpec {
  Shape shape{};
  NormOptions options{};
  DType dtype = DType::BF16;
  DType weights = DType::BF16;
  OutputSpec z{};
  bool beta = true;  // LayerNorm only.
  Residual residual = Residual::None;
  Distribution x{.center = 1};
  int sm_budget = 0;
};

struct BackwardSpec {
  Shape shape{};
  NormOptions options{};
  DType dtype = DType::BF16;
  DType weights = DType::BF16;  // Of gamma, and unless they accumulate, of its gradients.
  DType dz = DType::BF16;       // Of `add` too.
  bool dgamma = true;
  bool dbeta = true;  // LayerNorm only.
  bool accumulate = false;
  bool add = false;
  Dx dx = Dx::Separate;
  Distribution x{.center = 1};
  int sm_budget = 0;
};

std::string describe(const ForwardSpec& spec);
std::string describe(const BackwardSpec& spec);

// The buffers are public so that a test can set its own values. Those that the spec leaves out are null.
struct Forward {
  Forward(Arena& arena, const ForwardSpec& wanted);
  void operator()(Context context = {}) const;
  void check() const;
  // Quantizing a `Normalized` source with the stored statistics gives the same bits.
  void check_recomputation() const;

  ForwardSpec spec;
  Matrix* x;
  Matrix* gamma;
  Matrix* rsigma;
  TestOutput z;
  Matrix* beta = nullptr;
  Matrix* mu = nullptr;
  Matrix* residual = nullptr;
  Matrix* sum = nullptr;
  NormForward args{};
  Workspace workspace{};
};

struct Backward {
  Backward(Arena& arena, const BackwardSpec& wanted);
  // Derives mu and rsigma from x.
  void set_statistics() const;
  void operator()(Context context = {}) const;
  void check() const;

  BackwardSpec spec;
  Matrix* x;
  Matrix* dz;
  Matrix* gamma;
  Matrix* rsigma;
  Matrix* mu = nullptr;
  Matrix* add = nullptr;
  Matrix* dx = nullptr;
  std::optional<TestSums> dgamma{};
  std::optional<TestSums> dbeta{};
  NormBackward args{};
  Workspace workspace{};
};

// Runs the call on new buffers, and checks its results and that `served_by` served it.
void check_norm(Device device, const ForwardSpec& spec, Backend served_by = Backend::Native);
void check_norm(Device device, const BackwardSpec& spec, Backend served_by = Backend::Native);
void check_norm(Arena& arena, const ForwardSpec& spec);
void check_norm(Arena& arena, const BackwardSpec& spec);

// Checks the call against FP64, and then calls with these row counts whose inputs repeat its rows: each row
// must keep its bits. That makes large shapes cheap to check. Forward's rowwise blocks must be one row high.
void check_in_batches(Device device, const ForwardSpec& spec, const std::vector<Index>& batches);
void check_in_batches(Device device, const BackwardSpec& spec, const std::vector<Index>& batches);

}  // namespace fuse8::test
