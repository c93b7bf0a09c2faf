// Casts and transposes that also sum each column.
#include <algorithm>
#include <cstddef>

#include "fuse8/quantize.hpp"
#include "fuse8/transpose.hpp"
#include "nvte/outputs.hpp"
#include "nvte/serve.hpp"
#include "transformer_engine/cast.h"
#include "transformer_engine/transpose.h"

namespace fuse8::nvte {
namespace {

// The arguments that all these operations share.
class DbiasCall {
 public:
  DbiasCall(Handle input, Handle output, Handle dbias, Scratch workspace, cudaStream_t stream)
      : x_("input", input),
        out_("output", output),
        dbias_("dbias", dbias),
        workspace_("workspace", workspace),
        call_(locate({&x_, &out_, &dbias_}, workspace_.data().data_ptr == nullptr)),
        stream_(stream) {}

  void cast() const { store(Values{plain_matrix(x_, call_)}); }

  void cast_grad(Activation f, const Operand& act_input) const {
    require_shape_of(x_, act_input);
    store(ActivationGrad{f, plain_matrix(x_, call_), plain_matrix(act_input, call_)});
  }

  void transpose_fp8() const {
    for (const Operand* tensor : {&x_, &out_}) {
      require_two_dims(*tensor);
      require_per_tensor_mode(*tensor);
    }
    const View x = raw_matrix(x_, call_);
    const View out = raw_matrix(out_, call_);
    const ColumnSums sums{plain_vector(dbias_, call_)};
    if (call_.query) {
      request(transpose_dbias_workspace_size(x, out, sums), sums);
    } else {
      // The output's scale_inv, not the input's, as in TransformerEngine.
      const void* scale_inv = stored_data(out_, call_).rowwise_scale_inv.data;
      transpose_dbias(x, static_cast<const float*>(scale_inv), out, sums, context());
    }
  }

 private:
  void store(const Source& source) const {
    const Output out = destination_like(x_, out_, call_);
    const ColumnSums sums{plain_vector(dbias_, call_)};
    if (call_.query) {
      request(quantize_dbias_workspace_size(source, out, sums), sums);
    } else {
      quantize_dbias(source, out, sums, context());
    }
  }

  // Rows of C floats, which is the form that TransformerEngine reports.
  void request(std::size_t bytes, const ColumnSums& sums) const {
    const std::size_t cols = std::max<std::size_t>(static_cast<std::size_t>(sums.out.cols), 1);
    const std::size_t row_bytes = cols * sizeof(float);
    workspace_.request(kNVTEFloat32, NVTEShape{{(bytes + row_bytes - 1) / row_bytes, cols}, 2});
  }

  [[nodiscard]] Context context() const { return {.stream = stream_, .workspace = as_workspace(workspace_)}; }

  Operand x_;
  Operand out_;
  Operand dbias_;
  Operand workspace_;
  Call call_;
  cudaStream_t stream_;
};

void cast_dbias(Handle input, Handle output, Handle dbias, Scratch workspace, cudaStream_t stream) {
  DbiasCall(input, output, dbias, workspace, stream).cast();
}

template <Activation F>
void grad_dbias(Handle input, Handle act_input, Handle output, Handle dbias, Scratch workspace,
                cudaStream_t stream) {
  DbiasCall(input, output, dbias, workspace, stream).cast_grad(F, Operand("act_input", act_input));
}

void fp8_dbias(Handle input, Handle output, Handle dbias, Scratch workspace, cudaStream_t stream) {
  DbiasCall(input, output, dbias, workspace, stream).transpose_fp8();
}

}  // namespace

extern "C" {

void nvte_quantize_dbias(NVTETensor input, NVTETensor output, NVTETensor dbias, NVTETensor workspace,
                         cudaStream_t stream) {
  serve<nvte_quantize_dbias>(__func__, cast_dbias, input, output, dbias, workspace, stream);
}
void nvte_quantize_dbias_dgelu(NVTETensor input, NVTETensor act_input, NVTETensor output, NVTETensor dbias,
                               NVTETensor workspace, cudaStream_t stream) {
  serve<nvte_quantize_dbias_dgelu>(__func__, grad_dbias<Activation::Gelu>, input, act_input, output, dbias,
                                   workspace, stream);
}
void nvte_quantize_dbias_dsilu(NVTETensor input, NVTETensor act_input, NVTETensor output, NVTETensor dbias,
                               NVTETensor workspace, cudaStream_t stream) {
  serve<nvte_quantize_dbias_dsilu>(__func__, grad_dbias<Activation::Silu>, input, act_input, output, dbias,
                                   workspace, stream);
}
void nvte_quantize_dbias_drelu(NVTETensor input, NVTETensor act_input, NVTETensor output, NVTETensor dbias,
                               NVTETensor workspace, cudaStream_t stream) {
  serve<nvte_quantize_dbias_drelu>(__func__, grad_dbias<Activation::Relu>, input, act_input, output, dbias,
                                   workspace, stream);
}
void nvte_quantize_dbias_dqgelu(NVTETensor input, NVTETensor act_input, NVTETensor output, NVTETensor dbias,
                                NVTETensor workspace, cudaStream_t stream) {
  serve<nvte_quantize_dbias_dqgelu>(__func__, grad_dbias<Activation::QuickGelu>, input, act_input, output,
                                    dbias, workspace, stream);
}
void nvte_quantize_dbias_dsrelu(NVTETensor input, NVTETensor act_input, NVTETensor output, NVTETensor dbias,
                                NVTETensor workspace, cudaStream_t stream) {
  serve<nvte_quantize_dbias_dsrelu>(__func__, grad_dbias<Activation::SquaredRelu>, input, act_input, output,
                                    dbias, workspace, stream);
}

void nvte_cast_transpose_dbias(NVTETensor input, NVTETensor output, NVTETensor dbias, NVTETensor workspace,
                               cudaStream_t stream) {
  serve<nvte_cast_transpose_dbias>(__func__, cast_dbias, input, output, dbias, workspace, stream);
}
void nvte_cast_transpose_dbias_dgelu(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                     NVTETensor dbias, NVTETensor workspace, cudaStream_t stream) {
  serve<nvte_cast_transpose_dbias_dgelu>(__func__, grad_dbias<Activation::Gelu>, input, act_input, output,
                                         dbias, workspace, stream);
}
void nvte_cast_transpose_dbias_dsilu(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                     NVTETensor dbias, NVTETensor workspace, cudaStream_t stream) {
  serve<nvte_cast_transpose_dbias_dsilu>(__func__, grad_dbias<Activation::Silu>, input, act_input, output,
                                         dbias, workspace, stream);
}
void nvte_cast_transpose_dbias_drelu(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                     NVTETensor dbias, NVTETensor workspace, cudaStream_t stream) {
  serve<nvte_cast_transpose_dbias_drelu>(__func__, grad_dbias<Activation::Relu>, input, act_input, output,
                                         dbias, workspace, stream);
}
void nvte_cast_transpose_dbias_dqgelu(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                      NVTETensor dbias, NVTETensor workspace, cudaStream_t stream) {
  serve<nvte_cast_transpose_dbias_dqgelu>(__func__, grad_dbias<Activation::QuickGelu>, input, act_input,
                                          output, dbias, workspace, stream);
}
void nvte_cast_transpose_dbias_dsrelu(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                      NVTETensor dbias, NVTETensor workspace, cudaStream_t stream) {
  serve<nvte_cast_transpose_dbias_dsrelu>(__func__, grad_dbias<Activation::SquaredRelu>, input, act_input,
                                          output, dbias, workspace, stream);
}

void nvte_fp8_transpose_dbias(NVTETensor input, NVTETensor output, NVTETensor dbias, NVTETensor workspace,
                              cudaStream_t stream) {
  serve<nvte_fp8_transpose_dbias>(__func__, fp8_dbias, input, output, dbias, workspace, stream);
}

}  // extern "C"
}  // namespace fuse8::nvte
