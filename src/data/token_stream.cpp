#include "data/token_stream.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <future>
#include <limits>
#include <numeric>

#include <nlohmann/json.hpp>

#include "core/sizes.h"
#include "data/fingerprint.h"
#include "data/source_stream.h"

namespace tonic {
namespace {

constexpr int kPositionVersion = 1;

StreamOptions share_of(StreamOptions options, size_t index, int64_t sources) {
  constexpr int64_t kSmallestWindow = 1 << 20;
  options.seed = Random(options.seed).bits(index);
  options.window_bytes =
      std::max(options.window_bytes / sources, std::min(options.window_bytes, kSmallestWindow));
  options.held_out_targets =
      std::max(options.held_out_targets / sources, std::min(options.held_out_targets, options.seq_len));
  return options;
}

std::string fingerprint_of(std::span<const Source> sources, std::span<const double> weights,
                           const Tokenizer* tokenizer) {
  Fingerprint fingerprint;
  for (const Source& source : sources) fingerprint.add(source);
  for (const double weight : weights) fingerprint.add(std::bit_cast<uint64_t>(weight));
  if (tokenizer != nullptr) {
    for (const auto& [name, contents] : tokenizer->files()) fingerprint.add(contents);
  }
  return fingerprint.hex();
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string summarize(const Source& source, const Survey& survey, const SourceInfo& info) {
  std::string line = source.name + ": ";
  if (survey.is_whole) {
    line +=
        fmt::format("{} tokens in {}", format_count(survey.tokens), counted(survey.documents, "document"));
  } else {
    line += fmt::format("about {} tokens in {} of {}", format_count(survey.scale * survey.tokens),
                        counted(std::ssize(source.files), "file"), format_bytes(source.bytes()));
  }
  if (const auto& dataset = source.files.front().dataset) line += ", at commit " + dataset->commit();
  if (info.weight < 1) line += fmt::format("; {:.3g}% of the mix", 100 * info.weight);

  int64_t held_out = 0;
  for (const Excerpt& excerpt : info.held_out) held_out += excerpt.size();
  line += fmt::format("; {} held out", held_out > 0 ? format_count(held_out) : "none");

  const auto note = [&](int64_t count, std::string_view noun, std::string_view what) {
    if (count == 0) return;
    line += fmt::format("; {} {}", counted(count, noun), what);
    if (!survey.is_whole) line += fmt::format(" in a sample of {}", survey.documents + survey.skipped);
  };
  note(survey.chats_cut, "chat", "cut short by --seq-len");
  note(survey.chats_dropped, "chat", "left out for want of an answer within --seq-len");
  note(survey.skipped, "record", "skipped");
  return line;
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
  Parts(const DataSpec& data, const Tokenizer* tokenizer, int64_t vocabulary)
      : sources(list_sources(data)), encoder(tokenizer, vocabulary) {}
  ~Parts() { stop.request_stop(); }

  // All at once, since each may wait for the network.
  void survey(const StreamOptions& options) {
    const auto start = [&](size_t index) {
      return std::make_unique<SourceStream>(sources[index], encoder,
                                            share_of(options, index, std::ssize(sources)), stop.get_token());
    };
    std::vector<std::future<std::unique_ptr<SourceStream>>> started(sources.size());
    try {
      for (size_t index = 0; index < sources.size(); ++index)
        started[index] = std::async(std::launch::async, start, index);
      for (auto& stream : started) streams.push_back(stream.get());
    } catch (...) {
      stop.request_stop();
      throw;
    }
  }

  // The source that is furthest behind its share. So none is ever more than about a row from it.
  size_t most_due() const {
    const auto due_at = [&](const SourceInfo& info) {
      return (info.tokens_served + seq_len / 2.0) / info.weight;
    };
    return std::ranges::min_element(infos, {}, due_at) - infos.begin();
  }

  std::vector<Source> sources;
  Encoder encoder;
  std::stop_source stop;
  std::vector<std::unique_ptr<SourceStream>> streams;
  std::vector<SourceInfo> infos;
  std::vector<int64_t> modified;  // See sampled_files_modified().
  std::string fingerprint;
  int64_t seq_len = 0;
};

TokenStream::TokenStream(const DataSpec& data, const Tokenizer* tokenizer, const StreamOptions& options)
    : parts_(std::make_unique<Parts>(data, tokenizer, options.vocabulary)) {
  require(options.seq_len > 0, "cannot pack rows of {} tokens", options.seq_len);
  Parts& parts = *parts_;
  parts.seq_len = options.seq_len;
  parts.survey(options);

  std::vector<double> weights = data.weights;
  for (const auto& stream : parts.streams) {
    if (data.weights.empty()) weights.push_back(stream->survey().scale * stream->survey().tokens);
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (size_t index = 0; index < parts.sources.size(); ++index) {
    const Source& source = parts.sources[index];
    const SourceStream& stream = *parts.streams[index];
    SourceInfo& info = parts.infos.emplace_back(SourceInfo{
        .name = source.name, .weight = weights[index] / total, .held_out = stream.held_out().excerpts()});
    info.summary = summarize(source, stream.survey(), info);
    parts.modified.push_back(sampled_files_modified(source));
  }
  parts.fingerprint = fingerprint_of(parts.sources, data.weights, tokenizer);
}

TokenStream::~TokenStream() = default;

std::span<const SourceInfo> TokenStream::sources() const { return parts_->infos; }

const std::string& TokenStream::fingerprint() const { return parts_->fingerprint; }

int64_t TokenStream::rows_per_epoch() const {
  double rows = 0;
  for (const auto& stream : parts_->streams) rows += stream->survey().scale * stream->survey().rows;
  return std::llround(rows);
}

int64_t TokenStream::most_row_tokens() const {
  int64_t most = 0;
  for (const auto& stream : parts_->streams) {
    most = std::max(
        most, stream->survey().is_whole ? stream->survey().tokens : std::numeric_limits<int32_t>::max());
  }
  return most;
}

double TokenStream::unigram_entropy() const {
  std::vector<double> counts(parts_->streams.front()->survey().target_counts.size());
  for (size_t index = 0; index < parts_->streams.size(); ++index) {
    const Survey& survey = parts_->streams[index]->survey();
    const double worth = parts_->infos[index].weight / survey.tokens;
    for (size_t id = 0; id < counts.size(); ++id) counts[id] += worth * survey.target_counts[id];
  }
  const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
  double entropy = 0;
  for (const double count : counts) {
    if (count > 0) entropy -= count / total * std::log(count / total);
  }
  return entropy;
}

bool TokenStream::has_chats() const {
  return std::ranges::any_of(parts_->streams, [](const auto& stream) { return stream->survey().chats > 0; });
}

OwnedRows TokenStream::next(int64_t rows) {
  for (const auto& stream : parts_->streams) stream->prefetch();

  // It never outgrows this, so the excerpts' spans stay good.
  auto tokens = std::make_shared<std::vector<int32_t>>();
  tokens->reserve(checked_product({2, rows, parts_->seq_len}));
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
  return {{"version", kPositionVersion}, {"fingerprint", fingerprint()}, {"sources", std::move(sources)}};
}

void TokenStream::seek(const Json& position) try {
  require(position.at("version") == kPositionVersion, "the saved position in the data has version {}, not {}",
          position.at("version").dump(), kPositionVersion);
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

}  // namespace tonic
