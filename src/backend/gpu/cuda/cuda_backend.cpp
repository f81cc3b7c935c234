#include "backend/gpu/cuda/card.h"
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

// Programmatic dependent launch came with this compute capability.
constexpr int kFirstToOverlap = 90;

// Attention kernels that give the same bits.
struct AttentionFamily {
  std::string_view name;
  int dim_multiple;  // Of the heads that it takes, up to kWidestHead.
  decltype(&prepare_mma_decoding) prepare_decoding;
  decltype(&add_mma_attention) add_forward;
  decltype(&add_mma_attention_grad) add_gradient;

  bool takes(const AttentionProblem& problem) const {
    const int dim = problem.heads.dim;
    return size_of(problem.out.dtype) == 2 && dim % dim_multiple == 0 && dim <= kWidestHead &&
           problem.scale > 0 && (problem.cache.dtype != DType::fp8 || dim % 16 == 0);
  }
};

// The kernels that a card can run, best first.
struct CardKernels {
  std::vector<const GemmFamily*> gemms = {&mma_gemms()};
  std::vector<AttentionFamily> attention = {
      {"mma_attention", 8, prepare_mma_decoding, add_mma_attention, add_mma_attention_grad}};
  Kernel (*sample_in_cluster)(const Device&, const Sample&) = nullptr;
  Kernel (*list_in_cluster)(const Device&, const TopTokens&) = nullptr;

  explicit CardKernels([[maybe_unused]] const Card& card) {
#ifdef TONIC_WITH_HOPPER
    if (card.capability != 90) return;
    gemms.insert(gemms.begin(), &wgmma_gemms());
    attention.insert(attention.begin(), {"wgmma_attention", 16, prepare_wgmma_decoding, add_wgmma_attention,
                                         add_wgmma_attention_grad});
    sample_in_cluster = prepare_cluster_sample;
    list_in_cluster = prepare_cluster_sample;
#endif
  }
};

class CudaBackend final : public GpuBackend {
 public:
  explicit CudaBackend(const Card& card)
      : GpuBackend({.kind = "cuda",
                    .description = card.name,
                    .bf16_weight_gradients = true,
                    .runtime_bytes = kRuntimeBytes},
                   card.multiprocessors),
        kernels_(card),
        gemms_(device_, families_, kernels_.gemms) {
    device_.overlaps = card.code >= kFirstToOverlap;
    info_.fp8_gemms = info_.block_fp8_gemms = kernels_.gemms.front()->name() == kWgmmaGemm;
    info_.platform = fmt::format("{}, {} SMs, code for sm_{}, CUDA driver {}, cuBLASLt {}", card.name,
                                 card.multiprocessors, card.code, card.driver, gemms_.cublas_version());
  }

  // No other family multiplies FP8 activations.
  void avoid(std::string_view family_or_kernel) override {
    GpuBackend::avoid(family_or_kernel);
    if (family_or_kernel == kWgmmaGemm) info_.fp8_gemms = info_.block_fp8_gemms = false;
  }

  bool can_fuse(const Op& fused) const override {
    if (const auto* op = std::get_if<QuantizedNorm>(&fused)) return fits_quantize_input(op->quantize);
    if (const auto* op = std::get_if<FusedLinear>(&fused)) return gemms_.can_fuse(*op);
    if (const auto* op = std::get_if<GluInputGrad>(&fused)) return gemms_.can_fuse(*op);
    return GpuBackend::can_fuse(fused);
  }

 private:
  Kernel choose_kernel(const Op& op) override {
    return std::visit([this](const auto& typed) { return choose(typed); }, op);
  }

  template <class TypedOp>
  Kernel choose(const TypedOp& op) {
    if constexpr (requires { gemms_.choose(op); }) return gemms_.choose(op);
    if constexpr (requires { gpu::prepare(device_, op); }) return gpu::prepare(device_, op);
    fail("{}: the CUDA back end has no kernel for it; use --device cpu", op.kName);
  }

  template <class TypedOp>
    requires kIsOneOf<TypedOp, Attention, AttentionGrad, Attend, AttendGrad>
  Kernel choose(const TypedOp& op) {
    Steps steps;
    AttentionProblem problem = problem_of(steps, device_, op);
    const auto family = std::ranges::find_if(kernels_.attention, [&](const auto& own) {
      return own.takes(problem) && families_.allows(own.name);
    });
    if (family == kernels_.attention.end()) return general_attention(steps, problem);

    // Where replies share a step with prompts, each kind has its kernel.
    if constexpr (std::is_same_v<TypedOp, Attention>) {
      if (op.is_decoding() || verifies_few(op))
        return of_family(family->name, family->prepare_decoding(device_, op));
      Attention single_rows = op;
      std::tie(single_rows.kind, single_rows.queries) = std::pair(StepKind::prefill, 1);
      if (op.cache) steps.add(family->prepare_decoding(device_, single_rows));
      problem.skips_single_rows = static_cast<bool>(op.cache);
    }
    (problem.is_gradient() ? family->add_gradient : family->add_forward)(steps, device_, problem);
    return of_family(family->name, steps.kernel());
  }

  // The decoding kernels read the keys once for each query. That is quicker while SMs would otherwise be
  // idle.
  bool verifies_few(const Attention& op) const {
    return op.kind == StepKind::verify && op.out.rows * op.heads.kv <= 2 * device_.multiprocessors;
  }

  Kernel choose(const DeltaNet& op) { return choose_delta_rule(op, op); }
  Kernel choose(const DeltaNetGrad& op) { return choose_delta_rule(op, op.forward); }

  Kernel choose_delta_rule(const auto& op, const DeltaNet& forward) {
    constexpr DeltaRule kChunked{"mma_delta_net", add_chunked_rule};
    if (!suits_chunked_rule(forward) || !families_.allows(kChunked.name)) return gpu::prepare(device_, op);
    return of_family(kChunked.name, gpu::prepare(device_, op, kChunked));
  }

  Kernel choose(const Sample& op) { return choose_sampling(op, kernels_.sample_in_cluster); }
  Kernel choose(const TopTokens& op) { return choose_sampling(op, kernels_.list_in_cluster); }

  Kernel choose_sampling(const auto& op, auto in_cluster) {
    constexpr std::string_view kFamily = "cluster_sampling";
    if (op.logits.cols <= kMostLogitsInBlock || in_cluster == nullptr || !families_.allows(kFamily))
      return gpu::prepare(device_, op);
    return of_family(kFamily, in_cluster(device_, op));
  }

  Kernel choose(const Quantize& op) {
    return fits_quantize_input(op) ? choose(QuantizedNorm{.quantize = op}) : gpu::prepare(device_, op);
  }

  Kernel choose(const QuantizedNorm& op) { return prepare_quantize_input(device_, op); }

  CardKernels kernels_;
  GemmTable gemms_;
};

}  // namespace
}  // namespace tonic::gpu

namespace tonic {

std::unique_ptr<Backend> open_gpu_backend() {
  return gpu::as_the_user_allows(std::make_unique<gpu::CudaBackend>(gpu::current_card()));
}

}  // namespace tonic
