#include <algorithm>
#include <span>
#include <vector>

#include "backend/gpu/gpu_backend.h"
#include "backend/gpu/hip/mfma_kernels.h"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/kernels/orthogonalise.h"
#include "backend/gpu/open_gpu.h"
#include "core/error.h"
#include "core/sizes.h"
#include "ops/avoided_kernel.h"

namespace tonic::gpu {
namespace {

// Up to this many tokens for each matrix, a product is bound by reading its weights.
constexpr int64_t kSkinnyRows = 64;

// gfx942's FP8 is e4m3fnuz, where files and the host have e4m3fn. Its exponent bias is one higher, so the
// same bits mean half as much. It has no negative zero, and keeps that code for its only NaN.
//
// An fp8 tensor on the device holds half of each value, which is exact and changes only three codes. Copies
// convert them, and kernels put the factor back.
constexpr uint8_t kFnuzNan = 0x80;

constexpr uint8_t to_fnuz(uint8_t code) { return code == 0x80 ? 0 : (code & 0x7f) == 0x7f ? kFnuzNan : code; }
constexpr uint8_t from_fnuz(uint8_t code) { return code == kFnuzNan ? 0x7f : code; }

hipDeviceProp_t gfx942_properties() {
  require(gpu_present(), "there is no AMD GPU with a ROCm driver");
  hipDeviceProp_t properties;
  require_success(hipGetDeviceProperties(&properties, current_gpu()), "describe the GPU");
  require(std::string_view(properties.gcnArchName).starts_with("gfx942"),
          "the HIP back end needs a gfx942 GPU such as the MI300X, but the {} is {}; use --device cpu",
          properties.name, properties.gcnArchName);
  return properties;
}

// 10,000,000 x major + 100,000 x minor + patch
int runtime_version() {
  int version = 0;
  require_success(hipRuntimeGetVersion(&version), "tell its version");
  return version;
}

// On gfx942, ROCm 7.2.0 to 7.2.3 give wrong results from graphs in some processes (ROCm/clr issue 279). HIP
// has one version number from 7.2.1 to 7.2.4, so all of 7.2 counts.
bool runtime_corrupts_graphs() { return runtime_version() / 100'000 == 702; }

// The emulation is too slow to check itself as it opens.
std::string platform_of(const hipDeviceProp_t& properties) {
  if (std::string_view(properties.name).find("emulated") != std::string_view::npos) return {};
  return fmt::format("{}, {} compute units, HIP {}", properties.name, properties.multiProcessorCount,
                     runtime_version());
}

bool suits_mfma(const AttentionProblem& problem) {
  return problem.out.dtype != DType::f32 && problem.heads.dim % 8 == 0 && problem.heads.dim <= kWidestHead &&
         problem.scale > 0;
}

constexpr std::string_view kMfmaGemm = "mfma_gemm";
constexpr std::string_view kMfmaAttention = "mfma_attention";

class HipBackend final : public GpuBackend {
 public:
  explicit HipBackend(const hipDeviceProp_t& properties)
      : GpuBackend({.kind = "hip",
                    .description = properties.name,
                    .fp8_gemms = true,
                    .bf16_weight_gradients = true,
                    .platform = platform_of(properties)},
                   properties.multiProcessorCount) {
    if (runtime_corrupts_graphs()) forgo_graphs(", which ROCm 7.2 corrupts");
  }

  void upload_rows(const Tensor& target, int64_t first_row, int64_t rows, const void* source) override {
    if (target.dtype != DType::fp8) return GpuBackend::upload_rows(target, first_row, rows, source);
    std::vector<uint8_t> codes(rows * target.cols);
    std::ranges::transform(std::span(static_cast<const uint8_t*>(source), codes.size()), codes.begin(),
                           to_fnuz);
    GpuBackend::upload_rows(target, first_row, rows, codes.data());
  }

  void download(const Tensor& source, void* target) override {
    GpuBackend::download(source, target);
    if (source.dtype != DType::fp8) return;
    for (uint8_t& code : std::span(static_cast<uint8_t*>(target), source.count())) code = from_fnuz(code);
  }

 private:
  Kernel choose_kernel(const Op& op) override {
    return std::visit([this](const auto& typed) { return choose(typed); }, op);
  }

  template <class TypedOp>
  Kernel choose(const TypedOp& op) {
    if constexpr (requires { gpu::prepare(device_, op); }) return gpu::prepare(device_, op);
    fail("{}: the HIP back end has no kernel for it; use --device cpu", op.kName);
  }

  template <class TypedOp>
    requires kIsOneOf<TypedOp, Attention, AttentionGrad, Attend, AttendGrad>
  Kernel choose(const TypedOp& op) {
    Steps steps;
    const AttentionProblem problem = problem_of(steps, device_, op);
    if (!suits_mfma(problem) || !families_.allows(kMfmaAttention)) return general_attention(steps, problem);
    (problem.is_gradient() ? add_mfma_attention_grad : add_mfma_attention)(steps, device_, problem);
    return of_family(kMfmaAttention, steps.kernel());
  }

  Kernel choose(const Linear& op) {
    const bool is_widened = op.x.dtype != op.weight.dtype;
    if (!takes_mfma(op.out) || (is_widened && op.x.cols % 8 != 0)) return gpu::prepare(device_, op);
    return multiply(problem_of(op), op.out.dtype == DType::bf16 && op.out.rows <= kSkinnyRows * op.experts());
  }

  template <class TypedOp>
    requires kIsOneOf<TypedOp, LinearInputGrad, LinearWeightGrad>
  Kernel choose(const TypedOp& op) {
    return takes_mfma(op.d_out) ? multiply(problem_of(op)) : gpu::prepare(device_, op);
  }

  Kernel choose(const Orthogonalise& op) {
    if (!takes_mfma(op.x)) return gpu::prepare(device_, op);
    return gpu::prepare(device_, op,
                        [this](const BatchedGemm& stack) { return multiply(problem_of(stack)); });
  }

  Kernel choose(const Fp8Gemm& op) {
    if (!takes_mfma(op.a))
      throw AvoidedKernel(
          fmt::format("{} has no kernel but {}: train with --dtype bf16", op.kName, kMfmaGemm));
    return multiply(problem_of(op));
  }

  bool takes_mfma(const Tensor& operand) const {
    return operand.dtype != DType::f32 && families_.allows(kMfmaGemm);
  }

  Kernel multiply(const GemmProblem& product, bool is_skinny = false) const {
    for (const Tensor& factor : std::array<Tensor, 2>{product.left.values, product.right.values}) {
      require(factor.row_bytes() < kMfmaRowBytesLimit,
              "on an AMD GPU, a product's rows must be under {}, unlike {}", format_bytes(kMfmaRowBytesLimit),
              factor.describe());
    }
    return of_family(kMfmaGemm, (is_skinny ? prepare_skinny_gemm : prepare_tiled_gemm)(device_, product));
  }
};

}  // namespace

void require_success(hipError_t status, const char* action) {
  if (status != hipSuccess) fail("HIP could not {}: {}", action, hipGetErrorString(status));
}

}  // namespace tonic::gpu

namespace tonic {

std::unique_ptr<Backend> open_gpu_backend() {
  return gpu::as_the_user_allows(std::make_unique<gpu::HipBackend>(gpu::gfx942_properties()));
}

}  // namespace tonic
