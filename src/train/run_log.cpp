#include "train/run_log.h"

#include <cerrno>
#include <cmath>
#include <system_error>

#include "checkpoint/staged_folder.h"
#include "core/error.h"

namespace tonic {
namespace {

constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr auto kReportInterval = std::chrono::seconds(30);

}  // namespace

RunLog::RunLog(Path folder, RunOutline outline, int64_t step)
    : folder_(std::move(folder)), report_(std::move(outline)) {
  if (exists(folder_ / kMetricsFile)) read_metrics(step);
  metrics_.open(folder_ / kMetricsFile, std::ios::app);
}

// Lines are known by their steps, not counted, since a crash may have lost or torn some.
void RunLog::read_metrics(int64_t last_step) {
  std::ifstream file(folder_ / kMetricsFile, std::ios::binary);
  std::streamoff kept = 0;
  for (std::string line; std::getline(file, line) && !file.eof();) {
    const std::optional<StepRecord> record = StepRecord::parse(line);
    if (!record) continue;
    if (record->step > last_step) break;
    report_.add(*record);
    kept = file.tellg();
  }
  resize_file(folder_ / kMetricsFile, kept);
}

void RunLog::append(const StepRecord& record) {
  if (!(metrics_ << record.line() << std::flush)) {
    const int cause = errno;
    fail("cannot write {}: {}", (folder_ / kMetricsFile).string(), std::generic_category().message(cause));
  }
  show_in_tensorboard(record);
  report_.add(record);
  const bool has_news = record.held_out_loss || !record.samples.empty();
  if (has_news || std::chrono::steady_clock::now() >= next_report_) write_report(RunStatus::training);
}

void RunLog::show_in_tensorboard(const StepRecord& record) {
  if (!tensorboard_) tensorboard_.emplace(folder_ / "tensorboard", record.step);
  TensorBoardLog& log = *tensorboard_;
  log.add_scalar("train/loss", record.loss);
  log.add_scalar("train/lr", record.lr);
  log.add_scalar("train/grad_norm", record.grad_norm);
  log.add_scalar("train/tokens_s", record.tokens_s);
  log.add_scalar("train/data_wait_s", record.data_wait_s);
  if (record.held_out_loss) log.add_scalar("held_out/loss", *record.held_out_loss);
  for (size_t i = 0; record.source_losses.size() > 1 && i < record.source_losses.size(); ++i) {
    if (std::isnan(record.source_losses[i])) continue;
    log.add_scalar(fmt::format("held_out/{}: {}", i + 1, report_.outline().sources[i].name),
                   record.source_losses[i]);
  }
  for (int number = 1; const auto& [prompt, text] : record.samples) {
    log.add_text(fmt::format("samples/{}", number++), prompt + text);
  }
  log.commit(record.step);
}

void RunLog::write_report(RunStatus status, std::string_view error) {
  replace_file(folder_ / "report.html", report_.html(status, error));
  next_report_ = std::chrono::steady_clock::now() + kReportInterval;
}

}  // namespace tonic
