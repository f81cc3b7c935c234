#include "export.h"

#include "checkpoint/staged_folder.h"
#include "checkpoint/write_model.h"
#include "core/error.h"
#include "core/sizes.h"
#include "model_source.h"
#include "output.h"

namespace tonic {

void run_export(const ExportOptions& options) {
  require(!options.output_dir.empty(), "--output-dir is empty");
  const ModelSource source = ModelSource::open(options.checkpoint);
  const bool fp8 = options.quantize == "fp8";
  require(!(fp8 && source.checkpoint()->is_fp8()), "{} is in FP8 already", options.checkpoint);
  const double share = fp8_share(source.config());
  require(
      !fp8 || share > 0,
      "no FP8 format holds a {} model for other programs: export it in bf16, and run that with --dtype fp8",
      source.config().family->name());
  const std::optional<Tokenizer> tokenizer = source.tokenizer_if_any();

  StagedFolder output(options.output_dir);
  write_model(output.path(), source.config(), fp8 ? WeightFormat::fp8 : WeightFormat::bf16,
              source.checkpoint()->rows());
  if (tokenizer) tokenizer->save(output.path());
  const auto bytes = static_cast<int64_t>(file_size(output.path() / "model.safetensors"));
  output.commit();
  if (fp8 && share < 1) {
    fmt::print(stderr, "{:.0f}% of the projections stay in bf16, since no FP8 format holds their layout.\n",
               100 * (1 - share));
  }
  print_line(fmt::format("Exported {} of {} weights: {}", format_bytes(bytes), fp8 ? "FP8" : "bf16",
                         options.output_dir));
}

}  // namespace tonic
