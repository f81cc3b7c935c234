#include "program/executable.h"

#include <algorithm>
#include <chrono>

#include "ops/communicator.h"
#include "program/fusion.h"
#include "program/memory_plan.h"
#include "program/overwriting.h"

namespace tonic {
namespace {

void launch(const Executable::Step& step) { step.kernel.launch(step.workspace->address); }

bool can_be_captured(const Executable::Step& step) {
  const auto* collective = std::get_if<Collective>(&step.op);
  return collective == nullptr || collective->ranks->can_be_captured();
}

}  // namespace

Executable::Executable(Backend& backend, const Program& program, BufferReuse reuse, Fusion fusion)
    : backend_(&backend) {
  const std::vector<Op> ops = fusion == Fusion::on ? fuse(program, backend) : program.ops();
  std::vector<Lifetime> lifetimes;
  std::unordered_map<const Storage*, size_t> lifetime_of;
  const auto use = [&](const std::shared_ptr<Storage>& storage) {
    const size_t now = steps_.size() - 1;
    const auto [entry, is_new] = lifetime_of.try_emplace(storage.get(), lifetimes.size());
    if (is_new) {
      lifetimes.push_back({storage->bytes, now, now});
      placements_.push_back({storage});
    }
    lifetimes[entry->second].last = reuse == BufferReuse::on ? now : ops.size();
  };

  for (const Op& op : ops) {
    const auto* collective = std::get_if<Collective>(&op);
    Kernel kernel = collective != nullptr ? collective->ranks->prepare(*collective) : backend.prepare(op);
    const auto workspace = std::make_shared<Storage>(Storage{.bytes = kernel.workspace_bytes});
    steps_.push_back({op, std::move(kernel), workspace});
    if (workspace->bytes > 0) use(workspace);
    for_each_operand(op, [&](const Tensor& tensor) {
      if (program.is_temporary(tensor)) use(tensor.storage);
    });
  }

  // Gradients lie in one Storage, so a single lender is enough.
  const std::vector<IdleTensor> idle = idle_tensors(program, ops);
  const std::shared_ptr<Storage> lender = idle.empty() ? nullptr : idle.front().tensor.storage;
  std::vector<Loan> loans;
  for (const auto& [tensor, until] : idle) {
    if (tensor.storage == lender) loans.push_back({tensor.offset, tensor.bytes(), until});
  }

  const MemoryPlan plan = plan_memory(lifetimes, loans);
  for (size_t i = 0; i < placements_.size(); ++i) {
    placements_[i].offset = plan.offsets[i];
    if (plan.borrowed[i]) placements_[i].lender = lender;
  }
  arena_bytes_ = plan.bytes;
}

void Executable::bind(std::byte* arena) {
  for (const auto& [storage, lender, offset] : placements_)
    storage->address = (lender ? lender->address : arena) + offset;
  replay_ = nullptr;
}

void Executable::capture() {
  if (!std::ranges::all_of(steps_, can_be_captured)) return;
  replay_ = backend_->capture([steps = steps_] {
    for (const Step& step : steps) launch(step);
  });
}

bool Executable::any_rank_recaptures(bool this_one_does) const {
  for (const Step& step : steps_) {
    if (const auto* collective = std::get_if<Collective>(&step.op))
      return collective->ranks->agree_to_recapture(this_one_does);
  }
  return this_one_does;
}

void Executable::run() const {
  if (replay_) return replay_();
  for (const Step& step : steps_) launch(step);
}

std::vector<double> Executable::time_steps() const {
  using Clock = std::chrono::steady_clock;
  std::vector<double> seconds;
  seconds.reserve(steps_.size());
  backend_->synchronize();
  for (const Step& step : steps_) {
    const auto start = Clock::now();
    launch(step);
    backend_->synchronize();
    seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  return seconds;
}

}  // namespace tonic
