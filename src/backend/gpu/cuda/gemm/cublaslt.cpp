#include "backend/gpu/cuda/gemm/cublaslt.h"

#include <array>

#include <cublasLt.h>
#include <dlfcn.h>

#include "backend/gpu/cuda/gemm/trial.h"
#include "core/error.h"

namespace tonic::gpu {
namespace {

constexpr uint64_t kWorkspaceBytes = 64 << 20;

// CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F, which CUDA 12.8's header lacks, and the first version with it.
constexpr int32_t kVectorOfScales = 3;
constexpr size_t kVectorOfScalesSince = 120900;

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
  TONIC_IMPORT(GetVersion);
  TONIC_IMPORT(Matmul);
  TONIC_IMPORT(MatmulAlgoCheck);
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

  int64_t setting(const cublasLtMatmulAlgo_t& algorithm,
                  cublasLtMatmulAlgoConfigAttributes_t attribute) const {
    size_t bytes = 0;
    int64_t value = 0;
    require_cublas(MatmulAlgoConfigGetAttribute(&algorithm, attribute, nullptr, 0, &bytes));
    require_cublas(MatmulAlgoConfigGetAttribute(&algorithm, attribute, &value, bytes, nullptr));
    return value;
  }

  // address_of(tensor) gives the bias or a vector of scales.
  void set_vectors(cublasLtMatmulDesc_t operation, const GemmProblem& gemm, auto address_of) const {
    if (gemm.bias) set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, address_of(gemm.bias));
    if (!gemm.row_scales) return;
    set(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, address_of(gemm.col_scales));
    set(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, address_of(gemm.row_scales));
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

size_t CublasLt::version() const { return library_->GetVersion(); }

CublasLt::Plan CublasLt::describe(const GemmProblem& gemm, bool short_sums) const {
  const Library& lt = *library_;
  Plan plan{};
  require_cublas(
      lt.MatmulDescInit_internal(&plan.operation, sizeof plan.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  lt.set(&plan.operation, CUBLASLT_MATMUL_DESC_TRANSA,
         gemm.right.lines_are_columns ? CUBLAS_OP_N : CUBLAS_OP_T);
  lt.set(&plan.operation, CUBLASLT_MATMUL_DESC_TRANSB,
         gemm.left.lines_are_columns ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (gemm.bias) lt.set(&plan.operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  if (short_sums) lt.set(&plan.operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
  if (gemm.row_scales.count() > 1) {
    lt.set(&plan.operation, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, kVectorOfScales);
    lt.set(&plan.operation, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, kVectorOfScales);
  }
  // Nothing has an address yet. The search looks only at whether there is one, and how it is aligned.
  lt.set_vectors(&plan.operation, gemm,
                 [](const Tensor& tensor) { return Backend::kAlignment + tensor.offset; });

  const auto lay_out = [&](cublasLtMatrixLayout_t layout, const Tensor& tensor) {
    const int64_t rows = tensor.rows / gemm.matrices;
    require_cublas(lt.MatrixLayoutInit_internal(layout, sizeof *layout, type_of(tensor), tensor.cols, rows,
                                                tensor.cols));
    if (gemm.matrices == 1) return;
    lt.set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(gemm.matrices));
    lt.set(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, rows * tensor.cols);
  };
  lay_out(&plan.a, gemm.left.values);
  lay_out(&plan.b, gemm.right.values);
  lay_out(&plan.out, gemm.out);
  return plan;
}

std::optional<Kernel> CublasLt::search(const GemmProblem& gemm, bool short_sums, const Filter& in_order) {
  if (gemm.row_scales.count() > 1 && version() < kVectorOfScalesSince) return std::nullopt;
  std::vector<int64_t> key = {gemm.left.lines_are_columns, gemm.right.lines_are_columns,
                              in_order != nullptr,         gemm.matrices,
                              gemm.row_scales.count(),     short_sums};
  for (const Tensor& tensor :
       std::array<Tensor, 5>{gemm.left.values, gemm.right.values, gemm.addend, gemm.bias, gemm.out})
    key.insert(key.end(), {tensor.rows, tensor.cols, type_of(tensor), alignment_of(tensor)});
  auto [entry, is_new] = plans_.try_emplace(key);
  if (!is_new) return entry->second ? std::optional(bind(gemm, entry->second)) : std::nullopt;

  const Library& lt = *library_;
  cublasLtMatmulPreferenceOpaque_t preference;
  require_cublas(lt.MatmulPreferenceInit_internal(&preference, sizeof preference));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    require_cublas(lt.MatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         in_order ? CUBLASLT_REDUCTION_SCHEME_NONE : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(gemm.right.values));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(gemm.left.values));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(gemm.addend ? gemm.addend : gemm.out));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(gemm.out));

  Plan plan = describe(gemm, short_sums);
  std::array<cublasLtMatmulHeuristicResult_t, 8> choices;
  int found = 0;
  lt.MatmulAlgoGetHeuristic(lt.handle, &plan.operation, &plan.b, &plan.a, &plan.out, &plan.out, &preference,
                            choices.size(), choices.data(), &found);
  for (int i = 0; i < found; ++i) {
    plan.choice = choices[i];
    if (in_order && !in_order(plan)) continue;
    entry->second = std::make_shared<Plan>(plan);
    return bind(gemm, entry->second);
  }
  return std::nullopt;
}

Kernel CublasLt::bind(const GemmProblem& gemm, std::shared_ptr<const Plan> plan) const {
  const auto workspace_bytes = static_cast<int64_t>(plan->choice.workspaceSize);
  const auto launch = [lt = library_, stream = static_cast<cudaStream_t>(device_.stream),
                       plan = std::move(plan), gemm](std::byte* workspace) {
    lt->set_vectors(&plan->operation, gemm, [](const Tensor& tensor) { return tensor.data(); });
    const float beta = gemm.addend ? gemm.addend_scale : 0;
    const Tensor& addend = gemm.addend ? gemm.addend : gemm.out;
    require_cublas(lt->Matmul(lt->handle, &plan->operation, &gemm.scale, gemm.right.values.data(), &plan->b,
                              gemm.left.values.data(), &plan->a, &beta, addend.data(), &plan->out,
                              gemm.out.data(), &plan->out, &plan->choice.algo, workspace,
                              plan->choice.workspaceSize, stream));
  };
  return {std::string(kCublasLt), launch, workspace_bytes, kCublasLt};
}

// The order of a sum may depend on the algorithm's settings and on the depth, so a trial keeps those.
bool CublasLt::agrees(const Plan& plan, const Linear& op, const Witness& witness) {
  const Library& lt = *library_;
  if (lt.setting(plan.choice.algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM) != 1) return false;
  std::vector<int64_t> key = {op.x.cols, type_of(op.x), static_cast<bool>(op.bias)};
  for (const auto attribute : {CUBLASLT_ALGO_CONFIG_ID, CUBLASLT_ALGO_CONFIG_TILE_ID,
                               CUBLASLT_ALGO_CONFIG_STAGES_ID, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION,
                               CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID})
    key.push_back(lt.setting(plan.choice.algo, attribute));
  auto [entry, is_new] = trials_.try_emplace(key, false);
  if (!is_new) return entry->second;

  const Linear trial = trial_like(op);
  const auto small = std::make_shared<Plan>(describe(problem_of(trial), /*short_sums=*/false));
  if (lt.MatmulAlgoCheck(lt.handle, &small->operation, &small->b, &small->a, &small->out, &small->out,
                         &plan.choice.algo, &small->choice) != CUBLAS_STATUS_SUCCESS)
    return false;
  small->choice.algo = plan.choice.algo;
  return entry->second = give_same_bits(device_, trial, bind(problem_of(trial), small), witness(trial));
}

std::optional<Kernel> CublasLt::prepare(const GemmProblem& gemm, bool short_sums) {
  return search(gemm, short_sums, nullptr);
}

std::optional<Kernel> CublasLt::prepare_exactly(const Linear& op, const Witness& witness) {
  return search(problem_of(op), /*short_sums=*/false,
                [&](const Plan& plan) { return agrees(plan, op, witness); });
}

}  // namespace tonic::gpu
