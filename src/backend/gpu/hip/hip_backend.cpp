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

// On gfx942, ROCm 7.2.0 to 7.2.3 give wrong results from graphs in some processes (ROCm/clr issue 279). HIP
// has one version number from 7.2.1 to 7.2.4, so all of 7.2 counts.
bool runtime_corrupts_graphs() {
  int version = 0;  // 10,000,000 x major + 100,000 x minor + patch
  require_success(hipRuntimeGetVersion(&version), "tell its version");
  return version / 100'000 == 702;
}

bool suits_mfma(const AttentionProblem& problem) {
  return problem.out.dtype != DType::f32 && problem.heads.dim % 8 == 0 && problem.heads.dim <= 128 &&
         problem.scale > 0;
}

int64_t experts_of(const Tensor& offsets) { return offsets ? offsets.rows - 1 : 1; }

class HipBackend final : public GpuBackend {
 public:
  explicit HipBackend(const hipDeviceProp_t& properties)
      : GpuBackend(
            {.kind = "hip", .description = properties.name, .fp8_gemms = true, .bf16_weight_gradients = true},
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

  Kernel prepare(const Op& op) override {
    check_dtypes(op);
    return std::visit([this](const auto& typed) { return choose(typed); }, op);
  }

 private:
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
    const auto add_mfma = problem.is_gradient() ? add_mfma_attention_grad : add_mfma_attention;
    (suits_mfma(problem) ? add_mfma : add_general_attention)(steps, device_, problem);
    return steps.kernel();
  }

  Kernel choose(const Linear& op) {
    const bool is_widened = op.x.dtype != op.weight.dtype;
    if (op.out.dtype == DType::f32 || (is_widened && op.x.cols % 8 != 0)) return gpu::prepare(device_, op);
    const MfmaGemm product{.left = {op.x},
                           .right = {op.weight},
                           .out = op.out,
                           .matrices = experts_of(op.offsets),
                           .row_offsets = op.offsets,
                           .col_scales = is_widened ? Tensor{} : op.weight.scales,
                           .row_scales = op.x.scales,
                           .bias = op.bias};
    const bool is_skinny = op.out.dtype == DType::bf16 && op.out.rows <= kSkinnyRows * product.matrices;
    return multiply(product, is_skinny);
  }

  Kernel choose(const LinearInputGrad& op) {
    if (op.d_out.dtype == DType::f32) return gpu::prepare(device_, op);
    return multiply({.left = {op.d_out},
                     .right = {.values = op.weight, .lines_are_columns = true},
                     .out = op.d_x,
                     .matrices = experts_of(op.offsets),
                     .row_offsets = op.offsets,
                     .addend = op.addend});
  }

  Kernel choose(const LinearWeightGrad& op) {
    if (op.d_out.dtype == DType::f32) return gpu::prepare(device_, op);
    return multiply({.left = {.values = op.d_out, .lines_are_columns = true},
                     .right = {.values = op.x, .lines_are_columns = true},
                     .out = op.d_weight,
                     .matrices = experts_of(op.offsets),
                     .depth_offsets = op.offsets,
                     .addend = op.overwrites ? Tensor{} : op.d_weight});
  }

  Kernel choose(const Orthogonalise& op) {
    if (op.x.dtype == DType::f32) return gpu::prepare(device_, op);
    return gpu::prepare(device_, op, [this](const BatchedGemm& stack) {
      return multiply({.left = {.values = stack.a, .lines_are_columns = stack.transpose_a},
                       .right = {.values = stack.b, .lines_are_columns = !stack.transpose_b},
                       .out = stack.out,
                       .matrices = stack.matrices,
                       .scale = stack.scale,
                       .addend = stack.addend,
                       .addend_scale = stack.addend_scale});
    });
  }

  Kernel choose(const Fp8Gemm& op) {
    return multiply({.left = {op.a},
                     .right = {op.b},
                     .out = op.out,
                     .col_scales = op.b_scale,
                     .row_scales = op.a_scale,
                     .bias = op.bias,
                     .addend = op.addend});
  }

  Kernel multiply(const MfmaGemm& product, bool is_skinny = false) const {
    for (const Tensor& factor : std::array<Tensor, 2>{product.left.values, product.right.values}) {
      require(factor.row_bytes() < MfmaGemm::kRowBytesLimit,
              "on an AMD GPU, a product's rows must be under {}, unlike {}",
              format_bytes(MfmaGemm::kRowBytesLimit), factor.describe());
    }
    return is_skinny ? prepare_skinny_gemm(device_, product) : prepare_tiled_gemm(device_, product);
  }
};

}  // namespace

void require_success(hipError_t status, const char* action) {
  if (status != hipSuccess) fail("HIP could not {}: {}", action, hipGetErrorString(status));
}

}  // namespace tonic::gpu

namespace tonic {

std::unique_ptr<Backend> open_gpu_backend() {
  return std::make_unique<gpu::HipBackend>(gpu::gfx942_properties());
}

}  // namespace tonic
