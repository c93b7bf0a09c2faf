// The cases as calls of the nvte ABI, in the forms that TransformerEngine's PyTorch layer uses.
#include <transformer_engine/activation.h>
#include <transformer_engine/cast.h>
#include <transformer_engine/normalization.h>
#include <transformer_engine/recipe.h>
#include <transformer_engine/transpose.h>

#include <filesystem>

#include "cli/nvte_library.hpp"

namespace fuse8::cli {
namespace {

struct Peer {
  const Machine& machine;
  NvteLibrary library;
  Pool workspace{machine.device, kFirstWorkspaceBytes};
  Pool staging{machine.device, kFirstWorkspaceBytes};
};

// Collects the library calls that make up one case.
class CallBuilder : NvteHandles {
 public:
  CallBuilder(Peer& peer, const Problem& problem)
      : NvteHandles(peer.library),
        peer_(peer),
        c_(problem.test),
        o_(problem.tensors[0]),
        scale_(problem.scale) {}

  Call build(const Problem& problem) {
    if (c_.op == Op::NormForward) add_forward();
    if (c_.op == Op::NormBackward) add_backward();
    if (c_.op == Op::Transpose) add_transpose();
    if (c_.op == Op::Cast) add_cast();
    if (c_.op == Op::CastMany) add_cast_many(problem);
    if (c_.op > Op::CastMany) add_activation();
    call_.run = [steps = steps_, handles = owned] {
      for (const Work& step : steps) step();
    };
    return call_;
  }

 private:
  // Binds a function to all its arguments but the stream.
  template <class Function, class... Args>
  [[nodiscard]] Work bound(const Symbol<Function>& symbol, Args... args) const {
    return [function = library[symbol], stream = static_cast<cudaStream_t>(peer_.machine.stream), args...] {
      function(args..., stream);
    };
  }
  void add(const auto& symbol, auto... args) { steps_.push_back(bound(symbol, args...)); }

  // While its workspace is empty, a step is a query. A norm has two more arguments after that.
  template <bool kIsNorm = false>
  void add_queried(const auto& symbol, auto... args) {
    NVTETensor workspace = empty();
    Work step;
    if constexpr (kIsNorm) step = bound(symbol, args..., workspace, peer_.machine.processors, false);
    if constexpr (!kIsNorm) step = bound(symbol, args..., workspace);
    step();
    call_.workspace = attach(workspace, peer_.workspace);
    steps_.push_back(step);
  }

  NVTETensor result() { return output(o_.out, scale_); }

  void add_norm_into(NVTETensor z) {
    const auto [x, gamma, rsigma] = std::array{matrix(o_.x), vector(o_.gamma), vector(o_.rsigma)};
    if (c_.norm == Norm::Rms)
      return add_queried<true>(FUSE8_NVTE(nvte_rmsnorm_fwd), x, gamma, kEpsilon, z, rsigma);
    add_queried<true>(FUSE8_NVTE(nvte_layernorm_fwd), x, gamma, vector(o_.beta), kEpsilon, z, vector(o_.mu),
                      rsigma);
  }

  void add_forward() {
    if (c_.add) throw std::runtime_error("the nvte ABI has no residual add");
    try {
      if (c_.scaling != Scaling::Current) return add_norm_into(result());
    } catch (const std::runtime_error&) {
      if (!c_.has_block_scales()) throw;
    }
    // The norm writes high precision, and finds the amax if one is needed. A cast follows.
    Output between{.rowwise = o_.x, .amax = o_.out.amax};
    between.rowwise.data = peer_.staging.reserve(bytes_of(o_.x));
    if (between.amax != nullptr) add(FUSE8_NVTE(nvte_memset), between.amax, 0, sizeof(float));
    add_norm_into(output(between, nullptr));
    add_quantize(matrix(between.rowwise));
    call_.rounds_twice = true;
  }

  void add_backward() {
    const auto [dz, x, addend, dx] =
        std::array{matrix(o_.grad), matrix(o_.x), matrix(o_.add), matrix(o_.out.rowwise)};
    const auto [mu, rsigma, gamma, dgamma, dbeta] =
        std::array{vector(o_.mu), vector(o_.rsigma), vector(o_.gamma), vector(o_.dgamma), vector(o_.dbias)};
    call_.rounds_twice = c_.add;  // When the library hands the call to cuDNN.
    if (c_.norm == Norm::Layer) {
      c_.add ? add_queried<true>(FUSE8_NVTE(nvte_layernorm_bwd_add), dz, x, addend, mu, rsigma, gamma, dx,
                                 dgamma, dbeta)
             : add_queried<true>(FUSE8_NVTE(nvte_layernorm_bwd), dz, x, mu, rsigma, gamma, dx, dgamma, dbeta);
    } else {
      c_.add ? add_queried<true>(FUSE8_NVTE(nvte_rmsnorm_bwd_add), dz, x, addend, rsigma, gamma, dx, dgamma)
             : add_queried<true>(FUSE8_NVTE(nvte_rmsnorm_bwd), dz, x, rsigma, gamma, dx, dgamma);
    }
  }

  void add_transpose() {
    float* const scale_inv = c_.fp8 ? scale_ : nullptr;
    const auto [x, out] = std::array{matrix(o_.x, scale_inv), matrix(o_.out.columnwise, scale_inv)};
    c_.dbias ? add_queried(FUSE8_NVTE(nvte_fp8_transpose_dbias), x, out, vector(o_.dbias))
             : add(FUSE8_NVTE(nvte_transpose), x, out);
  }

  // Under current scaling the amax is known by now, and the cast must not look for it again.
  void add_quantize(NVTETensor x) {
    NVTEQuantizationConfig rule = config(o_.out.rule);
    Output out = o_.out;
    if (c_.scaling == Scaling::Current) {
      add(FUSE8_NVTE(nvte_compute_scale_from_amax), result(), rule);
      out.amax = nullptr;
    }
    add(FUSE8_NVTE(nvte_quantize_v2), x, output(out, scale_), rule);
  }

  void add_cast() {
    if (c_.dbias)
      return add_queried(FUSE8_NVTE(nvte_quantize_dbias), matrix(o_.x), result(), vector(o_.dbias));
    if (c_.scaling == Scaling::Current) add(FUSE8_NVTE(nvte_compute_amax), matrix(o_.x), result());
    add_quantize(matrix(o_.x));
  }

  void add_cast_many(const Problem& problem) {
    const auto inputs = std::make_shared<std::vector<NVTETensor>>(),
               outputs = std::make_shared<std::vector<NVTETensor>>();
    for (const Operands& one : problem.tensors) {
      inputs->push_back(matrix(one.x));
      outputs->push_back(output(one.out, scale_));
    }
    owned.insert(owned.end(), {inputs, outputs});
    add(FUSE8_NVTE(nvte_multi_cast_transpose), inputs->size(), inputs->data(), outputs->data());
  }

  // All activations of one form have the signature of GELU's.
  void add_activation() {
    constexpr std::array kPlain{"gelu", "qgelu", "silu"}, kGated{"geglu", "qgeglu", "swiglu"};
    const std::string f = (c_.is_gated() ? kGated : kPlain).at(static_cast<std::size_t>(c_.f));
    const auto [x, grad] = std::array{matrix(o_.x), matrix(o_.grad)};
    if (!o_.grad.present()) return add(Symbol<decltype(nvte_gelu)>{"nvte_" + f}, x, result());
    if (c_.dbias)
      return add_queried(Symbol<decltype(nvte_quantize_dbias_dgelu)>{"nvte_quantize_dbias_d" + f}, grad, x,
                         result(), vector(o_.dbias));
    const bool dual = c_.is_gated() && c_.scaling == Scaling::PerTensor;
    add(Symbol<decltype(nvte_dgelu)>{"nvte_d" + f + (dual ? "_cast_transpose" : "")}, grad, x, result());
  }

  Peer& peer_;
  const Case& c_;
  const Operands& o_;
  float* scale_;
  std::vector<Work> steps_;
  Call call_;
};

// "libfoo.so.2" gives "foo".
std::string short_name(const std::string& path) {
  std::string name = std::filesystem::path(path).filename().string();
  if (name.starts_with("lib")) name.erase(0, 3);
  return name.substr(0, name.find(".so"));
}

}  // namespace

Provider nvte_provider(const Machine& machine, const std::string& library, const std::string& overlay) {
  const auto peer = std::make_shared<Peer>(Peer{machine, {library, overlay}});
  return {fmt::format("{}{}{}", short_name(library), overlay.empty() ? "" : "+", short_name(overlay)),
          [peer](const Problem& problem) { return CallBuilder(*peer, problem).build(problem); }};
}

}  // namespace fuse8::cli
