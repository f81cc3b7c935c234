#include "server/api/metrics.h"

#include <algorithm>

#include <fmt/core.h>

namespace tonic {
namespace {

std::string escape_label(std::string_view value) {
  std::string escaped;
  for (const char c : value) {
    if (c == '\\' || c == '"' || c == '\n') escaped += '\\';
    escaped += c == '\n' ? 'n' : c;
  }
  return escaped;
}

class Exposition {
 public:
  explicit Exposition(std::string_view model) : model_(escape_label(model)) {}

  void begin(std::string_view type, std::string_view name, std::string_view help) {
    name_ = name;
    text_ += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
  }

  // Each of the labels follows a comma.
  void sample(double value, std::string_view labels = {}, std::string_view suffix = {}) {
    text_ += fmt::format("{}{}{{model_name=\"{}\"{}}} {}\n", name_, suffix, model_, labels, value);
  }

  void gauge(std::string_view name, double value, std::string_view help) {
    begin("gauge", name, help);
    sample(value);
  }

  void counter(std::string_view name, double value, std::string_view help) {
    begin("counter", name, help);
    sample(value);
  }

  void histogram(std::string_view name, const Histogram& times, std::string_view help) {
    begin("histogram", name, help);
    int64_t total = 0;
    for (size_t i = 0; i < times.counts.size(); ++i) {
      total += times.counts[i];
      const std::string bound = i < times.kBounds.size() ? fmt::format("{}", times.kBounds[i]) : "+Inf";
      sample(total, fmt::format(",le=\"{}\"", bound), "_bucket");
    }
    sample(times.sum.count(), {}, "_sum");
    sample(total, {}, "_count");
  }

  std::string take() { return std::move(text_); }

 private:
  std::string model_;
  std::string_view name_;
  std::string text_;
};

}  // namespace

void Histogram::observe(Seconds time) {
  ++counts[std::ranges::lower_bound(kBounds, time.count()) - kBounds.begin()];
  sum += time;
}

HttpResponse metrics_response(const Metrics& metrics, const EngineCounters& engine, std::string_view model) {
  Exposition out(model);
  out.gauge("vllm:num_requests_running", engine.running, "Choices that the engine is computing.");
  out.gauge("vllm:num_requests_waiting", engine.waiting, "Choices in the queue.");
  out.gauge("vllm:kv_cache_usage_perc", engine.used_pages / static_cast<double>(engine.total_pages),
            "The share of the KV cache in use, from 0 to 1.");
  out.gauge("tonic:kv_cache_pages", engine.total_pages, "Pages in the KV cache.");
  out.gauge("tonic:kv_cache_used_pages", engine.used_pages, "Pages that running choices hold.");
  out.gauge("tonic:kv_cache_prefix_pages", engine.cached_pages, "Free pages that still hold a prefix.");

  out.counter("tonic:steps_total", engine.steps, "Passes through the model.");
  out.counter("vllm:num_preemptions_total", engine.preemptions, "Times that a choice gave up its pages.");
  out.counter("vllm:prompt_tokens_total", engine.prompt_tokens, "Prompt tokens.");
  out.counter("vllm:generation_tokens_total", engine.generated_tokens, "Generated tokens.");
  out.counter("vllm:prefix_cache_queries_total", engine.prompt_tokens, "Tokens sought in the prefix cache.");
  out.counter("vllm:prefix_cache_hits_total", engine.cached_prompt_tokens,
              "Tokens found in the prefix cache.");
  out.counter("vllm:spec_decode_num_drafts_total", engine.draft_rounds,
              "Times that a choice had drafts verified.");
  out.counter("vllm:spec_decode_num_draft_tokens_total", engine.drafted_tokens, "Tokens drafted.");
  out.counter("vllm:spec_decode_num_accepted_tokens_total", engine.accepted_tokens,
              "Drafted tokens that were accepted.");

  out.begin("counter", "vllm:request_success_total", "Choices that have ended.");
  out.sample(metrics.stopped_choices, R"(,finished_reason="stop")");
  out.sample(metrics.cut_choices, R"(,finished_reason="length")");
  out.sample(metrics.cancelled_choices, R"(,finished_reason="abort")");
  out.begin("counter", "tonic:http_requests_total",
            "HTTP requests that have ended. 499 means that the client left.");
  for (const auto& [kind, count] : metrics.responses) {
    out.sample(count, fmt::format(R"(,route="{}",status="{}")", kind.first, kind.second));
  }

  out.histogram("vllm:time_to_first_token_seconds", metrics.first_token,
                "From a request's arrival to a choice's first token.");
  out.histogram("vllm:inter_token_latency_seconds", metrics.between_tokens,
                "Time between a choice's tokens.");
  out.histogram("vllm:e2e_request_latency_seconds", metrics.latency,
                "From a request's arrival to a choice's end.");
  return {.content_type = "text/plain; version=0.0.4; charset=utf-8", .body = out.take()};
}

}  // namespace tonic
