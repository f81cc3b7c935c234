#include "train/run/job.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "checkpoint/centered_tables.h"
#include "checkpoint/peft/trained_adapter.h"
#include "core/error.h"
#include "train/run/chat_tokens.h"
#include "train/run/folder.h"
#include "train/step/method.h"

namespace tonic {
namespace {

// An adapter keeps its shape, which the flags may only repeat.
LoraSpec lora_going_on(const Checkpoint& model, const Settings& settings) {
  LoraSpec lora = continued_lora(model);
  const auto require_own = [&](bool is_same, std::string_view own, std::string_view advice) {
    require(
        is_same,
        "the adapter {} has {}: {} to go on training it, or merge it with `tonic export` to start another",
        model.adapter()->folder().string(), own, advice);
  };
  require_own(settings.lora == lora.rank, fmt::format("a rank of {}", lora.rank),
              fmt::format("give --lora {}", lora.rank));
  require_own(settings.lora_alpha == Settings::kAutomatic || settings.lora_alpha == lora.alpha,
              fmt::format("an alpha of {}", lora.alpha), "leave out --lora-alpha");
  if (settings.lora_target_modules.empty()) return lora;
  const LoraSpec asked = new_lora(model.config(), lora.rank, lora.alpha, settings.lora_target_modules);
  const auto adapt_alike = [&](const Parameter& parameter) {
    const auto is_adapted = [](const LoraBlock& block) { return block.rank > 0; };
    return std::ranges::equal(lora.blocks(parameter), asked.blocks(parameter), {}, is_adapted, is_adapted);
  };
  require_own(std::ranges::all_of(ParameterTable(model.config().spec), adapt_alike), "other target modules",
              "leave out --lora-target-modules");
  return lora;
}

}  // namespace

Method TrainingJob::method() const {
  Method method = method_for(dtype, settings);
  method.teacher = teacher;
  method.sharing = sharing;
  if (settings.lora == 0) {
    require(settings.lora_alpha == Settings::kAutomatic, "--lora-alpha needs --lora");
    require(settings.lora_target_modules.empty(), "--lora-target-modules needs --lora");
    return method;
  }
  require(base != nullptr, "--lora adapts trained weights, so it needs --model");
  require(!belongs_to_unfinished_run(base->path()),
          "an adapter needs its base for good, but the unfinished run may yet remove {}: adapt a copy from "
          "`tonic export`",
          base->path().string());
  require(!method.muon_momentum, "--optimizer muon is for whole matrices, so it does not go with --lora");
  const double alpha =
      settings.lora_alpha == Settings::kAutomatic ? 2.0 * settings.lora : settings.lora_alpha;
  method.lora = base->adapter() ? lora_going_on(*base, settings)
                                : new_lora(model, settings.lora, alpha, settings.lora_target_modules);
  add_token_rows(*method.lora, *base, chat_tokens);

  // What is trained itself, or has an earlier adapter's change merged into it, is widened. So is MXFP4 that
  // ZeRO is asked to divide.
  method.frozen = frozen;
  if (settings.zero == "3")
    std::erase_if(method.frozen, [](const auto& one) { return one.second == kMxfp4; });
  const ParameterTable table(model.spec);
  for (int index = 0; index < table.size(); ++index) {
    const std::string name = table[index].name();
    const Adapter::Change& change = base->change_of(index);
    if (method.lora->whole.contains(name) || method.lora->tokens.contains(name) || change.tokens ||
        (change.pair && method.lora->width(table[index]) == 0))
      method.frozen.erase(name);
  }
  return method;
}

std::string TrainingJob::dtype_name() const {
  // MXFP4 is exact in bf16, so it is no part of the name.
  if (std::ranges::none_of(frozen, [](const auto& one) { return one.second.is_integer(); }))
    return std::string(name_of(dtype));
  return fmt::format("{} on {}", name_of(dtype), ModelFormat{.encodings = frozen}.dtype_name());
}

void TrainingJob::prepare_adapter(const std::optional<Path>& checkpoint, bool has_chats) {
  if (settings.lora == 0) return;
  adapter_base = base->as_base(base_name);
  earlier_adapter = base->adapter();
  if (checkpoint) {
    const Adapter saved(*checkpoint);
    base->require_base_of(saved);
    chat_tokens = tokens_with_rows(saved, model);
  } else if (has_chats && tokenizer) {
    chat_tokens = untrained_chat_tokens(*base, *tokenizer);
  }
}

RowReader TrainingJob::starting_weights(const Model& trained) const {
  const auto seed = static_cast<uint64_t>(settings.seed);
  if (base == nullptr) return initial_weights(trained, seed);
  const std::optional<LoraSpec>& lora = trained.format().lora;
  if (!lora) return with_centered_tables(trained, base->rows()).value_or(base->rows());
  const RowReader factors =
      base->adapter() ? adapter_rows(*base->adapter(), model, *lora) : initial_weights(trained, seed);
  return
      [&trained, factors, merged = base->rows()](int index, int64_t first_row, int64_t rows, float* values) {
        const TrainedTensor& tensor = trained.trained()[index];
        if (tensor.kind == TrainedTensor::whole) return merged(tensor.parameter, first_row, rows, values);
        if (tensor.kind != TrainedTensor::token_rows) return factors(index, first_row, rows, values);
        const std::vector<int32_t>& ids = trained.weight(tensor.parameter).tokens->ids;
        for (int64_t row = 0; row < rows; ++row)
          merged(tensor.parameter, ids[first_row + row], 1, values + row * tensor.cols);
      };
}

Json TrainingJob::model_definition() const {
  Json definition = model_fields(model);
  definition["dtype"] = dtype_name();
  definition["initial_weights"] = base != nullptr ? base_fingerprint : "random";
  definition["tokenizer"] = base != nullptr || tokenizer ? "given" : "trained";
  definition["objective"] = settings.objective;
  if (teacher_weights) definition["teacher"] = teacher_weights->fingerprint();
  if (settings.samples_replies()) definition["rewards"] = rewards.public_names();
  return definition;
}

void TrainingJob::adopt_stop_tokens(bool has_chats) {
  if (!tokenizer) return;
  const auto stop_at = [&](std::optional<int32_t> id) {
    if (id) add_eos_id(model, *id);
  };
  stop_at(tokenizer->eos_id());
  if (base == nullptr) {
    model.bos_id = tokenizer->bos_id();
    stop_at(tokenizer->find_token("<|im_end|>"));
  }
  if (has_chats) stop_at(end_of_turn(*tokenizer));
}

}  // namespace tonic
