// The cases as calls of the nvte ABI, in the forms that TransformerEngine's PyTorch layer uses.
#include <transformer_engine/activation.h>
#include <transformer_engine/cast.h>
#include <transformer_engine/normalization.h>
#include <transformer_engine/recipe.h>
#include <transformer_engine/transpose.h>

#include <array>
#include <filesystem>
#include <stdexcept>
#include <vector>

#include "cli/nvte_library.hpp"
#include "cli/provider.hpp"

namespace fuse8::cli {
namespace {

// "libfoo.so.2" gives "foo".
std::string short_name(const std::string& path) {
  std::string name = std::filesystem::path(path).filename().string();
  if (name.starts_with("lib")) name.erase(0, 3);
  return name.substr(0, name.find(".so"));
}

std::string function_name(const Case& c) {
  constexpr std::array kPlain{"gelu", "qgelu", "silu", "relu", "srelu", "sigmoid"};
  constexpr std::array kGated{"geglu", "qgeglu", "swiglu", "reglu", "sreglu", "glu"};
  return (c.is_gated() ? kGated : kPlain).at(static_cast<std::size_t>(c.f));
}

// Collects the library calls that make up one case.
class CallBuilder {
 public:
  CallBuilder(const NvteLibrary& library, const MachineInfo& machine, Pool& workspace, Pool& staging)
      : library_(library),
        workspace_(workspace),
        staging_(staging),
        handles_(std::make_shared<NvteHandles>(library)),
        stream_(static_cast<cudaStream_t>(machine.stream)),
        sm_count_(machine.processors) {}

  Call build(const Case& c, const BufferSet& set) {
    const Operands& o = set.tensors.front();
    call_.leeway.any_scale = true;  // Until a step takes a config.
    switch (c.op) {
      case Op::NormForward:
        add_forward(c, o);
        break;
      case Op::NormBackward:
        add_backward(c, o);
        break;
      case Op::Transpose:
        add_transpose(c, o);
        break;
      case Op::Cast:
        add_cast(c, o);
        break;
      case Op::CastMany:
        add_cast_many(set);
        break;
      default:
        add_activation(c, o);
    }
    call_.run = [steps = steps_, handles = handles_] {
      for (const Work& step : steps) step();
    };
    return call_;
  }

 private:
  // Binds a function to all its arguments but the stream.
  template <class Function, class... Args>
  [[nodiscard]] Work bound(const std::string& name, Args... args) const {
    return
        [function = library_.find<Function>(name), stream = stream_, args...] { function(args..., stream); };
  }

  template <class Function, class... Args>
  void add(const std::string& name, Args... args) {
    steps_.push_back(bound<Function>(name, args...));
  }

  // While `workspace` is empty, the step is a query.
  void add_queried(const Work& step, NVTETensor workspace) {
    step();
    const std::size_t bytes = handles_->bytes_of(workspace);
    call_.workspace = {workspace_.reserve(bytes), bytes};
    handles_->attach(workspace, call_.workspace.data);
    steps_.push_back(step);
  }

  template <class Function, class... Args>
  void add_with_workspace(const std::string& name, Args... args) {
    NVTETensor workspace = handles_->empty();
    add_queried(bound<Function>(name, args..., workspace), workspace);
  }

  template <class Function, class... Args>
  void add_norm(const std::string& name, Args... args) {
    NVTETensor workspace = handles_->empty();
    add_queried(bound<Function>(name, args..., workspace, sm_count_, false), workspace);
  }

  NVTETensor matrix(const View& view) { return handles_->matrix(view); }
  NVTETensor vector(const View& view) { return handles_->vector(view); }
  NVTETensor output(const Operands& o) { return handles_->output(o.out, o.scale); }

  void add_norm_into(const Case& c, const Operands& o, NVTETensor z) {
    if (c.norm == Norm::Layer) {
      add_norm<decltype(nvte_layernorm_fwd)>("nvte_layernorm_fwd", matrix(o.x), vector(o.gamma),
                                             vector(o.beta), kEpsilon, z, vector(o.mu), vector(o.rsigma));
    } else {
      add_norm<decltype(nvte_rmsnorm_fwd)>("nvte_rmsnorm_fwd", matrix(o.x), vector(o.gamma), kEpsilon, z,
                                           vector(o.rsigma));
    }
  }

  void add_forward(const Case& c, const Operands& o) {
    if (c.add) throw std::runtime_error("the nvte ABI has no residual add");
    if (c.scaling == Scaling::Current) return add_forward_in_two(c, o);
    try {
      add_norm_into(c, o, output(o));
    } catch (const std::runtime_error&) {
      if (!c.has_block_scales()) throw;
      add_forward_in_two(c, o);
    }
  }

  // The norm writes high precision, and finds the amax if one is needed. A cast follows.
  void add_forward_in_two(const Case& c, const Operands& o) {
    Output between;
    between.rowwise = o.x;
    between.rowwise.data =
        staging_.reserve(static_cast<std::size_t>(o.x.rows * o.x.cols * size_of(o.x.dtype)));
    between.amax = o.out.amax;
    if (between.amax != nullptr) add<decltype(nvte_memset)>("nvte_memset", between.amax, 0, sizeof(float));
    add_norm_into(c, o, handles_->output(between, nullptr));
    add_quantize(c, o, matrix(between.rowwise));
    call_.leeway.rounds_twice = true;
  }

  void add_backward(const Case& c, const Operands& o) {
    NVTETensor dz = matrix(o.grad);
    NVTETensor x = matrix(o.x);
    NVTETensor rsigma = vector(o.rsigma);
    NVTETensor gamma = vector(o.gamma);
    NVTETensor dx = matrix(o.out.rowwise);
    NVTETensor dgamma = vector(o.dgamma);
    if (c.norm == Norm::Layer && c.add) {
      add_norm<decltype(nvte_layernorm_bwd_add)>("nvte_layernorm_bwd_add", dz, x, matrix(o.add), vector(o.mu),
                                                 rsigma, gamma, dx, dgamma, vector(o.dbias));
    } else if (c.norm == Norm::Layer) {
      add_norm<decltype(nvte_layernorm_bwd)>("nvte_layernorm_bwd", dz, x, vector(o.mu), rsigma, gamma, dx,
                                             dgamma, vector(o.dbias));
    } else if (c.add) {
      add_norm<decltype(nvte_rmsnorm_bwd_add)>("nvte_rmsnorm_bwd_add", dz, x, matrix(o.add), rsigma, gamma,
                                               dx, dgamma);
    } else {
      add_norm<decltype(nvte_rmsnorm_bwd)>("nvte_rmsnorm_bwd", dz, x, rsigma, gamma, dx, dgamma);
    }
    call_.leeway.rounds_twice = c.add;  // When the library hands the call to cuDNN.
  }

  void add_transpose(const Case& c, const Operands& o) {
    float* const scale_inv = c.fp8 ? o.scale : nullptr;
    NVTETensor x = handles_->matrix(o.x, scale_inv);
    NVTETensor out = handles_->matrix(o.out.columnwise, scale_inv);
    if (c.dbias) {
      add_with_workspace<decltype(nvte_fp8_transpose_dbias)>("nvte_fp8_transpose_dbias", x, out,
                                                             vector(o.dbias));
    } else {
      add<decltype(nvte_transpose)>("nvte_transpose", x, out);
    }
  }

  // Under current scaling the amax is known by now, and the cast must not look for it again.
  void add_quantize(const Case& c, const Operands& o, NVTETensor x) {
    NVTEQuantizationConfig config = handles_->config(o.out.rule);
    call_.leeway.any_scale = false;
    Output out = o.out;
    if (c.scaling == Scaling::Current) {
      add<decltype(nvte_compute_scale_from_amax)>("nvte_compute_scale_from_amax", output(o), config);
      out.amax = nullptr;
    }
    add<decltype(nvte_quantize_v2)>("nvte_quantize_v2", x, handles_->output(out, o.scale), config);
  }

  void add_cast(const Case& c, const Operands& o) {
    NVTETensor x = matrix(o.x);
    if (c.dbias) {
      add_with_workspace<decltype(nvte_quantize_dbias)>("nvte_quantize_dbias", x, output(o), vector(o.dbias));
      return;
    }
    if (c.scaling == Scaling::Current) add<decltype(nvte_compute_amax)>("nvte_compute_amax", x, output(o));
    add_quantize(c, o, x);
  }

  void add_cast_many(const BufferSet& set) {
    std::vector<NVTETensor> inputs;
    std::vector<NVTETensor> outputs;
    for (const Operands& o : set.tensors) {
      inputs.push_back(matrix(o.x));
      outputs.push_back(output(o));
    }
    auto* const function = library_.find<decltype(nvte_multi_cast_transpose)>("nvte_multi_cast_transpose");
    steps_.emplace_back([function, inputs, outputs, stream = stream_]() mutable {
      function(inputs.size(), inputs.data(), outputs.data(), stream);
    });
  }

  // All activations of one form have the signature of GELU's.
  void add_activation(const Case& c, const Operands& o) {
    const std::string f = function_name(c);
    NVTETensor x = matrix(o.x);
    if (!o.grad.present()) {
      add<decltype(nvte_gelu)>("nvte_" + f, x, output(o));
    } else if (c.dbias) {
      add_with_workspace<decltype(nvte_quantize_dbias_dgelu)>("nvte_quantize_dbias_d" + f, matrix(o.grad), x,
                                                              output(o), vector(o.dbias));
    } else {
      const bool dual = c.is_gated() && c.scaling == Scaling::PerTensor;
      add<decltype(nvte_dgelu)>("nvte_d" + f + (dual ? "_cast_transpose" : ""), matrix(o.grad), x, output(o));
    }
  }

  const NvteLibrary& library_;
  Pool& workspace_;
  Pool& staging_;
  std::shared_ptr<NvteHandles> handles_;
  cudaStream_t stream_;
  int sm_count_;
  std::vector<Work> steps_;
  Call call_;
};

class NvteProvider final : public Provider {
 public:
  NvteProvider(const Machine& machine, const std::string& library, const std::string& overlay)
      : Provider(overlay.empty() ? short_name(library) : short_name(library) + "+" + short_name(overlay)),
        machine_(machine.info()),
        library_(library, overlay),
        workspace_(machine_.device, kFirstWorkspaceBytes),
        staging_(machine_.device, kFirstWorkspaceBytes) {}

  Call prepare(const Case& c, const BufferSet& set) override {
    return CallBuilder(library_, machine_, workspace_, staging_).build(c, set);
  }

 private:
  MachineInfo machine_;
  NvteLibrary library_;
  Pool workspace_;
  Pool staging_;
};

}  // namespace

std::unique_ptr<Provider> make_nvte_provider(const Machine& machine, const std::string& library,
                                             const std::string& overlay) {
  return std::make_unique<NvteProvider>(machine, library, overlay);
}

}  // namespace fuse8::cli
