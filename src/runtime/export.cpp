#include "runtime/export.h"

#include "checkpoint/centered_tables.h"
#include "checkpoint/staged_folder.h"
#include "core/error.h"
#include "train/run/checksums.h"
#include "train/run/folder.h"
#include "train/run/state.h"

namespace tonic {
namespace {

struct Target {
  WeightFormat format;
  std::string_view name;
  std::string_view detail;
  std::string_view misfit;  // Why a projection may stay in bf16.
};

Target target_of(const std::string& quantize) {
  if (quantize == "fp8")
    return {WeightFormat{.projections = kFp8ByRow}, "FP8", "FP8 with a scale for each row",
            "no FP8 format holds their layout"};
  if (quantize.empty()) return {WeightFormat{DType::bf16}, "bf16", "bf16"};
  return {WeightFormat{.projections = kFp8ByBlock}, "block FP8",
          "FP8 with a scale for each block of 128 x 128", "blocks of 128 x 128 do not divide them"};
}

// Refuses an FP8 export that would hold no FP8, and returns the share of the projections that stay in bf16.
double check_quantizable(const ModelSource& source, const Target& target) {
  const ModelConfig& config = source.config();
  require(target.format.projections != kFp8ByRow || source.format("auto").dtype_name() != "fp8",
          "{} is in FP8 already", source.name());
  require(
      fp8_share(config, WeightFormat{.projections = kFp8ByRow}) > 0,
      "no FP8 format holds a {} model for other programs: export it in bf16, and run that with --dtype fp8",
      config.family->name());
  const double share = fp8_share(config, target.format);
  require(share > 0, "blocks of 128 x 128 divide none of the projections of {}: use --quantize fp8",
          source.name());
  return 1 - share;
}

struct ChosenModel {
  std::string model;
  std::string note;  // Why, if it is not plain from the command.
};

// A finished run stands for its checkpoint with the lowest held-out loss.
ChosenModel choose_checkpoint(const std::string& model) {
  const Path run = model;
  if (!exists(run / RunFolder::kRunFile) || !exists(run / "best") || !exists(run / "latest") ||
      belongs_to_unfinished_run(run / "latest"))
    return {model};
  const RunState best = RunState::read(run / "best");
  const RunState last = RunState::read(run / "latest");
  std::string note = fmt::format("Took the best checkpoint, with a held-out loss of {:.3f} after step {}",
                                 best.best_loss, best.step);
  if (best.step == last.step) return {model, note + ", the last."};
  if (last.held_out_loss) note += fmt::format(", against {:.3f} at the end", *last.held_out_loss);
  return {run / "best", fmt::format("{}. The last is {}.", note, (run / "latest").string())};
}

int64_t weight_bytes(const Path& folder) { return TensorFiles::of_model(folder).file_bytes(); }

}  // namespace

ExportResult export_model(const ExportOptions& options) {
  require(!options.output_dir.empty(), "--output-dir is empty");
  const ChosenModel chosen = choose_checkpoint(options.checkpoint);
  const ModelSource source = ModelSource::open(chosen.model);
  verify_weights(source.folder());
  const Target target = target_of(options.quantize);
  const double unquantized = target.format.projections.is_plain() ? 0 : check_quantizable(source, target);
  const std::optional<Tokenizer> tokenizer = source.tokenizer_if_any();
  ModelConfig config = source.config();
  if (tokenizer && tokenizer->eos_id()) add_eos_id(config, *tokenizer->eos_id());
  ModelSummary summary = summarize_folder(options.checkpoint, source.folder());
  summary.is_adapter = false;
  summary.description = describe(source.config(), target.detail);

  ExportResult result{.format = target.name,
                      .choice = chosen.note,
                      .bytes_before = weight_bytes(source.checkpoint()->folder())};
  StagedFolder output(options.output_dir);
  // First, so that a fault in the data shows before the long write.
  if (const std::vector<std::string>& data = options.scoring.data.sources; !data.empty())
    summary.scores = {.sources = data, .before = evaluate(source, options.scoring)};
  const RowReader rows = source.checkpoint()->rows();
  write_model(output.path(), config, target.format, with_centered_tables(config.spec, rows).value_or(rows),
              options.shard_bytes);
  if (tokenizer) tokenizer->save(output.path());
  if (summary.scores) summary.scores->after = evaluate(ModelSource::open(output.path()), options.scoring);
  write_file(output.path() / "README.md", model_card(summary));
  result.scores = summary.scores;
  result.bytes_after = weight_bytes(output.path());
  output.commit();

  if (!tokenizer)
    result.warnings.push_back(source.name() + " has no tokenizer.json, so the export has no tokenizer.");
  if (unquantized > 0) {
    result.warnings.push_back(
        fmt::format("{:.0f}% of the projections stay in bf16, since {}.", 100 * unquantized, target.misfit));
  }
  return result;
}

}  // namespace tonic
