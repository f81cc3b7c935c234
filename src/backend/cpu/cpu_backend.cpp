#include "backend/cpu/cpu_backend.h"

#include <algorithm>

#include "backend/cpu/kernels.h"
#include "backend/cpu/packing.h"
#include "core/error.h"
#include "core/host.h"
#include "ops/host_backend.h"

namespace tonic {
namespace {

struct Build {
  CpuIsa isa;
  cpu::RunOp* run_op;
};

// The builds of the kernels that this machine can run, best first. Each test names the features that
// CMakeLists.txt turns on for that build.
std::vector<Build> runnable_builds() {
  std::vector<Build> builds;
#ifdef __x86_64__
  // F16C, which not every compiler can test for, is in every processor that has AVX2.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool avx512_bf16 =
      avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
  if (avx512_bf16) builds.push_back({CpuIsa::avx512_bf16, cpu::avx512_bf16::run_op});
  if (avx512) builds.push_back({CpuIsa::avx512, cpu::avx512::run_op});
  if (avx2) builds.push_back({CpuIsa::avx2, cpu::avx2::run_op});
#endif
  builds.push_back({CpuIsa::portable, cpu::portable::run_op});
  return builds;
}

// In every other op the first operand that is not integer, if any, has the activations' dtype.
DType activations_of(const Op& op) {
  if (const auto* gather = std::get_if<Gather>(&op); gather != nullptr && gather->table.scales)
    return gather->out.dtype;
  DType dtype = DType::i32;
  for_each_operand(op, [&](const Tensor& tensor) {
    if (dtype == DType::i32 && tensor.dtype != DType::u8) dtype = tensor.dtype;
  });
  const bool takes_f16 = std::visit([]<class Typed>(const Typed&) { return LibraryOp<Typed>; }, op);
  require(dtype == DType::bf16 || dtype == DType::f32 || dtype == DType::i32 ||
              (dtype == DType::f16 && takes_f16),
          "{}: the CPU has no kernel for {} activations", name_of(op), name_of(dtype));
  return dtype;
}

void check_packing(const Linear& op) {
  require(op.out.dtype != DType::f16 || (op.weight.dtype == DType::f16 && !op.weight.packed),
          "linear: f16 activations need a plain f16 weight, not {}", op.weight.describe());
  if (!op.weight.packed && op.weight.encoding.is_plain()) return;
  for (const Tensor& part : {Tensor(op.weight), op.weight.group_scales()}) {
    require(!part || (part.packed && part.matrices == op.experts()),
            "linear: {} must be packed as {} matrices", part.describe(), op.experts());
  }
}

void check_layouts(const Attend& op) {
  require(!op.q_layout && !op.k_layout && !op.v_layout, "attend: the CPU has no kernel for strided heads");
}

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(int threads, Build build)
      : build_(build),
        pool_(threads),
        info_{.kind = "cpu",
              .description =
                  fmt::format("CPU, {}, {} thread{}", name_of(build.isa), threads, threads == 1 ? "" : "s"),
              .is_host = true} {}

  const DeviceInfo& info() const override { return info_; }

  int64_t packed_bytes(const Tensor& weight) const override { return cpu::packed_bytes(weight); }

  void upload_rows(const Tensor& target, int64_t first_row, int64_t rows, const void* source) override {
    if (!target.packed) return HostBackend::upload_rows(target, first_row, rows, source);
    cpu::Job job(pool_, nullptr);
    cpu::pack_rows(target, first_row, rows, static_cast<const std::byte*>(source), job);
  }

  bool can_fuse(const Op& fused) const override { return std::holds_alternative<ResidualNorm>(fused); }

  Kernel prepare(const Op& op) override {
    const DType activations = activations_of(op);
    if (const auto* linear = std::get_if<Linear>(&op)) check_packing(*linear);
    if (const auto* gather = std::get_if<Gather>(&op); gather != nullptr && gather->table.scales)
      require(gather->table.packed && gather->table.scales.packed, "gather: {} must be packed",
              gather->table.describe());
    if (const auto* attend = std::get_if<Attend>(&op)) check_layouts(*attend);
    if (const auto* gradient = std::get_if<AttendGrad>(&op)) check_layouts(gradient->forward);
    cpu::Job rehearsal = cpu::Job::rehearsal(pool_);
    build_.run_op(op, activations, rehearsal);
    const auto launch = [this, op, activations](std::byte* workspace) {
      cpu::Job job(pool_, workspace);
      build_.run_op(op, activations, job);
    };
    const bool is_scalar = std::visit([]<class Typed>(const Typed&) { return cpu::ScalarOp<Typed>; }, op);
    return {std::string(is_scalar ? "scalar" : name_of(build_.isa)), launch, rehearsal.workspace_bytes()};
  }

 private:
  Build build_;
  ThreadPool pool_;
  DeviceInfo info_;
};

}  // namespace

std::string_view name_of(CpuIsa isa) {
  constexpr std::string_view kNames[] = {"portable", "avx2", "avx512", "avx512_bf16"};
  return kNames[static_cast<int>(isa)];
}

std::vector<CpuIsa> supported_cpu_isas() {
  std::vector<CpuIsa> isas;
  for (const Build& build : runnable_builds()) isas.push_back(build.isa);
  return isas;
}

std::unique_ptr<Backend> open_cpu_backend(int threads, CpuIsa isa) {
  constexpr int kMaxThreads = 1024;
  require(threads >= 0 && threads <= kMaxThreads, "cannot run on {} threads: the range is 1 to {}", threads,
          kMaxThreads);
  const std::vector<Build> builds = runnable_builds();
  const auto build = std::ranges::find(builds, isa, &Build::isa);
  require(build != builds.end(), "this processor lacks {}", name_of(isa));
  return std::make_unique<CpuBackend>(threads == 0 ? usable_cores() : threads, *build);
}

}  // namespace tonic
