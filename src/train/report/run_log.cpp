#include "train/report/run_log.h"

#include <cerrno>
#include <cmath>
#include <system_error>
#include <utility>

#include "checkpoint/staged_folder.h"
#include "core/error.h"

namespace tonic {
namespace {

constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr const char* kTensorBoardFolder = "tensorboard";
constexpr const char* kReportFile = "report.html";
constexpr size_t kMostUnwrittenBytes = 16 << 20;
constexpr auto kReportInterval = std::chrono::seconds(30);

}  // namespace

RunLog::RunLog(Path folder, RunOutline outline, int64_t step, Progress& progress)
    : folder_(std::move(folder)), progress_(progress), report_(std::move(outline)) {
  read_metrics(step);
  attempt(kMetricsFile, [&] { write_metrics(); });
}

// Lines are known by their steps, not counted, since a crash may have lost or torn some. Those that follow a
// damaged one are written again in its place.
void RunLog::read_metrics(int64_t last_step) {
  std::error_code unreadable;
  if (!is_regular_file(folder_ / kMetricsFile, unreadable)) return;
  std::ifstream file(folder_ / kMetricsFile, std::ios::binary);
  bool is_sound = true;
  for (std::string line; std::getline(file, line) && !file.eof();) {
    const std::optional<StepRecord> record = StepRecord::parse(line);
    if (!record || line.find('\0') != std::string::npos) {
      is_sound = false;
      continue;
    }
    if (record->step > last_step) break;
    report_.add(*record);
    if (is_sound) {
      metrics_bytes_ += line.size() + 1;
    } else {
      unwritten_metrics_ += line + '\n';
    }
  }
}

void RunLog::write_metrics() {
  const Path file = folder_ / kMetricsFile;
  if (!metrics_.is_open()) {
    std::error_code absent;
    if (file_size(file, absent) > metrics_bytes_) resize_file(file, metrics_bytes_, absent);
    metrics_.open(file, std::ios::app);
  }
  if (!(metrics_ << unwritten_metrics_ << std::flush)) {
    const int cause = errno;
    metrics_ = {};
    fail("cannot write {}: {}", file.string(), std::generic_category().message(cause));
  }
  metrics_bytes_ += std::exchange(unwritten_metrics_, {}).size();
}

void RunLog::append(const StepRecord& record) {
  const bool has_news =
      record.step == 1 || record.held_out_loss || record.held_out_reward() || !record.samples.empty();
  const bool is_due = has_news || std::chrono::steady_clock::now() >= next_report_;
  report_.add(record);
  if (unwritten_metrics_.size() < kMostUnwrittenBytes) unwritten_metrics_ += record.line();
  if (!failing_.contains(kMetricsFile)) attempt(kMetricsFile, [&] { write_metrics(); });
  if (is_due || !failing_.contains(kTensorBoardFolder)) {
    // Nothing can be read past a torn event, so the next attempt starts a new file.
    if (!attempt(kTensorBoardFolder, [&] { show_in_tensorboard(record); })) tensorboard_.reset();
  }
  if (is_due) write_report(RunStatus::training);
}

bool RunLog::attempt(std::string_view name, const std::function<void()>& write) {
  try {
    write();
    failing_.erase(name);
    return true;
  } catch (const Error& error) {
    if (failing_.insert(name).second) progress_.note(fmt::format("{} falls behind: {}", name, error.what()));
    return false;
  }
}

void RunLog::show_in_tensorboard(const StepRecord& record) {
  if (!tensorboard_) tensorboard_.emplace(folder_ / kTensorBoardFolder, record.step);
  TensorBoardLog& log = *tensorboard_;
  log.add_scalar("train/loss", record.loss);
  log.add_scalar("train/lr", record.lr);
  log.add_scalar("train/grad_norm", record.grad_norm);
  log.add_scalar("train/tokens_s", record.tokens_s);
  log.add_scalar("train/data_wait_s", record.data_wait_s);
  for (const auto& [key, value] : record.measures) log.add_scalar("train/" + key, value);
  for (const auto& [key, value] : record.held_out_measures) log.add_scalar("held_out/" + key, value);
  if (record.held_out_loss) log.add_scalar("held_out/loss", *record.held_out_loss);
  for (size_t i = 0; record.source_losses.size() > 1 && i < record.source_losses.size(); ++i) {
    if (std::isnan(record.source_losses[i])) continue;
    log.add_scalar(fmt::format("held_out/{}: {}", i + 1, report_.outline().sources[i].name),
                   record.source_losses[i]);
  }
  for (int number = 1; const TextSample& sample : record.samples) {
    log.add_text(fmt::format("samples/{}", number++), sample.prompt + sample.text);
  }
  log.commit(record.step);
}

void RunLog::write_report(RunStatus status, std::string_view error) {
  if (failing_.contains(kMetricsFile)) attempt(kMetricsFile, [&] { write_metrics(); });
  attempt(kReportFile, [&] { replace_file(folder_ / kReportFile, report_.html(status, error)); });
  next_report_ = std::chrono::steady_clock::now() + kReportInterval;
}

}  // namespace tonic
