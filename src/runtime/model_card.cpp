#include "runtime/model_card.h"

#include <algorithm>
#include <fstream>
#include <set>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "checkpoint/checkpoint.h"
#include "core/checksum.h"
#include "core/error.h"
#include "data/files/sources.h"
#include "hub/hub.h"
#include "hub/repo_id.h"
#include "runtime/local_paths.h"
#include "text/utf8.h"
#include "train/run/folder.h"
#include "train/run/state.h"

namespace tonic {
namespace {

// A name as code, which Markdown and HTML leave alone.
std::string as_code(const std::string& name) {
  std::string text = name.starts_with(kHubPrefix) ? name : public_name(name);
  std::ranges::replace_if(
      text, [](unsigned char byte) { return byte < ' ' || byte == '`' || byte == '|'; }, '?');
  return "`" + take_complete_utf8(text) + "`";
}

// OWNER/NAME, from OWNER/NAME[@REVISION][/GLOB or :TYPE]. Empty if that is not how it begins.
std::string repo_of(std::string_view address) {
  const RepoId repo(leading_repo_id(address.substr(0, address.find(':'))));
  return is_repo_id(repo.name) ? repo.name : "";
}

// A card ends with the checksum of the rest, in a comment that the Hub does not show.
constexpr std::string_view kSealStart =
    "\n<!-- Tonic wrote this card, and may replace it until it is edited. ";

std::string sealed(std::string_view card) {
  return fmt::format("{}{}{} -->\n", card, kSealStart, checksum_of(card));
}

void read_training(const Path& checkpoint, ModelSummary& summary) {
  const Path run = canonical(checkpoint).parent_path();
  if (!exists(run / RunFolder::kRunFile) || !is_directory(checkpoint / "training")) return;
  const Json facts = read_versioned(run / RunFolder::kRunFile);
  TrainingSummary& training = summary.training.emplace();
  try {
    summary.base = facts.at("base");
    for (const Json& source : facts.at("sources"))
      training.sources.push_back({source.at("name"), source.at("weight")});
  } catch (const Json::exception& error) {
    fail("{} is damaged: {}", (run / RunFolder::kRunFile).string(), error.what());
  }
  const int64_t step = RunState::read(checkpoint).step;
  std::ifstream metrics(run / "metrics.jsonl");
  for (std::string line; training.last_step.step != step && std::getline(metrics, line);) {
    if (const auto record = StepRecord::parse(line); record && record->step == step)
      training.last_step = *record;
  }
}

std::string front_matter(const ModelSummary& summary) {
  std::string text = fmt::format("---\nlibrary_name: {}\npipeline_tag: text-generation\ntags: [tonic]\n",
                                 summary.is_adapter ? "peft" : "transformers");
  if (names_hub_model(summary.base)) text += fmt::format("base_model: {}\n", repo_of(summary.base));
  std::set<std::string> datasets;
  for (const auto& source : summary.training.value_or(TrainingSummary()).sources) {
    if (source.name.starts_with(kHubPrefix)) datasets.insert(repo_of(source.name.substr(kHubPrefix.size())));
  }
  if (!datasets.empty()) text += fmt::format("datasets: [{}]\n", fmt::join(datasets, ", "));
  return text + "---\n";
}

std::string training_section(const TrainingSummary& training) {
  std::string text = "\n## Training\n\n";
  if (const StepRecord& last = training.last_step; last.step > 0) {
    text += fmt::format("{} steps on {} tokens. The last step's loss is {:.4f}", last.step,
                        format_count(static_cast<double>(last.tokens)), last.loss);
    text += last.held_out_loss ? fmt::format(", and the held-out loss {:.4f}.\n\n", *last.held_out_loss)
                               : ".\n\n";
  }
  text += "| Data | Share of the tokens |\n|---|---|\n";
  for (const auto& [name, share] : training.sources)
    text += fmt::format("| {} | {:.1f}% |\n", as_code(name), 100 * share);
  return text;
}

std::string scores_section(const ExportScores& scores) {
  std::vector<std::string> names(scores.sources.size());
  std::ranges::transform(scores.sources, names.begin(), as_code);
  return fmt::format(
      "\n## Perplexity\n\nOn {} tokens of {}, it is {:.3f}, and was {:.3f} before the export ({:+.2f}%).\n",
      scores.after.tokens, fmt::join(names, ", "), scores.after.perplexity(), scores.before.perplexity(),
      scores.percent_change());
}

}  // namespace

std::string describe(const ModelConfig& config, std::string_view weights) {
  const int64_t count = ParameterTable(config.spec).count();
  return fmt::format("This `{}` model has {} parameters{}{}, and a context of {} tokens.",
                     config.family->saved_as().name(), format_count(static_cast<double>(count)),
                     weights.empty() ? "" : " in ", weights, config.spec.context);
}

ModelSummary summarize_folder(const std::string& model, const Path& folder) {
  ModelSummary summary{.is_adapter = Adapter::is_in(folder)};
  if (!exists(Path(model))) summary.base = model;
  if (summary.is_adapter) {
    summary.base = Adapter(folder).base().name;
    summary.description = "This is a LoRA adapter, in peft's format.";
  } else {
    const Checkpoint checkpoint(folder);
    const bool is_fp8 =
        ModelFormat{.encodings = checkpoint.config().encodings}.dtype_name().starts_with("fp8");
    summary.description = describe(checkpoint.config(), is_fp8 ? "FP8" : "");
  }
  read_training(folder, summary);
  return summary;
}

std::string model_card(const ModelSummary& summary) {
  std::string text = front_matter(summary) + "\n" + summary.description;
  if (const std::string& base = summary.base; !base.empty())
    text += fmt::format(" It is made from {}.", names_hub_model(base) ? "`" + base + "`" : as_code(base));
  text += " `tonic serve` takes its folder or its Hub id.\n";
  if (summary.training) text += training_section(*summary.training);
  if (summary.scores) text += scores_section(*summary.scores);
  return sealed(text);
}

std::string kernel_card() {
  return sealed(
      "---\nlibrary_name: kernels\ntags: [tonic]\n---\n\n"
      "Tonic's kernels for PyTorch: attention, norms, rotary positions, SwiGLU and a fused loss, all "
      "differentiable.\nLoad them with `kernels.get_kernel`.\n");
}

bool is_unedited_card(std::string_view card) {
  return card == sealed(card.substr(0, card.rfind(kSealStart)));
}

}  // namespace tonic
