#include "data/token_stream.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <numeric>

#include <nlohmann/json.hpp>

#include "core/sizes.h"
#include "data/files/fingerprint.h"
#include "data/source_stream.h"
#include "data/wording.h"

namespace tonic {
namespace {

StreamOptions share_of(StreamOptions options, size_t index, int64_t sources, int version) {
  const int64_t smallest_window = version > 1 ? 64 << 10 : 1 << 20;
  options.seed = Random(options.seed).bits(index);
  options.window_bytes =
      std::max(options.window_bytes / sources, std::min(options.window_bytes, smallest_window));
  const int64_t held_out = std::max(options.held_out_targets, options.held_out_rows * options.seq_len);
  options.held_out_targets = std::max(held_out / sources, std::min(held_out, options.seq_len));
  return options;
}

SourceInfo info_of(const Source& source, const Survey& survey, double weight,
                   std::span<const Excerpt> excerpts) {
  std::string line = source.name + ": ";
  if (survey.is_whole) {
    line += fmt::format("{} tokens in {}", format_count(survey.tally.tokens),
                        counted(survey.tally.documents, "document"));
  } else {
    line += fmt::format("about {} tokens in {} of {}", format_count(survey.scale * survey.tally.tokens),
                        counted(std::ssize(source.files), "file"), format_bytes(source.bytes()));
  }
  if (const auto& dataset = source.files.front().dataset) line += ", at commit " + dataset->commit();
  if (weight > 0 && weight < 1) line += fmt::format("; {:.3g}% of the mix", 100 * weight);

  int64_t held_out = 0;
  for (const Excerpt& excerpt : excerpts) held_out += excerpt.size();
  line += fmt::format("; {} held out", held_out > 0 ? format_count(held_out) : "none");
  if (held_out > 0 && !source.validation.empty()) line += " from the validation split";
  if (held_out == 0 && !source.validation.empty()) line += "; the validation split is left out";
  line += describe_findings(source, survey.tally, survey.is_whole);
  return {
      .name = source.name, .summary = line, .weight = weight, .held_out = {excerpts.begin(), excerpts.end()}};
}

// Over the sources that have weights.
double unigram_entropy_of(std::span<const std::optional<Survey>> surveys, std::span<const double> weights,
                          const StreamOptions& options) {
  std::vector<double> counts(options.vocabulary);
  for (size_t index = 0; index < weights.size(); ++index) {
    const double worth = weights[index] / surveys[index]->tally.tokens;
    for (const Example& example : surveys[index]->examples) {
      for (const int32_t target : usable_part(example, options.seq_len).targets) {
        if (target != kNoTarget) counts[target] += worth;
      }
    }
  }
  const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
  double entropy = 0;
  for (const double count : counts) {
    if (count > 0) entropy -= count / total * std::log(count / total);
  }
  return entropy;
}

// Calls task(index) for each index, several at once, since each may wait for the network.
template <class Task>
void for_each_at_once(int64_t count, std::stop_source& stop, const Task& task) {
  constexpr int64_t kMostThreads = 8;
  std::exception_ptr first_error;
  ThreadPool(static_cast<int>(std::clamp<int64_t>(count, 1, kMostThreads)))
      .for_each(count, [&](int64_t index, int /*worker*/) {
        try {
          task(index);
        } catch (...) {
          if (stop.request_stop()) first_error = std::current_exception();
        }
      });
  if (first_error) std::rethrow_exception(first_error);
}

Json to_json(const SourcePosition& position) {
  Json open = Json::array();
  for (const auto& [file, parts_done, items] : position.window_start.open)
    open.push_back({file, parts_done, items});
  return {{"epoch", position.window_start.epoch},
          {"files_begun", position.window_start.files_begun},
          {"open_files", std::move(open)},
          {"window", position.window},
          {"rows", position.rows}};
}

int64_t read_count(const Json& value, int64_t limit = int64_t{1} << 62) {
  require(value.is_number_integer() && value >= 0 && value < limit,
          "the saved position in the data is damaged");
  return value;
}

SourcePosition read_position(const Json& json, int64_t files) {
  SourcePosition position{.window_start = {.epoch = read_count(json.at("epoch")),
                                           .files_begun = read_count(json.at("files_begun"), files + 1)},
                          .window = read_count(json.at("window")),
                          .rows = read_count(json.at("rows"))};
  for (const Json& open : json.at("open_files")) {
    position.window_start.open.push_back(
        {read_count(open.at(0), files), read_count(open.at(1)), read_count(open.at(2))});
  }
  return position;
}

}  // namespace

struct TokenStream::Parts {
  Parts(DataSpec spec, const Tokenizer* tokenizer, const StreamOptions& stream_options)
      : data(dated(std::move(spec))), options(stream_options), encoder(data, tokenizer, options.vocabulary) {
    list();
    survey();
    open_streams();
    fingerprint = fingerprint_of(sources, data, tokenizer);
  }
  ~Parts() { stop.request_stop(); }

  static DataSpec dated(DataSpec spec) {
    if (spec.date.empty()) spec.date = today();
    return spec;
  }

  // The sources to train on come first. Then come those of --eval-data, or else the validation splits.
  void list() {
    sources = encoder.open_sources(data);
    trained_sources = std::ssize(sources);
    if (!data.eval_sources.empty()) {
      std::ranges::move(encoder.open_sources(data.for_evaluation()), std::back_inserter(sources));
      return;
    }
    for (int64_t index = 0; index < trained_sources && options.held_out_share > 0; ++index) {
      if (sources[index].validation.empty()) continue;
      Source split = sources[index];
      split.name += " (its validation split)";
      split.files = std::exchange(split.validation, {});
      validation_of[index] = std::ssize(sources);
      sources.push_back(std::move(split));
    }
  }

  StreamOptions options_of(int64_t source) const {
    return share_of(options, source, trained_sources, data.version);
  }

  void survey() {
    surveys.resize(sources.size());
    const auto take = [&](int64_t index) {
      surveys[index].reset();
      surveys[index].emplace(sources[index], encoder, options_of(index).window_bytes, options.seq_len,
                             stop.get_token());
    };
    for_each_at_once(std::ssize(sources), stop, take);
    for (int64_t index = 0; index < std::ssize(sources); ++index) {
      const Survey& found = *surveys[index];
      first.longest_prompted = std::max(first.longest_prompted, found.tally.longest_prompted);
      first.are_whole &= found.is_whole;
      const bool streams_on = index < trained_sources && !found.is_whole;
      first.stream_bytes += streams_on ? found.streaming_bytes : found.example_bytes;
      first.bytes_to_come += streams_on ? found.streaming_bytes - found.example_bytes : 0;
    }
    if (!options.choose_seq_len) return;
    options.seq_len = options.choose_seq_len(first);
    for_each_at_once(std::ssize(sources), stop, [&](int64_t index) {
      if (surveys[index]->tally.longest_prompted > options.seq_len) take(index);
    });
  }

  std::span<const Excerpt> hold_out(int64_t source, int64_t most_tokens) {
    return others_held_out
        .emplace_back(std::exchange(surveys[source]->examples, {}), most_tokens, options.seq_len)
        .excerpts();
  }

  void open_streams() {
    std::vector<double> weights = data.weights;
    for (int64_t index = 0; data.weights.empty() && index < trained_sources; ++index)
      weights.push_back(surveys[index]->scale * surveys[index]->tally.tokens);
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (double& weight : weights) weight /= total;
    entropy = unigram_entropy_of(surveys, weights, options);

    for (int64_t index = 0; index < trained_sources; ++index) {
      StreamOptions own = options_of(index);
      if (validation_of.contains(index) || !data.eval_sources.empty()) own.held_out_share = 0;
      const SourceStream& stream = *streams.emplace_back(std::make_unique<SourceStream>(
          sources[index], encoder, own, data.version, std::move(*surveys[index]), stop.get_token()));
      const std::span<const Excerpt> held_out = validation_of.contains(index)
                                                    ? hold_out(validation_of[index], own.held_out_targets)
                                                    : stream.held_out().excerpts();
      infos.push_back(info_of(sources[index], stream.survey(), weights[index], held_out));
      modified.push_back(sampled_files_modified(sources[index]));
    }
    for (int64_t index = trained_sources; !data.eval_sources.empty() && index < std::ssize(sources);
         ++index) {
      const std::span<const Excerpt> held_out = hold_out(index, INT32_MAX);
      eval_infos.push_back(info_of(sources[index], *surveys[index], /*weight=*/0, held_out));
    }
    surveys.clear();
  }

  // The source that is furthest behind its share. So none is ever more than about a row from it.
  size_t most_due() const {
    const auto due_at = [&](const SourceInfo& info) {
      return (info.tokens_served + options.seq_len / 2.0) / info.weight;
    };
    return std::ranges::min_element(infos, {}, due_at) - infos.begin();
  }

  DataSpec data;
  StreamOptions options;
  Encoder encoder;
  std::vector<Source> sources;
  int64_t trained_sources = 0;
  std::map<int64_t, int64_t> validation_of;  // Indices of sources.
  std::stop_source stop;
  std::vector<std::optional<Survey>> surveys;  // Until the streams are open.

  std::vector<std::unique_ptr<SourceStream>> streams;
  std::vector<SourceInfo> infos;
  std::vector<SourceInfo> eval_infos;
  std::deque<HeldOut> others_held_out;  // From the sources that are not trained on.
  std::vector<int64_t> modified;        // See sampled_files_modified().
  FirstWindows first;
  std::string fingerprint;
  double entropy = 0;
};

TokenStream::TokenStream(const DataSpec& data, const Tokenizer* tokenizer, const StreamOptions& options) {
  require(options.seq_len > 0, "cannot pack rows of {} tokens", options.seq_len);
  parts_ = std::make_unique<Parts>(data, tokenizer, options);
}

TokenStream::~TokenStream() = default;

std::span<const SourceInfo> TokenStream::sources() const { return parts_->infos; }

std::span<const SourceInfo> TokenStream::eval_sources() const { return parts_->eval_infos; }

int64_t TokenStream::seq_len() const { return parts_->options.seq_len; }

const FirstWindows& TokenStream::first_windows() const { return parts_->first; }

const std::string& TokenStream::fingerprint() const { return parts_->fingerprint; }

int64_t TokenStream::rows_per_epoch() const {
  double rows = 0;
  for (const auto& stream : parts_->streams) rows += stream->rows_per_epoch();
  return std::llround(rows);
}

double TokenStream::rows_in(double epochs) const {
  double rows = 0;
  for (const auto& stream : parts_->streams) rows += stream->rows_in(epochs);
  return rows;
}

int64_t TokenStream::most_row_tokens() const {
  int64_t most = 0;
  for (const auto& stream : parts_->streams) {
    most = std::max(most, stream->survey().is_whole ? stream->survey().tally.tokens : seq_len());
  }
  for (const HeldOut& held_out : parts_->others_held_out) {
    for (const Excerpt& excerpt : held_out.excerpts()) most = std::max(most, excerpt.size());
  }
  return most;
}

double TokenStream::unigram_entropy() const { return parts_->entropy; }

bool TokenStream::has_chats() const {
  return std::ranges::any_of(parts_->streams,
                             [](const auto& stream) { return stream->survey().tally.chats > 0; });
}

OwnedRows TokenStream::next(int64_t rows) {
  for (const auto& stream : parts_->streams) stream->prefetch();

  // It never outgrows this, so the excerpts' spans stay good.
  auto tokens = std::make_shared<std::vector<int32_t>>();
  tokens->reserve(checked_product({2, rows, seq_len()}));
  const auto keep = [&](std::span<const int32_t> ids) {
    return std::span<const int32_t>(tokens->insert(tokens->end(), ids.begin(), ids.end()), ids.size());
  };

  OwnedRows owned{.rows = std::vector<Row>(rows), .tokens = tokens};
  for (Row& row : owned.rows) {
    const size_t source = parts_->most_due();
    for (const Excerpt& excerpt : parts_->streams[source]->next()) {
      row.push_back({keep(excerpt.tokens), keep(excerpt.targets)});
      parts_->infos[source].tokens_served += excerpt.size();
    }
  }
  return owned;
}

Json TokenStream::position() const {
  Json sources = Json::array();
  for (size_t index = 0; index < parts_->streams.size(); ++index) {
    Json& source = sources.emplace_back(to_json(parts_->streams[index]->position()));
    source["tokens"] = parts_->infos[index].tokens_served;
    source["modified"] = parts_->modified[index];
  }
  return {{"version", parts_->data.version},
          {"date", parts_->data.date},
          {"fingerprint", fingerprint()},
          {"sources", std::move(sources)}};
}

void TokenStream::seek(const Json& position) try {
  require(position.at("fingerprint") == fingerprint(),
          "the data, its weights or the tokenizer have changed since the position in them was saved");
  for (size_t index = 0; index < parts_->streams.size(); ++index) {
    const Json& saved = position.at("sources").at(index);
    const Source& source = parts_->sources[index];
    parts_->streams[index]->seek(read_position(saved, std::ssize(source.files)));
    parts_->infos[index].tokens_served = read_count(saved.at("tokens"));
    if (saved.at("modified") != parts_->modified[index]) {
      fmt::print(
          stderr,
          "{} has been copied or written to since the last save. Its sizes and a sample of its contents "
          "are the same, but it is too large to compare in full.\n",
          source.name);
    }
  }
  for (const auto& stream : parts_->streams) stream->prefetch();
} catch (const Json::exception& error) {
  fail("the saved position in the data is damaged: {}", error.what());
}

void continue_from(const Json& position, DataSpec& data) try {
  const Json& version = position.at("version");
  require(version == 1 || version == DataSpec::kVersion,
          "the saved position in the data has version {}, and this release reads 1 and {}", version.dump(),
          DataSpec::kVersion);
  data.version = version;
  data.date = data.version > 1 ? position.at("date").get<std::string>() : "2025-01-01";
  if (data.version == 1) data.special_tokens = SpecialTokens::plain;
} catch (const Json::exception& error) {
  fail("the saved position in the data is damaged: {}", error.what());
}

}  // namespace tonic
