#include "inspect_ranks.h"

#include "core/error.h"
#include "model/serving.h"

namespace tonic {
namespace {

// The first of some ranks that do not exist. Programs can be planned for it, but not run.
class PlannedRanks final : public Communicator {
 public:
  explicit PlannedRanks(int count) : Communicator(0, count) {}
  Kernel prepare(const Collective& /*op*/) override { return {"planned"}; }
};

// By each rank, on a ring. It receives as much.
int64_t sent_bytes(const Op& op) {
  const auto* exchange = std::get_if<Collective>(&op);
  if (exchange == nullptr || exchange->phase == Collective::Phase::finish) return 0;
  const int size = exchange->ranks->size();
  return (exchange->kind == Collective::Kind::all_reduce ? 2 : 1) * exchange->whole.bytes() * (size - 1) /
         size;
}

int64_t sent_bytes(const Executable& executable) {
  int64_t bytes = 0;
  for (const Executable::Step& step : executable.steps()) bytes += sent_bytes(step.op);
  return bytes;
}

std::string describe_training(const Model& whole, const Method& method, StepPlan plan) {
  constexpr const char* kRow = "{:<12}{:>12}{:>12}{:>20}{:>16}{:>24}\n";
  std::string text =
      fmt::format("Training on {} devices, each with {} x {} tokens at a time. On each device:\n",
                  method.ranks->size(), plan.micro_batch, plan.seq_len);
  text += fmt::format(kRow, "ZeRO stage", "state", "memory", "with recomputation", "sent in a step",
                      "per extra micro-batch");
  for (plan.zero = 0; plan.zero <= Sharding::kLastStage; ++plan.zero) {
    plan.recompute = Recompute::none;
    const Trainer keeping(whole.backend(), whole.spec(), method, plan);
    plan.recompute = Recompute::full;
    const Trainer recomputing(whole.backend(), whole.spec(), method, plan);
    const int64_t in_pass = sent_bytes(keeping.gradient_pass());
    text += fmt::format(kRow, plan.zero, format_bytes(keeping.bytes() - keeping.activation_bytes()),
                        format_bytes(keeping.bytes()), format_bytes(recomputing.bytes()),
                        format_bytes(in_pass + sent_bytes(keeping.update())),
                        plan.zero < 2 ? "nothing" : format_bytes(in_pass));
  }
  return text;
}

std::string describe_serving(const Model& whole, Communicator& ranks, int64_t sequences) {
  ModelFormat format = whole.format();
  format.tensor_parallel = &ranks;
  const Model model(whole.backend(), whole.spec(), format);
  Pool pool(model.backend());
  const CacheLayout layout(model);
  const KvCache cache(pool, layout, 1);
  const Batch batch(pool, sequences, sequences, 1, layout.groups.count());
  const Executable step(model.backend(), serving_program(model, batch.inputs(sequences, sequences), cache,
                                                         SamplingHead::in(pool, model, sequences)));
  return fmt::format(
      "Serving with --tensor-parallel-size {}. On each device: {} of weights, {} of KV cache a token, "
      "and {} sent in a decode step of {}\n",
      ranks.size(), format_bytes(model.bytes()), format_bytes(layout.token_bytes()),
      format_bytes(sent_bytes(step)), sequences);
}

}  // namespace

std::string describe_ranks(int count, const Model& whole, Method method, StepPlan plan) {
  PlannedRanks ranks(count);
  method.ranks = &ranks;
  const std::string training = describe_training(whole, method, plan);
  try {
    return training + "\n" + describe_serving(whole, ranks, plan.micro_batch);
  } catch (const Error& error) {
    return fmt::format("{}\nIt cannot be served so: {}\n", training, error.what());
  }
}

}  // namespace tonic
