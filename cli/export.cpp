#include <fmt/core.h>

#include "commands.h"
#include "core/console.h"
#include "core/sizes.h"

namespace tonic {
namespace {

void print_export_costs(int64_t bytes_before, int64_t bytes_after, const ExportScores& scores) {
  print_line(fmt::format("{:12}{:>12}{:>12}", "", "before", "after"));
  print_line(fmt::format(
      "{:12}{:>12}{:>12}  {:+.1f}%", "size", format_bytes(bytes_before), format_bytes(bytes_after),
      100.0 * static_cast<double>(bytes_after - bytes_before) / static_cast<double>(bytes_before)));
  print_line(fmt::format("{:12}{:12.3f}{:12.3f}  {:+.2f}% on {} tokens", "perplexity",
                         scores.before.perplexity(), scores.after.perplexity(), scores.percent_change(),
                         scores.after.tokens));
}

}  // namespace

void run_export(const ExportOptions& options) {
  const auto note = [](const std::string& line) { fmt::print(stderr, "{}\n", line); };
  const ExportResult result = export_model(options, note);
  for (const std::string& warning : result.warnings) note(warning);
  if (!result.choice.empty()) print_line(result.choice);
  print_line(fmt::format("Exported {} of {} weights: {}", format_bytes(result.bytes_after), result.format,
                         options.output_dir));
  if (result.scores) print_export_costs(result.bytes_before, result.bytes_after, *result.scores);
  if (const auto& fidelity = result.fidelity) {
    print_line(fmt::format("Against the original, on {} tokens of {}: KL {:.5f}, top-1 agreement {:.1f}%",
                           fidelity->model.tokens, result.scores ? "the data" : "held-out text",
                           fidelity->divergence, 100 * fidelity->top1_agreement));
  }
}

}  // namespace tonic
