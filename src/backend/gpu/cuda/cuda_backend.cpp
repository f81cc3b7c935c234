#include "backend/gpu/cuda/gemm/kernels.h"
#include "backend/gpu/cuda/gemm/table.h"
#include "backend/gpu/cuda/kernels.h"
#include "backend/gpu/gpu_backend.h"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/open_gpu.h"
#include "backend/gpu/steps.h"
#include "core/error.h"

namespace tonic::gpu {
namespace {

// An allowance for the context, our kernels and cuBLASLt's.
constexpr int64_t kRuntimeBytes = int64_t{640} << 20;

cudaDeviceProp hopper_properties() {
  require(gpu_present(), "there is no NVIDIA GPU with a driver for CUDA {}", CUDART_VERSION / 1000);
  cudaDeviceProp properties;
  require_success(cudaGetDeviceProperties(&properties, current_gpu()), "describe the GPU");
  require(
      properties.major == 9 && properties.minor == 0,
      "the CUDA back end needs a Hopper GPU (compute capability 9.0), but the {} has {}.{}; use --device cpu",
      properties.name, properties.major, properties.minor);
  return properties;
}

bool suits_mma(const auto& attention) {
  return size_of(attention.out.dtype) == 2 && attention.heads.dim % 8 == 0 && attention.heads.dim <= 128 &&
         attention.scale > 0;
}

bool suits_wgmma(const auto& attention) { return suits_mma(attention) && attention.heads.dim % 64 == 0; }

class CudaBackend final : public GpuBackend {
 public:
  explicit CudaBackend(const cudaDeviceProp& properties)
      : GpuBackend({.kind = "cuda",
                    .description = properties.name,
                    .fp8_gemms = true,
                    .block_fp8_gemms = true,
                    .bf16_weight_gradients = true,
                    .runtime_bytes = kRuntimeBytes},
                   properties.multiProcessorCount),
        gemms_(device_) {}

  bool can_fuse(const Op& fused) const override {
    if (const auto* op = std::get_if<QuantizedNorm>(&fused)) return fits_quantize_input(op->quantize);
    if (const auto* op = std::get_if<FusedLinear>(&fused)) return gemms_.can_fuse(*op);
    if (const auto* op = std::get_if<GluInputGrad>(&fused)) return gemms_.can_fuse(*op);
    return GpuBackend::can_fuse(fused);
  }

  Kernel prepare(const Op& op) override {
    check_dtypes(op);
    return std::visit([this](const auto& typed) { return choose(typed); }, op);
  }

 private:
  template <class TypedOp>
  Kernel choose(const TypedOp& op) {
    if constexpr (requires { gemms_.choose(op); }) return gemms_.choose(op);
    if constexpr (requires { gpu::prepare(device_, op); }) return gpu::prepare(device_, op);
    fail("{}: the CUDA back end has no kernel for it; use --device cpu", op.kName);
  }

  // Where replies share a step with prompts, each kind has its kernel.
  Kernel choose(const Attention& op) {
    if (!op.cache || !suits_wgmma(op)) return choose_attention(op);
    if (op.is_decoding()) return prepare_decode_attention(device_, op);
    Steps steps;
    AttentionProblem prompts = problem_of(op);
    prompts.skips_single_rows = true;
    steps.add(prepare_decode_attention(device_, op));
    add_wgmma_attention(steps, device_, prompts);
    return steps.kernel();
  }

  template <class TypedOp>
    requires std::is_same_v<TypedOp, Sample> || std::is_same_v<TypedOp, TopTokens>
  Kernel choose(const TypedOp& op) {
    return op.logits.cols > kMostLogitsInBlock ? prepare_cluster_sample(device_, op)
                                               : gpu::prepare(device_, op);
  }

  Kernel choose(const Quantize& op) {
    return fits_quantize_input(op) ? choose(QuantizedNorm{.quantize = op}) : gpu::prepare(device_, op);
  }

  Kernel choose(const QuantizedNorm& op) { return prepare_quantize_input(device_, op); }

  Kernel choose(const AttentionGrad& op) { return choose_attention(op); }
  Kernel choose(const Attend& op) { return choose_attention(op); }
  Kernel choose(const AttendGrad& op) { return choose_attention(op); }

  Kernel choose_attention(const auto& op) {
    Steps steps;
    const AttentionProblem problem = problem_of(steps, device_, op);
    const auto add_wgmma = problem.is_gradient() ? add_wgmma_attention_grad : add_wgmma_attention;
    const bool takes_mma = suits_mma(problem) && problem.cache.dtype != DType::fp8;
    const auto add_other = takes_mma ? add_mma_attention : add_general_attention;
    (suits_wgmma(problem) ? add_wgmma : add_other)(steps, device_, problem);
    return steps.kernel();
  }

  GemmTable gemms_;
};

}  // namespace

void require_success(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail("CUDA could not {}: {}", action, cudaGetErrorString(status));
}

}  // namespace tonic::gpu

namespace tonic {

std::unique_ptr<Backend> open_gpu_backend() {
  return std::make_unique<gpu::CudaBackend>(gpu::hopper_properties());
}

}  // namespace tonic
