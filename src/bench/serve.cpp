#include "bench/serve.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <thread>

#include <nlohmann/json.hpp>

#include "bench/timing.h"
#include "core/console.h"
#include "core/random.h"
#include "runtime/generator.h"
#include "server/api/api.h"
#include "server/api/api_client.h"
#include "text/bpe_trainer.h"

namespace tonic {
namespace {

// Another server does not say how many tokens it has, but surely these.
constexpr int64_t kLeastVocabulary = 256;

// Times are in milliseconds, from the moment at which the request was due.
struct Timing {
  double first_token = 0;
  std::vector<double> gaps;
  double whole = 0;
  int64_t reply_tokens = 0;
};

double milliseconds(Clock::duration time) { return Seconds(time).count() * 1e3; }

class Load {
 public:
  Load(const ServeBenchOptions& options, const std::string& url, int64_t vocabulary)
      : options_(options),
        client_(url, options.api_key),
        model_(client_.get("/v1/models").at("data").at(0).at("id")),
        vocabulary_(vocabulary) {}

  const std::string& model() const { return model_; }

  void warm_up() const { time_request(-1, Clock::now()); }

  std::vector<Timing> run(int64_t requests) const {
    const std::vector<Clock::time_point> arrivals = poisson_arrivals(requests);
    std::vector<Timing> timings(requests);
    std::atomic<int64_t> next = 0;
    const auto be_a_client = [&] {
      for (int64_t index = next++; index < requests; index = next++) {
        const Clock::time_point due = arrivals.empty() ? Clock::now() : arrivals[index];
        std::this_thread::sleep_until(due);
        timings[index] = time_request(index, due);
      }
    };
    std::vector<std::future<void>> clients(std::min(options_.clients, requests));
    for (auto& client : clients) client = std::async(std::launch::async, be_a_client);
    for (auto& client : clients) client.get();
    return timings;
  }

 private:
  std::vector<Clock::time_point> poisson_arrivals(int64_t requests) const {
    std::vector<Clock::time_point> arrivals;
    Clock::time_point time = Clock::now();
    for (int64_t index = 0; options_.request_rate > 0 && index < requests; ++index) {
      arrivals.push_back(time);
      time += duration_cast<Clock::duration>(
          Seconds(-std::log(Random(0).uniform(index)) / options_.request_rate));
    }
    return arrivals;
  }

  Json request(int64_t index) const {
    std::vector<int32_t> prompt(options_.prompt_tokens);
    for (int64_t i = 0; i < options_.prompt_tokens; ++i) {
      prompt[i] = (i < options_.shared_tokens ? prompts_ : prompts_.fork(index)).below(i, vocabulary_);
    }
    return {{"model", model_},
            {"prompt", prompt},
            {"max_tokens", options_.reply_tokens},
            {"temperature", 0},
            {"ignore_eos", true},
            {"stream", true},
            {"stream_options", {{"include_usage", true}}}};
  }

  Timing time_request(int64_t index, Clock::time_point due) const {
    Timing timing;
    std::optional<Clock::time_point> latest;
    client_.stream("/v1/completions", request(index), [&](const Json& event) {
      require(event.contains("choices"), "the server sent {}", event.dump());
      if (const Json usage = event.value("usage", Json()); usage.is_object()) {
        timing.reply_tokens = usage.at("completion_tokens");
      }
      if (event["choices"].empty()) return;
      const Clock::time_point now = Clock::now();
      (latest ? timing.gaps.emplace_back() : timing.first_token) = milliseconds(now - latest.value_or(due));
      latest = now;
    });
    timing.whole = milliseconds(Clock::now() - due);
    require(timing.reply_tokens == options_.reply_tokens,
            "a reply ended after {} of its {} tokens: the server's context or KV cache is too small, or it "
            "lacks ignore_eos",
            timing.reply_tokens, options_.reply_tokens);
    return timing;
  }

  const ServeBenchOptions& options_;
  ApiClient client_;
  std::string model_;
  int64_t vocabulary_;
  Random prompts_{fresh_seed()};  // A second run must not find the first one's prompts in the prefix cache.
};

// Adds the percentiles, by nearest rank, to the result and returns them as a row of the table.
std::string add_percentiles(Json& result, std::string_view key, std::string_view label,
                            std::vector<double> times) {
  std::ranges::sort(times);
  std::string row = fmt::format("{:<16}", label);
  for (const int percent : {50, 90, 99}) {
    const double time = times.empty() ? 0 : times[(times.size() * percent + 99) / 100 - 1];
    result[fmt::format("{}_ms_p{}", key, percent)] = rounded(time);
    row += fmt::format("{:>10.2f}", time);
  }
  return row;
}

// `setting` says what the server runs on, as far as that is known.
void measure(const ServeBenchOptions& options, const std::string& url, int64_t vocabulary,
             const Json& setting) {
  const Load load(options, url, vocabulary);
  load.warm_up();
  const int64_t requests = options.requests > 0 ? options.requests : 4 * options.clients;
  const Clock::time_point start = Clock::now();
  const std::vector<Timing> timings = load.run(requests);
  const double seconds = Seconds(Clock::now() - start).count();

  std::vector<double> first_tokens;
  std::vector<double> gaps;
  std::vector<double> wholes;
  int64_t reply_tokens = 0;
  for (const Timing& timing : timings) {
    first_tokens.push_back(timing.first_token);
    gaps.insert(gaps.end(), timing.gaps.begin(), timing.gaps.end());
    wholes.push_back(timing.whole);
    reply_tokens += timing.reply_tokens;
  }

  const double tokens_s = reply_tokens / seconds;
  const double total_tokens_s = tokens_s + requests * options.prompt_tokens / seconds;
  Json result = {{"bench", "serve"}, {"model", load.model()}};
  result.update(setting);
  result.update({{"batch", options.clients},
                 {"seq", options.prompt_tokens},
                 {"requests", requests},
                 {"generated_tokens", reply_tokens},
                 {"seconds", rounded(seconds)},
                 {"requests_s", rounded(requests / seconds)},
                 {"tokens_s", rounded(tokens_s)},
                 {"total_tokens_s", rounded(total_tokens_s)}});
  const std::string rows[] = {add_percentiles(result, "ttft", "first token", std::move(first_tokens)),
                              add_percentiles(result, "itl", "between tokens", std::move(gaps)),
                              add_percentiles(result, "latency", "whole request", std::move(wholes))};
  if (options.json) return print_json(result);

  print_line(fmt::format("serve {}, {} clients, {} requests of {} + {} tokens in {:.2f} s", load.model(),
                         options.clients, requests, options.prompt_tokens, options.reply_tokens, seconds));
  print_line(fmt::format("{:.2f} requests/s, {:.1f} generated tokens/s, {:.1f} tokens/s with the prompts",
                         requests / seconds, tokens_s, total_tokens_s));
  print_line(fmt::format("{:<16}{:>10}{:>10}{:>10}", "ms", "p50", "p90", "p99"));
  for (const std::string& row : rows) print_line(row);
}

void serve_and_measure(const ServeBenchOptions& options, const ModelSource& source, Generator& generator) {
  const std::optional<Tokenizer> own_tokenizer = source.tokenizer_if_any();
  const ServedModel served(source.name(), own_tokenizer ? *own_tokenizer : train_bpe({}, kMinTrainedVocab),
                           {});
  Runner& runner = generator.runner();
  const Json setting = {{"device", generator.model().backend().info().description},
                        {"dtype", generator.model().format().dtype_name()}};

  std::future<void> clients;  // Outlasts the server, whose end releases them if the engine fails.
  HttpServer server("127.0.0.1", 0);
  Api api(server, runner, served, {});
  clients =
      std::async(std::launch::async, measure, options, server.url(), runner.limits().vocabulary, setting);
  server.every(std::chrono::milliseconds(50), [&] {
    if (clients.wait_for(Seconds::zero()) == std::future_status::ready) server.stop();
  });
  server.run(api);
  clients.get();
}

}  // namespace

void run_serve_bench(const ServeBenchOptions& options) {
  require(options.shared_tokens <= options.prompt_tokens, "--shared-prefix is longer than --seq");
  allow_many_files();
  if (!options.url.empty()) return measure(options, options.url, kLeastVocabulary, {{"url", options.url}});
  const ModelSource source = ModelSource::open_or_preset(options.model, options.arch);
  Generator::run(
      source, {options.device, options.prompt_tokens + options.reply_tokens, options.engine, options.draft},
      Ranks(), [&](Generator& generator) { serve_and_measure(options, source, generator); });
}

}  // namespace tonic
