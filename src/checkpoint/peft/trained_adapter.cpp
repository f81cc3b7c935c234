#include "checkpoint/peft/trained_adapter.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tonic {
namespace {

std::string last_name(const std::string& module) { return module.substr(module.rfind('.') + 1); }

// peft's rule for a list of `target_modules`.
bool is_target(const std::string& module, const std::string& target) {
  return module == target || module.ends_with('.' + target);
}

std::set<std::string> split_targets(std::string_view list) {
  std::string words(list);
  std::ranges::replace(words, ',', ' ');
  std::set<std::string> targets;
  for (const auto word : std::views::split(words, ' ')) {
    if (!word.empty()) targets.emplace(word.begin(), word.end());
  }
  return targets;
}

// Gives each dense projection the blocks that block_of(parameter, part) returns, unless none has a rank.
template <class BlockOf>
LoraSpec::Blocks choose_blocks(const ModelConfig& config, const BlockOf& block_of) {
  LoraSpec::Blocks chosen;
  for (const Parameter& parameter : ParameterTable(config.spec)) {
    if (parameter.kind != ParameterKind::projection || parameter.routed) continue;
    std::vector<LoraBlock> blocks;
    for (const StoredPart& part : config.family->parts(parameter, config.spec))
      blocks.push_back(block_of(parameter, part));
    if (std::ranges::any_of(blocks, &LoraBlock::rank)) chosen[parameter.name()] = blocks;
  }
  return chosen;
}

// Some rows and columns of a TrainedTensor that the file holds as one tensor.
struct SavedTensor {
  TensorEntry entry;
  StoredPart place;  // Its rows, which in a B are ordered as the base's are, and the count of its columns.
  int64_t first_col;
};

std::vector<SavedTensor> saved_tensors(const TrainedTensor& tensor, const Parameter& parameter,
                                       const ModelConfig& config, const LoraSpec& lora) {
  std::vector<StoredPart> parts = config.family->parts(parameter, config.spec);
  std::vector<SavedTensor> all_saved;
  const auto add = [&](std::string name, Shape shape, StoredPart place, int64_t first_col = 0) {
    all_saved.push_back({{std::move(name), DType::f32, std::move(shape)}, std::move(place), first_col});
  };
  if (tensor.kind == TrainedTensor::token_rows) {
    add(peft_names::token_rows(parts.front()), {tensor.rows, tensor.cols},
        {.rows = tensor.rows, .cols = tensor.cols});
  } else if (tensor.kind == TrainedTensor::whole) {
    if (parameter.role == Role::embedding && config.spec.tied_head)
      parts.push_back(table_part(config, Role::head));
    for (const StoredPart& part : parts) add(peft_names::whole(part), part.shape, part);
  } else {
    const std::vector<LoraBlock> blocks = lora.blocks(parameter);
    for (int64_t i = 0; i < std::ssize(blocks); ++i) {
      StoredPart& part = parts[i];
      const int64_t rank = blocks[i].rank;
      const int64_t first = i * lora.block_width(parameter);
      if (rank > 0 && tensor.kind == TrainedTensor::lora_a) {
        add(peft_names::factor(part, 'A'), {rank, part.cols},
            {.first_row = first, .rows = rank, .cols = part.cols});
      } else if (rank > 0) {
        part.cols = rank;
        add(peft_names::factor(part, 'B'), {part.rows, rank}, part, first);
      }
    }
  }
  return all_saved;
}

// Calls visit(table's part, tokens) on each table that has token rows.
template <class Visit>
void for_each_token_table(const ModelConfig& config, const LoraSpec& lora, const Visit& visit) {
  const ParameterTable table(config.spec);
  for (const Role role : {Role::embedding, Role::head}) {
    const auto tokens = lora.tokens.find(table[table.index_of(role)].name());
    if (tokens != lora.tokens.end()) visit(table_part(config, role), tokens->second);
  }
}

// Modules go by their last names, unless one that is not adapted has that name too.
Json options_of(const ModelConfig& config, const LoraSpec& lora) {
  std::vector<std::string> adapted;
  std::set<std::string> shared_names;
  for (const std::string& module : carried_modules(config)) {
    shared_names.insert(last_name(module));
    shared_names.insert(last_name(module.substr(0, module.rfind('.'))));  // Which may only wrap it.
  }
  bool transposed = false;
  for (const Parameter& parameter : ParameterTable(config.spec)) {
    if (parameter.kind != ParameterKind::projection) continue;
    const std::vector<LoraBlock> blocks = lora.blocks(parameter);
    for (size_t i = 0; const StoredPart& part : config.family->parts(parameter, config.spec)) {
      if (blocks.empty() || blocks[i++].rank == 0) {
        shared_names.insert(last_name(part.module()));
      } else {
        adapted.push_back(part.module());
        transposed = part.transposed;
      }
    }
  }
  std::set<std::string> targets;
  for (const std::string& module : adapted)
    targets.insert(shared_names.contains(last_name(module)) ? module : last_name(module));
  return {{"peft_type", "LORA"},       {"task_type", "CAUSAL_LM"},    {"r", lora.rank},
          {"lora_alpha", lora.alpha},  {"lora_dropout", 0.0},         {"bias", "none"},
          {"target_modules", targets}, {"fan_in_fan_out", transposed}};
}

void write_options(const Path& folder, const ModelConfig& config, const LoraSpec& lora,
                   const std::string& base, const Adapter* earlier) {
  Json options = earlier != nullptr ? earlier->options().json() : options_of(config, lora);
  const size_t at = base.starts_with('/') ? std::string::npos : base.find('@');
  options["base_model_name_or_path"] = base.substr(0, at);
  options["revision"] = at == std::string::npos ? Json() : Json(base.substr(at + 1));
  if (earlier == nullptr || !earlier->options().has_tokens()) {
    for_each_token_table(config, lora, [&](const StoredPart& table, const std::vector<int32_t>& tokens) {
      Json& indices = options["trainable_token_indices"];
      (config.spec.tied_head ? indices : indices[table.module()]) = tokens;
    });
  }
  write_json(folder / AdapterOptions::kFile, options);
}

// The tensors of an earlier adapter that are still needed beside the trained ones, by their new names.
std::map<std::string, const StoredTensor*> carried_tensors(const Adapter& earlier, const ModelConfig& config,
                                                           const LoraSpec& lora,
                                                           std::span<const TensorEntry> trained) {
  std::map<std::string, const StoredTensor*> carried;
  for (const auto& [name, tensor] : earlier.files().tensors()) {
    if (!peft_names::is_spare(name)) carried[name] = &tensor;
  }
  for (const TensorEntry& entry : trained) carried.erase(entry.name);
  for_each_token_table(config, lora, [&](const StoredPart& table, const std::vector<int32_t>& /*tokens*/) {
    carried.erase(peft_names::token_rows(table));  // A tied head's, which are now out of date.
    if (const auto resized = carried.extract(peft_names::whole(table)))
      carried[peft_names::whole(table, peft_names::kTokenWrapper)] = resized.mapped();
  });
  return carried;
}

// A file orders rows only within a projection, whose B is small enough to be read at once.
void write_saved(TensorWriter& writer, const SavedTensor& saved, const TrainedTensor& tensor,
                 const std::function<void(int64_t, int64_t, float*)>& read_rows) {
  const StoredPart& place = saved.place;
  const auto write = [&](int64_t first, int64_t rows, float* values) {
    read_rows(place.first_row + first, rows, values);
    require(
        std::all_of(values, values + rows * tensor.cols, [](float value) { return std::isfinite(value); }),
        "{} holds a value that is not finite", tensor.name);
    std::vector<float> stored(rows * place.cols);
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(&values[row * tensor.cols + saved.first_col], place.cols,
                  &stored[place.stored_row(row) * place.cols]);
    }
    writer.write(stored.data(), std::ssize(stored) * size_of(DType::f32));
  };
  if (tensor.kind != TrainedTensor::lora_b) return for_each_row_block(place.rows, tensor.cols, write);
  write(0, place.rows, std::vector<float>(place.rows * tensor.cols).data());
}

LoraSpec pairs_of(const Adapter& adapter, const ModelConfig& config) {
  const auto block_of = [&](const Parameter& /*parameter*/, const StoredPart& part) -> LoraBlock {
    const std::optional<Adapter::Pair> pair = adapter.change_of(part).pair;
    return pair ? LoraBlock{part.rows, pair->rank, pair->scale} : LoraBlock{part.rows};
  };
  return {.rank = adapter.options().rank(),
          .alpha = adapter.options().alpha(),
          .chosen = choose_blocks(config, block_of)};
}

}  // namespace

LoraSpec new_lora(const ModelConfig& config, int64_t rank, double alpha, std::string_view targets) {
  const ModelSpec& spec = config.spec;
  require(rank <= spec.hidden, "a LoRA rank of {} is past the model's width of {}", rank, spec.hidden);
  const bool has_experts = std::ranges::any_of(ParameterTable(spec), &Parameter::routed);
  const std::set<std::string> names = split_targets(targets == "all-linear" ? "" : targets);
  std::set<std::string> unmatched = names;
  std::set<std::string> offered;
  const auto block_of = [&](const Parameter& parameter, const StoredPart& part) -> LoraBlock {
    constexpr Role kMixers[] = {Role::qkv, Role::attention_out, Role::delta_in, Role::delta_out};
    if (has_experts && std::ranges::count(kMixers, parameter.role) == 0) return {part.rows};
    const std::string module = part.module();
    const auto names_it = [&](const std::string& name) { return is_target(module, name); };
    offered.insert(last_name(module));
    std::erase_if(unmatched, names_it);
    if (!names.empty() && std::ranges::none_of(names, names_it)) return {part.rows};
    return {part.rows, rank, alpha / static_cast<double>(rank)};
  };
  LoraSpec lora{.rank = rank, .alpha = alpha, .chosen = choose_blocks(config, block_of)};
  require(unmatched.empty(),
          "--lora-target-modules: LoRA cannot train {} in this {} model, only {} or all-linear",
          fmt::join(unmatched, ", "), config.family->name(), fmt::join(offered, ", "));
  return lora;
}

LoraSpec plain_lora(const Checkpoint& model) {
  const Adapter& adapter = *model.adapter();
  const LoraSpec lora = pairs_of(adapter, model.config());
  const ParameterTable table(model.config().spec);
  std::set<std::string> in_pairs;
  for (const TrainedTensor& tensor : trained_tensors(table, lora)) {
    for (const SavedTensor& saved : saved_tensors(tensor, table[tensor.parameter], model.config(), lora))
      in_pairs.insert(saved.entry.name);
  }
  for (const auto& [name, tensor] : adapter.files().tensors()) {
    require(
        in_pairs.contains(name),
        "{} is no LoRA pair on a dense projection, so the adapter cannot share its base: serve it as MODEL",
        tensor.origin);
  }
  return lora;
}

LoraSpec continued_lora(const Checkpoint& model) {
  const Adapter& adapter = *model.adapter();
  const AdapterOptions& options = adapter.options();
  const ModelConfig& config = model.config();
  require(!options.uses_dora(),
          "{} has use_dora, which Tonic runs but does not train: merge it first, with `tonic export`",
          adapter.folder().string());
  LoraSpec lora = pairs_of(adapter, config);

  const ParameterTable table(config.spec);
  for (int index = 0; index < table.size(); ++index) {
    const Parameter& parameter = table[index];
    const auto is_saved = [&](const StoredPart& part) {
      return part.is_plain() && options.saves_whole(part.module()) &&
             adapter.files().tensors().contains(peft_names::whole(part));
    };
    if (std::ranges::all_of(config.family->parts(parameter, config.spec), is_saved)) {
      lora.whole.insert(parameter.name());
    } else if (const auto& tokens = model.change_of(index).tokens; tokens && !model.was_untied()) {
      lora.tokens[parameter.name()] = tokens->ids;
    }
  }
  require(lora.count(table) > 0,
          "{} adapts nothing that Tonic trains with --lora: merge it first, with `tonic export`",
          adapter.folder().string());
  return lora;
}

void add_token_rows(LoraSpec& lora, const Checkpoint& model, const std::vector<int32_t>& tokens) {
  if (tokens.empty() || model.was_untied() || (model.adapter() && model.adapter()->options().has_tokens()))
    return;
  // Adam moves a row's logit in proportion to the width, and the usual rates suit the usual widths. At those
  // rates, a narrow model would end a short run still unsure where to stop.
  constexpr double kUsualWidth = 4096;
  constexpr double kMostRate = 10;
  lora.token_rate = std::clamp(kUsualWidth / static_cast<double>(model.config().spec.hidden), 1.0, kMostRate);

  const ParameterTable table(model.config().spec);
  for (const Role role : {Role::embedding, Role::head}) {
    const int index = table.index_of(role);
    if (!model.change_of(index).pair && !lora.whole.contains(table[index].name()))
      lora.tokens[table[index].name()] = tokens;
  }
}

std::vector<int32_t> tokens_with_rows(const Adapter& adapter, const ModelConfig& config) {
  const auto of = [&](Role role) {
    return adapter.options().tokens_of(table_part(config, role).module(), role == Role::embedding);
  };
  return of(Role::embedding).empty() ? of(Role::head) : of(Role::embedding);
}

RowReader adapter_rows(const Adapter& adapter, const ModelConfig& config, const LoraSpec& lora) {
  const ParameterTable table(config.spec);
  return [&adapter, config, lora, table, tensors = trained_tensors(table, lora)](
             int index, int64_t first_row, int64_t rows, float* values) {
    const TrainedTensor& tensor = tensors[index];
    std::fill_n(values, rows * tensor.cols, 0.0F);
    for (const auto& [entry, place, first_col] :
         saved_tensors(tensor, table[tensor.parameter], config, lora)) {
      const StoredTensor& stored = adapter.files().at(entry.name, entry.shape);
      const int64_t end = std::min(first_row + rows, place.first_row + place.rows);
      for (int64_t row = std::max(first_row, place.first_row); row < end; ++row) {
        stored.read(place.stored_row(row - place.first_row) * place.cols, place.cols,
                    values + (row - first_row) * tensor.cols + first_col);
      }
    }
    adapter.files().require_unchanged();
  };
}

void write_adapter(const Path& folder, const ModelConfig& config, const LoraSpec& lora,
                   const AdapterBase& base, const Adapter* earlier, const RowReader& read_rows) {
  const ParameterTable table(config.spec);
  const std::vector<TrainedTensor> tensors = trained_tensors(table, lora);
  std::vector<std::vector<SavedTensor>> all_saved;
  std::vector<TensorEntry> entries;
  for (const TrainedTensor& tensor : tensors) {
    all_saved.push_back(saved_tensors(tensor, table[tensor.parameter], config, lora));
    for (const SavedTensor& saved : all_saved.back()) entries.push_back(saved.entry);
  }
  std::map<std::string, const StoredTensor*> carried;
  if (earlier != nullptr) carried = carried_tensors(*earlier, config, lora, entries);
  for (const auto& [name, tensor] : carried)
    entries.push_back({name, memory_type(tensor->type), tensor->shape});

  TensorWriter writer(folder / Adapter::kWeightsFile, entries);
  for (int index = 0; index < std::ssize(tensors); ++index) {
    for (const SavedTensor& saved : all_saved[index])
      write_saved(writer, saved, tensors[index], std::bind_front(read_rows, index));
  }
  for (const auto& [name, tensor] : carried) writer.write(tensor->bytes.data(), std::ssize(tensor->bytes));
  if (!carried.empty()) earlier->files().require_unchanged();
  writer.finish();
  write_options(folder, config, lora, base.name, earlier);
  write_generation_config(folder, config);
  base.write_record(folder);
}

}  // namespace tonic
