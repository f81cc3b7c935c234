#include "runtime/export.h"

#include <numeric>

#include <boost/algorithm/string/case_conv.hpp>
#include <fmt/format.h>

#include "chat/chat_template.h"
#include "checkpoint/centered_tables.h"
#include "checkpoint/gguf/write_gguf.h"
#include "checkpoint/staged_folder.h"
#include "core/error.h"
#include "core/integer_codes.h"
#include "core/sizes.h"
#include "quantize/quantizer.h"
#include "runtime/calibration.h"
#include "runtime/local_paths.h"
#include "train/run/checksums.h"
#include "train/run/folder.h"
#include "train/run/state.h"

namespace tonic {
namespace {

// A format and a quantization, for one model.
struct Target {
  std::string name;
  std::string detail = name;
  int integer_bits = 0;    // Of most weights. Zero for floats.
  double unquantized = 0;  // The share of the projections that stay in bf16 although they were not to.
  std::string misfit;      // Why they do.
  std::function<void(const Path& folder, const RowReader&, const Rounder&)> write;
};

// The widest group, of those that vLLM's kernels take, that divides every projection's rows.
Encoding integers_for(const ModelSpec& spec, Encoding encoding) {
  for (const Parameter& parameter : ParameterTable(spec)) {
    if (parameter.kind == ParameterKind::projection && parameter.cols % kIntegerChunk == 0)
      encoding.group_cols = std::gcd(encoding.group_cols, parameter.cols);
  }
  return encoding;
}

Target describe_folder(const Encoding& encoding) {
  if (encoding.is_plain()) return {"bf16"};
  if (encoding == kFp8ByRow)
    return {.name = "FP8",
            .detail = "FP8 with a scale for each row",
            .misfit = "no FP8 format holds their layout"};
  if (encoding == kFp8ByBlock)
    return {.name = "block FP8",
            .detail = "FP8 with a scale for each block of 128 x 128",
            .misfit = "blocks of 128 x 128 do not divide them"};
  return {.name = std::string(encoding.name()),
          .detail = fmt::format("{} with a scale for each {} weights", encoding.name(), encoding.group_cols),
          .integer_bits = format_of(encoding).bits(),
          .misfit = "compressed-tensors does not hold their layout"};
}

// Refuses a quantized export that would quantize nothing.
Target folder_target(const ModelSource& source, const ModelConfig& config,
                     const std::optional<Tokenizer>& tokenizer, const ExportOptions& options) {
  WeightFormat format{.projections = encoding_named(options.quantize).value_or(Encoding{})};
  if (format.projections.is_integer()) format.projections = integers_for(config.spec, format.projections);
  Target target = describe_folder(format.projections);
  target.write = [&, format](const Path& folder, const RowReader& rows, const Rounder& round) {
    write_model(folder, config, format, rows, options.shard_bytes, round);
    if (tokenizer) tokenizer->save(folder);
  };
  if (format.projections.is_plain()) return target;

  require(format.projections != kFp8ByRow || source.format("auto").dtype_name() != "fp8",
          "{} is in FP8 already", source.name());
  const bool is_integer = format.projections.is_integer();
  require(quantized_share(config, WeightFormat{.projections = kFp8ByRow}) > 0,
          "no {} format holds a {} model for other programs: export it in bf16, and run that with --dtype {}",
          is_integer ? options.quantize : "FP8", config.family->name(),
          is_integer ? options.quantize : "fp8");
  target.unquantized = 1 - quantized_share(config, format);
  require(target.unquantized < 1, "{} divide none of the projections of {}: use --quantize fp8",
          is_integer ? "groups of 32" : "blocks of 128 x 128", source.name());
  return target;
}

// Its file is named as the Hub's are, so that OWNER/NAME:TYPE finds it.
Target gguf_target(const ModelSource& source, const ModelConfig& config,
                   const std::optional<Tokenizer>& tokenizer, const ExportOptions& options) {
  const auto found = std::ranges::find(gguf_recipes(), options.quantize, &GgufRecipe::name);
  const GgufRecipe* recipe = found != gguf_recipes().end() ? &*found : nullptr;
  const GgufWriter writer(config, recipe, tokenizer,
                          tokenizer ? chat_template_texts(*tokenizer) : std::map<std::string, std::string>{});
  const std::string type = recipe != nullptr ? boost::to_upper_copy(options.quantize) : "BF16";
  const Path model = source.checkpoint()->gguf() && !source.checkpoint()->adapter()
                         ? "model"
                         : public_name(options.checkpoint);
  const std::string file = fmt::format("{}-{}.gguf", model.filename().string(), type);
  Target target{.name = "GGUF " + type,
                .integer_bits = recipe != nullptr ? recipe->usual->grid.bits : 0,
                .unquantized = recipe != nullptr ? 1 - writer.quantized_share() : 0,
                .misfit = "blocks of 32 do not divide their rows",
                .write = [=](const Path& folder, const RowReader& rows, const Rounder& round) {
                  writer.write(folder / file, rows, round);
                }};
  require(target.unquantized < 1, "blocks of 32 divide none of the projections of {}: leave out --quantize",
          source.name());
  return target;
}

Target target_of(const ModelSource& source, const ModelConfig& config,
                 const std::optional<Tokenizer>& tokenizer, const ExportOptions& options) {
  const std::vector<std::string> offered = quantizations(options.format);
  require(options.quantize.empty() || std::ranges::count(offered, options.quantize) > 0,
          "--format {} has no --quantize {}, only {}", options.format, options.quantize,
          fmt::join(offered, ", "));
  Target target =
      (options.format == "gguf" ? gguf_target : folder_target)(source, config, tokenizer, options);
  require(target.integer_bits > 0 || options.calibration.sources.empty(),
          "--calibration is for a --quantize to integers, such as {}",
          options.format == "gguf" ? "q4_k_m" : "int4");
  return target;
}

// Returns the text, of which some was held out. At eight bits, calibration gains too little to be the
// default.
CalibrationText write_integers(const ModelSource& source, const Target& target, const ExportOptions& options,
                               DeviceOptions device, const RowReader& rows, const Path& folder,
                               const ExportProgress& progress) {
  const bool calibrates = target.integer_bits < 8 || !options.calibration.sources.empty();
  device.dtype = "bf16";
  if (options.calibration.sources.empty() && calibrates)
    progress(fmt::format("The model writes {} tokens to calibrate on. --calibration gives it other text.",
                         format_count(CalibrationText::tokens_for(source.spec()))));
  CalibrationText text(source, options.calibration, device, calibrates);

  std::optional<LoadedModel> loaded;
  std::optional<Hessians> hessians;
  if (calibrates) {
    loaded = load_model(source, device, std::min(CalibrationText::kLongest, source.spec().context));
    hessians.emplace(*loaded->model, text.fitted());
    progress(fmt::format("Calibrating on {} tokens.", format_count(hessians->tokens())));
  }
  Quantizer quantizer(source.spec(), rows, hessians ? &*hessians : nullptr, device.threads);
  const ParameterTable table(source.spec());
  const int layers = std::ssize(source.spec().layers);
  int announced = 0;
  target.write(folder, rows, [&](int parameter, const StoredPart& part, const Grid& grid) {
    if (const int layer = table[parameter].layer; layer >= announced) {
      announced = layer + static_cast<int>(ceil_div(layers, 8));
      progress(fmt::format("Quantizing layer {} of {}.", layer + 1, layers));
    }
    return quantizer.round(parameter, part, grid);
  });
  return text;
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

}  // namespace

std::vector<std::string> quantizations(std::string_view format) {
  if (format != "gguf") return {"fp8", "fp8-block", "int4", "int8"};
  std::vector<std::string> names;
  for (const GgufRecipe& recipe : gguf_recipes()) names.emplace_back(recipe.name);
  return names;
}

ExportResult export_model(const ExportOptions& options, const ExportProgress& progress) {
  require(!options.output_dir.empty(), "--output-dir is empty");
  const ChosenModel chosen = choose_checkpoint(options.checkpoint);
  const ModelSource source = ModelSource::open_any(chosen.model);
  require(!source.spec().drafter ||
              (options.quantize.empty() && options.format != "gguf" && options.scoring.data.sources.empty()),
          "a drafter is exported as it is, with no --quantize, --format or --data: --draft-dtype quantizes "
          "it as it loads");
  verify_weights(source.folder());
  const std::optional<Tokenizer> tokenizer = source.tokenizer_if_any();
  ModelConfig config = source.config();
  if (tokenizer && tokenizer->eos_id()) add_eos_id(config, *tokenizer->eos_id());
  const Target target = target_of(source, config, tokenizer, options);
  ModelSummary summary = summarize_folder(options.checkpoint, source.folder());
  summary.is_adapter = false;
  summary.description = describe(source.config(), target.detail);

  ExportResult result{
      .format = target.name, .choice = chosen.note, .bytes_before = source.checkpoint()->file_bytes()};
  StagedFolder output(options.output_dir);
  EvalOptions scoring = options.scoring;
  if (target.integer_bits > 0) {  // Each stage opens the device for itself.
    open_device(scoring.device);
    scoring.device.announces = false;
  }
  // First, so that a fault in the data shows before the long write.
  if (const std::vector<std::string>& data = scoring.data.sources; !data.empty())
    summary.scores = {.sources = data, .before = evaluate(source, scoring)};
  const RowReader stored = source.checkpoint()->rows();
  const RowReader rows = with_centered_tables(config.spec, stored).value_or(stored);
  std::optional<CalibrationText> text;
  if (target.integer_bits > 0) {
    text = write_integers(source, target, options, scoring.device, rows, output.path(), progress);
  } else {
    target.write(output.path(), rows, {});
  }

  const ModelSource exported = ModelSource::open_any(output.path());
  try {
    if (text) {
      result.fidelity = summary.scores ? compare(exported, source, scoring)
                                       : compare(exported, source, text->held_out(), scoring.device);
    }
  } catch (
      const Error& error) {  // The two models may not fit in memory together, which is no reason to lose one.
    result.warnings.push_back(
        fmt::format("The export was not compared with the original: {}.", error.what()));
  }
  if (summary.scores)
    summary.scores->after = result.fidelity ? result.fidelity->model : evaluate(exported, scoring);
  write_file(output.path() / "README.md", model_card(summary));
  result.scores = summary.scores;
  result.bytes_after = exported.checkpoint()->file_bytes();
  output.commit();

  if (!tokenizer)
    result.warnings.push_back(source.name() + " has no tokenizer.json, so the export has no tokenizer.");
  if (target.unquantized > 0) {
    result.warnings.push_back(fmt::format("{:.0f}% of the projections stay in bf16, since {}.",
                                          100 * target.unquantized, target.misfit));
  }
  return result;
}

}  // namespace tonic
