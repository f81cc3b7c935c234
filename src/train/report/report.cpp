#include "train/report/report.h"

#include <cmath>
#include <ctime>

#include <fmt/core.h>

#include "core/sizes.h"

namespace tonic {
namespace {

constexpr size_t kSampledSteps = 4;

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1b1f24; --faint: #626b77; --rule: #e3e6ea }
@media (prefers-color-scheme: dark) {
  :root { --page: #14171b; --card: #1d2127; --ink: #e6e9ed; --faint: #98a1ad; --rule: #323841 }
}
body { max-width: 1120px; margin: 0 auto; padding: 24px 16px; background: var(--page); color: var(--ink);
       font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 24px }
h2 { margin: 28px 0 8px; font-size: 17px }
p { margin: 4px 0 }
progress { width: 100%; margin: 8px 0; accent-color: #2b7bd6 }
small, th, dt, .faint { color: var(--faint); font-weight: normal }
.error { color: #d9433b }
.figures, .charts { display: grid; gap: 12px; margin-bottom: 12px }
.figures { grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)) }
.charts { grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)) }
.figures div, figure, .card { margin: 0; padding: 12px 14px; background: var(--card); border: 1px solid var(--rule);
                              border-radius: 8px }
.card + .card { margin-top: 12px }
.figures b { display: block; font-size: 22px }
figcaption { display: flex; flex-wrap: wrap; gap: 0 14px; align-items: baseline }
figcaption span { font-size: 13px }
figcaption i { display: inline-block; width: 14px; height: 3px; margin: 0 5px 3px 0; background: currentColor }
svg { display: block; margin-top: 6px }
svg text { fill: var(--faint); font-size: 12px }
.grid { stroke: var(--rule) }
polyline { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round }
circle { fill: currentColor }
.c0 { color: #2b7bd6 } .c1 { color: #e8710a } .c2 { color: #1a9e6f } .c3 { color: #c9458c }
.c4 { color: #8a63d2 } .c5 { color: #b8960c } .c6 { color: #18a0b8 } .c7 { color: #7d8590 }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 4px 0 4px 12px; text-align: right; overflow-wrap: normal }
td { border-top: 1px solid var(--rule) }
tr > :first-child { padding-left: 0; text-align: left; overflow-wrap: anywhere }
pre { margin: 8px 0 0; font: 13px/1.45 ui-monospace, monospace; white-space: pre-wrap }
pre + pre { padding-top: 8px; border-top: 1px solid var(--rule) }
dl { columns: 280px; column-gap: 32px; font-size: 13px }
dl div { display: flex; justify-content: space-between; gap: 12px; break-inside: avoid }
dt { flex: none }
dd { margin: 0 }
</style>
)";

std::string format_loss(double loss) { return std::isfinite(loss) ? fmt::format("{:.3f}", loss) : "&ndash;"; }

std::string format_time(std::time_t time) {
  std::tm parts{};
  char text[64];
  gmtime_r(&time, &parts);
  return {text, std::strftime(text, sizeof text, "%F %T UTC", &parts)};
}

std::string figure(std::string_view name, const std::string& value) {
  return fmt::format("<div><small>{}</small><b>{}</b></div>", name, value);
}

}  // namespace

Report::Report(RunOutline outline) : outline_(std::move(outline)), source_losses_(outline_.sources.size()) {}

void Report::add(const StepRecord& record) {
  if (record.step == 1) first_ = record;
  if (record.initial_held_out_loss) held_out_loss_.add(0, *record.initial_held_out_loss);
  latest_ = record;
  latest_.source_tokens.resize(outline_.sources.size());
  skipped_ += record.skipped ? 1 : 0;
  loss_.add(record.step, record.loss);
  lr_.add(record.step, record.lr);
  grad_norm_.add(record.step, record.grad_norm);
  tokens_s_.add(record.step, record.tokens_s);
  for (const auto& [key, value] : record.measures) measures_[key].training.add(record.step, value);
  for (const auto& [key, value] : record.initial_measures) measures_[key].held_out.add(0, value);
  for (const auto& [key, value] : record.held_out_measures) measures_[key].held_out.add(record.step, value);
  if (record.held_out_reward()) held_out_reward_ = record.held_out_reward();
  if (!record.samples.empty()) {
    sampled_.push_front(record);
    if (sampled_.size() > kSampledSteps) sampled_.pop_back();
  }
  if (!record.held_out_loss) return;

  evaluated_ = record;
  evaluated_.source_losses.resize(outline_.sources.size(), NAN);
  if (*record.held_out_loss < best_.held_out_loss.value_or(INFINITY)) best_ = record;
  held_out_loss_.add(record.step, *record.held_out_loss);
  for (size_t i = 0; i < source_losses_.size(); ++i)
    source_losses_[i].add(record.step, evaluated_.source_losses[i]);
}

std::string Report::html(RunStatus status, std::string_view error) const {
  constexpr const char* kStatuses[] = {"Training", "Stopped", "Failed", "Finished"};
  std::string page(kHead);
  if (status == RunStatus::training) page += "<meta http-equiv=\"refresh\" content=\"30\">\n";
  page += fmt::format("<title>{0}</title>\n<h1>{0}</h1>\n<p class=\"faint\">{1}</p>\n",
                      escape_html(outline_.name), escape_html(outline_.model));
  page += fmt::format("<p><b>{}</b> at step {} of {}", kStatuses[static_cast<int>(status)], latest_.step,
                      outline_.steps);
  if (latest_.step > 0) page += fmt::format(" <small>{}</small>", format_time(latest_.time));
  page += "</p>\n";
  if (!error.empty()) page += fmt::format("<p class=\"error\">{}</p>\n", escape_html(error));
  page += fmt::format("<progress value=\"{}\" max=\"{}\"></progress>\n", latest_.step, outline_.steps);
  if (latest_.step > 0) page += figures() + charts();
  page += "<h2>Data</h2>\n" + (latest_.step > 0 ? data_table() : "") + data_summaries() + samples();

  page += "<h2>Settings</h2>\n<dl class=\"card\">";
  for (const auto& [name, value] : outline_.settings) {
    page += fmt::format("<div><dt>{}</dt><dd>{}</dd></div>\n", escape_html(name), escape_html(value));
  }
  return page + "</dl>\n</html>\n";
}

std::string Report::figures() const {
  std::string html;
  if (latest_.measures.contains("reward"))
    html += figure("Reward", format_loss(latest_.measures.at("reward")));
  if (first_.initial_measures.contains("reward"))
    html += figure("Held-out reward, before training", format_loss(first_.initial_measures.at("reward")));
  if (held_out_reward_) html += figure("Held-out reward", format_loss(*held_out_reward_));
  html += figure("Training loss", format_loss(latest_.loss));
  if (first_.initial_held_out_loss)
    html += figure("Held out, before training", format_loss(*first_.initial_held_out_loss));
  if (evaluated_.held_out_loss) html += figure("Held-out loss", format_loss(*evaluated_.held_out_loss));
  if (best_.held_out_loss) {
    html += figure(fmt::format("Best, at step {}", best_.step), format_loss(*best_.held_out_loss));
  }
  html += figure("Tokens", format_count(static_cast<double>(latest_.tokens)));
  html += figure("Tokens a second", format_count(latest_.tokens_s));
  if (skipped_ > 0) html += figure("Skipped steps", std::to_string(skipped_));
  return "<div class=\"figures\">" + html + "</div>\n";
}

std::string Report::charts() const {
  const auto single = [&](const char* title, const Curve& curve, bool from_zero) {
    return chart_html(title, {{{title, &curve}}}, outline_.steps, from_zero);
  };
  std::string html;
  for (const auto& [key, title] : kMeasures) {
    const auto curves = measures_.find(key);
    if (curves == measures_.end()) continue;
    html +=
        chart_html(title, {{{"training", &curves->second.training}, {"held out", &curves->second.held_out}}},
                   outline_.steps);
  }
  html += chart_html("Loss", {{{"training", &loss_}, {"held out", &held_out_loss_}}}, outline_.steps);
  if (source_losses_.size() > 1) {
    std::vector<Series> series(source_losses_.size());
    for (size_t i = 0; i < series.size(); ++i) series[i] = {outline_.sources[i].name, &source_losses_[i]};
    html += chart_html("Held-out loss by source", series, outline_.steps);
  }
  html += single("Learning rate", lr_, true) + single("Gradient norm", grad_norm_, false) +
          single("Tokens a second", tokens_s_, true);
  return "<div class=\"charts\">" + html + "</div>\n";
}

std::string Report::data_table() const {
  std::string html =
      "<div class=\"card\"><table>"
      "<tr><th>Source<th>Weight<th>Share so far<th>Tokens<th>Held-out loss\n";
  for (size_t i = 0; i < outline_.sources.size(); ++i) {
    const auto tokens = static_cast<double>(latest_.source_tokens[i]);
    html += fmt::format("<tr><td>{}<td>{:.1f}%<td>{:.1f}%<td>{}<td>{}\n",
                        escape_html(outline_.sources[i].name), 100 * outline_.sources[i].weight,
                        100 * tokens / static_cast<double>(latest_.tokens), format_count(tokens),
                        format_loss(evaluated_.held_out_loss ? evaluated_.source_losses[i] : NAN));
  }
  return html + "</table></div>\n";
}

std::string Report::data_summaries() const {
  std::string html;
  for (const std::string& summary : outline_.data_summaries)
    html += fmt::format("<p>{}</p>\n", escape_html(summary));
  return html.empty() ? "" : "<div class=\"card\">" + html + "</div>\n";
}

std::string Report::samples() const {
  std::string html;
  const auto add_card = [&](const std::string& title, const std::vector<TextSample>& samples) {
    html += fmt::format("<div class=\"card\"><b>{}</b>", title);
    for (const auto& [prompt, text, reward] : samples) {
      html += fmt::format("<pre><span class=\"faint\">{}</span>{}{}</pre>", escape_html(prompt),
                          escape_html(text), reward ? fmt::format("\n<b>Reward {:.3g}</b>", *reward) : "");
    }
    html += "</div>\n";
  };
  for (const StepRecord& record : sampled_) add_card(fmt::format("Step {}", record.step), record.samples);
  if (!first_.initial_samples.empty()) add_card("Before the first step", first_.initial_samples);
  return html.empty() ? "" : "<h2>Samples</h2>\n" + html;
}

}  // namespace tonic
