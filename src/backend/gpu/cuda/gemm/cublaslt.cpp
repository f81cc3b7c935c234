#include "backend/gpu/cuda/gemm/cublaslt.h"

#include <array>

#include <cublasLt.h>
#include <dlfcn.h>

#include "core/error.h"

namespace tonic::gpu {
namespace {

constexpr uint64_t kWorkspaceBytes = 64 << 20;

void require_cublas(cublasStatus_t status) {
  require(status == CUBLAS_STATUS_SUCCESS, "cuBLASLt failed with status {}", static_cast<int>(status));
}

void* open_library() {
  const std::string name = fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR);
  void* library = dlopen(name.c_str(), RTLD_NOW);
  if (library == nullptr) fail("the CUDA back end needs cuBLAS {}: {}", CUBLAS_VER_MAJOR, dlerror());
  return library;
}

cudaDataType type_of(const Tensor& tensor) {
  if (tensor.dtype == DType::fp8) return CUDA_R_8F_E4M3;
  if (tensor.dtype == DType::f16) return CUDA_R_16F;
  return tensor.dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F;
}

// The largest power of two that divides the address of every row.
uint32_t alignment_of(const Tensor& tensor) {
  const int64_t bits = tensor.offset | tensor.row_bytes() | Backend::kAlignment;
  return bits & -bits;
}

}  // namespace

struct CublasLt::Library {
  void* module = open_library();

#define TONIC_IMPORT(name) \
  decltype(&cublasLt##name) name = reinterpret_cast<decltype(name)>(dlsym(module, "cublasLt" #name))
  TONIC_IMPORT(Create);
  TONIC_IMPORT(Destroy);
  TONIC_IMPORT(Matmul);
  TONIC_IMPORT(MatmulAlgoConfigGetAttribute);
  TONIC_IMPORT(MatmulAlgoGetHeuristic);
  TONIC_IMPORT(MatmulDescInit_internal);
  TONIC_IMPORT(MatmulDescSetAttribute);
  TONIC_IMPORT(MatmulPreferenceInit_internal);
  TONIC_IMPORT(MatmulPreferenceSetAttribute);
  TONIC_IMPORT(MatrixLayoutInit_internal);
  TONIC_IMPORT(MatrixLayoutSetAttribute);
#undef TONIC_IMPORT

  cublasLtHandle_t handle = nullptr;

  Library() { require_cublas(Create(&handle)); }
  Library(const Library&) = delete;
  ~Library() { Destroy(handle); }

  void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute, auto value) const {
    require_cublas(MatmulDescSetAttribute(operation, attribute, &value, sizeof value));
  }

  void set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute, auto value) const {
    require_cublas(MatrixLayoutSetAttribute(layout, attribute, &value, sizeof value));
  }

  // address_of(tensor) gives the bias or a vector of scales.
  void set_vectors(cublasLtMatmulDesc_t operation, const CublasGemm& gemm, auto address_of) const {
    if (gemm.bias) set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, address_of(gemm.bias));
    if (!gemm.a_scales) return;
    set(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, address_of(gemm.b_scales));
    set(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, address_of(gemm.a_scales));
  }
};

// The library is column-major, so it is asked for the transpose: out' = b' a'.
struct CublasLt::Plan {
  mutable cublasLtMatmulDescOpaque_t operation;
  mutable cublasLtMatrixLayoutOpaque_t a;
  mutable cublasLtMatrixLayoutOpaque_t b;
  mutable cublasLtMatrixLayoutOpaque_t out;
  cublasLtMatmulHeuristicResult_t choice;
};

CublasLt::CublasLt(const Device& device) : device_(device), library_(std::make_shared<Library>()) {}

std::shared_ptr<const CublasLt::Plan> CublasLt::plan_for(const CublasGemm& gemm) const {
  const Library& lt = *library_;
  const auto plan = std::make_shared<Plan>();
  require_cublas(
      lt.MatmulDescInit_internal(&plan->operation, sizeof plan->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  lt.set(&plan->operation, CUBLASLT_MATMUL_DESC_TRANSA, gemm.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  lt.set(&plan->operation, CUBLASLT_MATMUL_DESC_TRANSB, gemm.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (gemm.bias) lt.set(&plan->operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  if (gemm.short_sums) lt.set(&plan->operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
  if (gemm.a_scales.count() > 1) {
    lt.set(&plan->operation, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    lt.set(&plan->operation, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
  }
  // Nothing has an address yet. The search looks only at whether there is one, and how it is aligned.
  lt.set_vectors(&plan->operation, gemm,
                 [](const Tensor& tensor) { return Backend::kAlignment + tensor.offset; });

  for (const auto& [layout, tensor] :
       {std::pair{&plan->a, gemm.a}, {&plan->b, gemm.b}, {&plan->out, gemm.out}}) {
    const int64_t rows = tensor.rows / gemm.matrices;
    require_cublas(lt.MatrixLayoutInit_internal(layout, sizeof *layout, type_of(tensor), tensor.cols, rows,
                                                tensor.cols));
    if (gemm.matrices == 1) continue;
    lt.set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(gemm.matrices));
    lt.set(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, rows * tensor.cols);
  }

  cublasLtMatmulPreferenceOpaque_t preference;
  require_cublas(lt.MatmulPreferenceInit_internal(&preference, sizeof preference));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    require_cublas(lt.MatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         gemm.in_order ? CUBLASLT_REDUCTION_SCHEME_NONE : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(gemm.b));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(gemm.a));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(gemm.addend ? gemm.addend : gemm.out));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(gemm.out));

  std::array<cublasLtMatmulHeuristicResult_t, 8> choices;
  int found = 0;
  lt.MatmulAlgoGetHeuristic(lt.handle, &plan->operation, &plan->b, &plan->a, &plan->out, &plan->out,
                            &preference, choices.size(), choices.data(), &found);
  for (int i = 0; i < found; ++i) {
    int32_t splits = 0;
    require_cublas(lt.MatmulAlgoConfigGetAttribute(&choices[i].algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits,
                                                   sizeof splits, nullptr));
    if (gemm.in_order && splits != 1) continue;
    plan->choice = choices[i];
    return plan;
  }
  return nullptr;
}

std::optional<Kernel> CublasLt::prepare(const CublasGemm& gemm) {
  std::vector<int64_t> key = {gemm.transpose_a, gemm.transpose_b,      gemm.in_order,
                              gemm.matrices,    gemm.a_scales.count(), gemm.short_sums};
  for (const Tensor& tensor : {gemm.a, gemm.b, gemm.addend, gemm.bias, gemm.out}) {
    key.insert(key.end(), {tensor.rows, tensor.cols, type_of(tensor), alignment_of(tensor)});
  }
  auto [entry, is_new] = plans_.try_emplace(key);
  if (is_new) entry->second = plan_for(gemm);
  const std::shared_ptr<const Plan> plan = entry->second;
  if (!plan) return std::nullopt;

  const auto launch = [lt = library_, stream = static_cast<cudaStream_t>(device_.stream), plan,
                       gemm](std::byte* workspace) {
    lt->set_vectors(&plan->operation, gemm, [](const Tensor& tensor) { return tensor.data(); });
    const float beta = gemm.addend ? gemm.addend_scale : 0;
    const Tensor& addend = gemm.addend ? gemm.addend : gemm.out;
    require_cublas(lt->Matmul(lt->handle, &plan->operation, &gemm.scale, gemm.b.data(), &plan->b,
                              gemm.a.data(), &plan->a, &beta, addend.data(), &plan->out, gemm.out.data(),
                              &plan->out, &plan->choice.algo, workspace, plan->choice.workspaceSize, stream));
  };
  return Kernel{"cublaslt", launch, static_cast<int64_t>(plan->choice.workspaceSize)};
}

}  // namespace tonic::gpu
