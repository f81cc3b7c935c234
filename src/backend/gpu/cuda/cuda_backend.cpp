#include <utility>

#include "backend/gpu/cuda/cluster_sample.h"
#include "backend/gpu/cuda/cublaslt.h"
#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/cuda/skinny_product.h"
#include "backend/gpu/gpu_backend.h"
#include "backend/gpu/kernels.h"
#include "backend/gpu/open_gpu.h"
#include "backend/gpu/orthogonalise.h"
#include "backend/gpu/steps.h"
#include "core/error.h"
#include "ops/unfused.h"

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

bool suits_mxfp4_product(const Linear& op) {
  constexpr int64_t kMostInputs = 28672;  // A block keeps all the exponents of its rows.
  return op.weight_exponents && op.x.dtype == DType::bf16 && op.x.cols <= kMostInputs &&
         !(op.gated && op.out);
}

// The library's tiles for FP8, and for a router, are too large to spread a small product over the GPU. With
// both scales and a bias, it is free to fuse a multiply-add where our kernel does not.
bool suits_cublas(const Device& device, const Linear& op) {
  constexpr int64_t kMostRouterOutputs = 128;
  if ((op.x_scales || op.out.cols <= kMostRouterOutputs) && is_small_product(device, op)) return false;
  return op.out.rows > kSkinnyRows && !op.offsets && op.out.row_bytes() % 16 == 0 &&
         !(op.x_scales && op.bias);
}

class CudaBackend final : public GpuBackend {
 public:
  explicit CudaBackend(const cudaDeviceProp& properties)
      : GpuBackend({.kind = "cuda",
                    .description = properties.name,
                    .fp8_products = true,
                    .bf16_weight_gradients = true,
                    .runtime_bytes = kRuntimeBytes,
                    .fused_products = true,
                    .fused_projections = true,
                    .fused_routing = true},
                   properties.multiProcessorCount),
        cublas_(device_) {}

  Kernel prepare(const Op& op) override {
    check_dtypes(op);
    return std::visit([this](const auto& typed) { return choose(typed); }, op);
  }

 private:
  template <class TypedOp>
  Kernel choose(const TypedOp& op) {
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

  // Short sums are faster, but truncate. At this depth that costs 0.3%, or 1.4% where the terms lean one way,
  // and it grows from there.
  Kernel choose(const Fp8Product& op) {
    constexpr int64_t kDeepestShortSum = 16384;
    const std::optional<Kernel> kernel = cublas_.prepare({.a = op.a,
                                                          .b = op.b,
                                                          .transpose_b = true,
                                                          .addend = op.addend,
                                                          .out = op.out,
                                                          .bias = op.bias,
                                                          .a_scales = op.a_scale,
                                                          .b_scales = op.b_scale,
                                                          .short_sums = op.a.cols <= kDeepestShortSum});
    if (!kernel) fail("{}: cuBLASLt cannot make {} from {}", op.kName, op.out.describe(), op.a.describe());
    return *kernel;
  }

  Kernel choose(const Orthogonalise& op) {
    return gpu::prepare(device_, op, [this](const StackedProduct& stack) {
      const std::optional<Kernel> kernel = cublas_.prepare({.a = stack.a,
                                                            .transpose_a = stack.transpose_a,
                                                            .b = stack.b,
                                                            .transpose_b = stack.transpose_b,
                                                            .addend = stack.addend,
                                                            .out = stack.out,
                                                            .matrices = stack.matrices,
                                                            .scale = stack.scale,
                                                            .addend_scale = stack.addend_scale});
      return kernel ? *kernel : gpu::prepare(device_, stack);
    });
  }

  template <class TypedOp>
    requires std::is_same_v<TypedOp, Sample> || std::is_same_v<TypedOp, TopTokens>
  Kernel choose(const TypedOp& op) {
    return op.logits.cols > kMostLogitsInBlock ? prepare_cluster_sample(device_, op)
                                               : gpu::prepare(device_, op);
  }

  Kernel choose(const Quantize& op) {
    const Projection input{.quantize = op};
    return suits_quantize_input(input) ? prepare_quantize_input(device_, input) : gpu::prepare(device_, op);
  }

  // The parts that the product cannot take run before and after it.
  Kernel choose(Projection op) {
    const bool is_skinny = suits_skinny_product(op.linear);
    Steps steps;
    if (!is_skinny || !folds_input(op)) {
      if (suits_quantize_input(op)) {
        steps.add(prepare_quantize_input(device_, op));
      } else {
        if (op.norm.out) steps.add(prepare(op.norm));
        if (op.quantize.out) steps.add(prepare(op.quantize));
      }
      op.norm = {};
      op.quantize = {};
    }
    const QkvPrepare later = is_skinny && folds_rotation(op) ? QkvPrepare{} : std::exchange(op.rotation, {});
    steps.add(is_skinny ? prepare_skinny_product(device_, op) : prepare(op.linear));
    if (later.out) steps.add(prepare(later));
    return steps.kernel();
  }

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

  // Our wgmma kernel and an in-order cuBLASLt algorithm give the same bits, so the row count may pick between
  // them.
  Kernel choose(const Linear& op) {
    if (suits_skinny_product(op)) return prepare_skinny_product(device_, {.linear = op});
    if (suits_mxfp4_product(op)) return prepare_mxfp4_product(device_, op);
    if (suits_large(op, op.x, op.result(), op.outputs())) return prepare_large_product(device_, op);
    if (has_epilogue(op)) return prepare_unfused(*this, op);
    if (op.any_order) {
      return cublas_.prepare({op.x, false, op.weight, true, {}, op.out}).value_or(gpu::prepare(device_, op));
    }
    if (op.weight_exponents) return gpu::prepare(device_, op);
    if (op.x.dtype != op.weight.dtype)
      fail("linear: on a GPU, FP8 weights need FP8 inputs, not {}", op.x.describe());
    if (op.out.dtype != DType::bf16 || op.x.row_bytes() % 16 != 0) return gpu::prepare(device_, op);
    if (!suits_cublas(device_, op)) return prepare_wgmma_product(device_, op);
    const std::optional<Kernel> kernel = cublas_.prepare({op.x,
                                                          false,
                                                          op.weight,
                                                          true,
                                                          {},
                                                          op.out,
                                                          /*in_order=*/true,
                                                          op.bias,
                                                          op.x_scales,
                                                          op.weight_scales});
    if (kernel) return *kernel;
    return prepare_wgmma_product(device_, op);
  }

  // Dense products are cuBLASLt's, whose tiles come in all sizes, unless an epilogue saves more than ours
  // waste.
  bool suits_large(const auto& op, const Tensor& x, const Tensor& result, int64_t cols) const {
    if (result.dtype != DType::bf16 || x.dtype != op.weight.dtype) return false;
    if (op.weight.row_bytes() % 16 != 0 || x.row_bytes() % 16 != 0 || result.cols % 8 != 0) return false;
    if (op.offsets) return x.rows / (op.offsets.rows - 1) >= large_expert_rows(x.dtype);
    // A pass over the result takes as long as this much of the inner dimension.
    constexpr double kPassBytes = 680;
    constexpr double kCublasLead = 1.04;
    return has_epilogue(op) &&
           large_product_occupancy(device_, x.rows, cols) * (1 + kPassBytes / x.row_bytes()) >= kCublasLead;
  }

  Kernel choose(const LinearInputGrad& op) {
    if (op.offsets && op.addend) return gpu::prepare(device_, op);
    if ((op.gated || !op.gate_up) && suits_large(op, op.d_out, op.d_x, op.weight.cols))
      return prepare_large_product(device_, op);
    if (has_epilogue(op)) return prepare_unfused(*this, op);
    // For a single row, cuBLASLt's chain of float sums is less exact than a matrix-vector product should be.
    if (op.d_x.dtype == DType::f32 && op.d_x.rows == 1) return gpu::prepare(device_, op);
    return choose_gradient(op, {op.d_out, false, op.weight, false, op.addend, op.d_x});
  }
  Kernel choose(const LinearWeightGrad& op) {
    return choose_gradient(
        op, {op.d_out, true, op.x, false, op.overwrites ? Tensor{} : op.d_weight, op.d_weight});
  }

  Kernel choose_gradient(const auto& op, const Product& dense) {
    if (op.offsets && op.d_out.dtype == DType::bf16 && dense.a.cols % 8 == 0 && dense.b.cols % 8 == 0)
      return prepare_large_product(device_, op);
    const std::optional<Kernel> kernel = op.offsets ? std::nullopt : cublas_.prepare(dense);
    return kernel ? *kernel : gpu::prepare(device_, op);
  }

  CublasLt cublas_;
};

}  // namespace
}  // namespace tonic::gpu

namespace tonic {

std::unique_ptr<Backend> open_gpu_backend() {
  return std::make_unique<gpu::CudaBackend>(gpu::hopper_properties());
}

}  // namespace tonic
