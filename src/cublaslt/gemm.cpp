// cuBLASLt is column-major, so it computes out^T = b a^T: its A is our b. That is the TN form, the only one
// that FP8 has on Hopper, and the reason why backward needs transposed copies.
#include <algorithm>
#include <array>
#include <map>
#include <memory>

#include "core/fail.hpp"
#include "cublaslt/backend.hpp"
#include "cublaslt/library.hpp"

namespace fuse8::cublaslt {
namespace {

// cublasLtMatmulMatrixScale_t. The header of CUDA 12.8 lacks the last two, which a newer library still
// serves.
enum ScaleMode : std::int32_t { kScalar = 0, kVector32E8M0 = 2, kVector128 = 4, kBlock128 = 5 };

ScaleMode scale_mode(const Format& format) {
  if (!format.is_blockwise()) return kScalar;
  if (format.scale_type == ScaleType::E8M0) return kVector32E8M0;
  return format.block_rows == 1 ? kVector128 : kBlock128;
}

cudaDataType_t data_type(DType dtype) {
  constexpr cudaDataType_t kTypes[] = {CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF, CUDA_R_8F_E4M3, CUDA_R_8F_E5M2};
  return kTypes[static_cast<int>(dtype)];
}

// Up to the 256 bytes beyond which it does not matter.
std::uint32_t alignment_of(const Gemm& args) {
  std::uintptr_t bits = 256;
  for (const ConstView& x :
       {ConstView(args.a.data), ConstView(args.b.data), ConstView(args.out), args.addend}) {
    bits |= reinterpret_cast<std::uintptr_t>(x.data);
  }
  return static_cast<std::uint32_t>(bits & -bits);
}

template <class Pointer>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, cublasStatus_t (*)(Pointer)>;

Owned<cublasLtMatrixLayout_t> layout_of(const ConstView& x) {
  cublasLtMatrixLayout_t layout = nullptr;
  check(library().create_layout(&layout, data_type(x.dtype), x.cols, x.rows, x.row_stride),
        "a GEMM's layout");
  return {layout, library().destroy_layout};
}

// The descriptors and the algorithm for GEMMs that differ only in their addresses.
class Prepared {
 public:
  Prepared(const Gemm& args, const Context& context)
      : handle_(handle(args.out.device)),
        a_(layout_of(args.b.data)),
        b_(layout_of(args.a.data)),
        c_(layout_of(args.addend.present() ? args.addend : ConstView(args.out))),
        d_(layout_of(args.out)) {
    cublasLtMatmulDesc_t operation = nullptr;
    check(library().create_operation(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F), "a GEMM's description");
    operation_.reset(operation);
    set(CUBLASLT_MATMUL_DESC_TRANSA, args.b_transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_TRANSB, args.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, std::int32_t{context.sm_budget});
    if (args.fast_accumulation) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, std::int8_t{1});
    if (args.bias.present()) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    if (args.a.format.is_blockwise()) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, scale_mode(args.b.format));
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, scale_mode(args.a.format));
    }
    set_addresses(args);
    choose_algorithm(args);
  }

  void run(const Gemm& args, const Context& context) const {
    set_addresses(args);
    const float beta = args.addend.present() ? 1.0F : 0.0F;
    const void* const c = args.addend.present() ? args.addend.data : args.out.data;
    check(library().multiply(handle_, operation_.get(), &args.scale, args.b.data.data, a_.get(),
                             args.a.data.data, b_.get(), &beta, c, c_.get(), args.out.data, d_.get(),
                             &choice_.algo, context.workspace.data, context.workspace.bytes,
                             static_cast<cudaStream_t>(context.stream)),
          "a GEMM");
  }

 private:
  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) const {
    check(library().set_attribute(operation_.get(), attribute, &value, sizeof value), "a GEMM's description");
  }

  void set_addresses(const Gemm& args) const {
    if (args.bias.present()) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, args.bias.data);
    if (!is_fp8(args.a.data.dtype)) return;
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, args.b.scale_inv.data);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, args.a.scale_inv.data);
  }

  void choose_algorithm(const Gemm& args) {
    constexpr const char* kWhat = "choosing a GEMM's algorithm";
    cublasLtMatmulPreference_t preference = nullptr;
    check(library().create_preference(&preference), kWhat);
    const Owned<cublasLtMatmulPreference_t> owner(preference, library().destroy_preference);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(library().set_preference(preference, attribute, &value, sizeof value), kWhat);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{kGemmWorkspaceBytes});
    for (const auto matrix :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(matrix, alignment_of(args));
    }
    int found = 0;
    const cublasStatus_t status = library().find_algorithm(
        handle_, operation_.get(), a_.get(), b_.get(), c_.get(), d_.get(), preference, 1, &choice_, &found);
    if (status != CUBLAS_STATUS_SUCCESS || found == 0) {
      fail<DeviceError>("a GEMM: cuBLASLt has no algorithm for {} [{}, {}] times {} [{}, {}] into {}: {}",
                        name_of(args.a.data.dtype), args.a.data.rows, args.a.data.cols,
                        name_of(args.b.data.dtype), args.b.data.cols, args.b.data.rows,
                        name_of(args.out.dtype), library().describe(status));
    }
  }

  cublasLtHandle_t handle_;
  Owned<cublasLtMatrixLayout_t> a_, b_, c_, d_;
  Owned<cublasLtMatmulDesc_t> operation_{nullptr, library().destroy_operation};
  cublasLtMatmulHeuristicResult_t choice_{};
};

using Key = std::array<std::int64_t, 20>;

Key key_of(const Gemm& args, const Context& context) {
  const auto code = [](auto value) { return static_cast<std::int64_t>(value); };
  const View &a = args.a.data, &b = args.b.data;
  return {a.rows,
          b.rows,
          a.cols,
          b.cols,
          code(args.a_transposed),
          code(args.b_transposed),
          a.row_stride,
          b.row_stride,
          args.out.row_stride,
          args.addend.row_stride,
          code(a.dtype),
          code(b.dtype),
          code(args.out.dtype),
          scale_mode(args.a.format),
          scale_mode(args.b.format),
          code(args.bias.present()),
          code(args.fast_accumulation),
          alignment_of(args),
          context.sm_budget,
          args.out.device.index()};
}

}  // namespace

std::string obstacle(const Format& format, int compute_capability) {
  const Library& api = library();
  if (!api.missing.empty()) return "cuBLASLt, which did not load: " + api.missing;
  if (!is_fp8(format.dtype)) return "";
  const ScaleMode mode = scale_mode(format);
  if (mode == kScalar) return compute_capability >= 89 ? "" : "compute capability 8.9 or more";
  const bool mx = mode == kVector32E8M0;
  if (mx && compute_capability < 100) return "compute capability 10.0 or more";
  if (!mx && compute_capability != 90) return "compute capability 9.0";
  const std::size_t minor = mx ? 8 : 9;
  if (api.version >= 120000 + 100 * minor) return "";
  return text("cuBLASLt 12.{} or later, not {}.{}", minor, api.version / 10000, api.version / 100 % 100);
}

void gemm(const Gemm& args, const Context& context) {
  // A description holds addresses, so each thread has its own. Token counts that keep changing start it anew.
  constexpr std::size_t kMostPrepared = 4096;
  thread_local std::map<Key, Prepared> prepared;
  if (prepared.size() >= kMostPrepared) prepared.clear();
  prepared.try_emplace(key_of(args, context), args, context).first->second.run(args, context);
}

}  // namespace fuse8::cublaslt
