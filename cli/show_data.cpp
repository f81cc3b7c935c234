#include <cmath>

#include <nlohmann/json.hpp>

#include "bench/timing.h"
#include "checkpoint/peft/adapter.h"
#include "commands.h"
#include "core/console.h"
#include "core/sizes.h"
#include "data/in_order.h"
#include "data/packing.h"
#include "data/token_stream.h"

namespace tonic {
namespace {

// A document's control characters must not drive the terminal.
void append_visibly(std::string& shown, std::string_view text) {
  for (const char byte : text) {
    const bool is_control = static_cast<unsigned char>(byte) < ' ' && byte != '\n' && byte != '\t';
    shown += is_control ? fmt::format("\\x{:02x}", byte) : std::string(1, byte);
  }
}

// The text, with ⟦ and ⟧ around what is trained. There is one more id than there are targets.
std::string marked_text(const Tokenizer& tokenizer, std::span<const int32_t> ids,
                        std::span<const int32_t> targets) {
  StreamDecoder decoder(tokenizer);
  std::string shown;
  bool is_open = false;
  for (size_t at = 0; at < ids.size(); ++at) {
    const bool is_trained = at > 0 && targets[at - 1] != kNoTarget;
    if (is_trained != is_open) shown += is_trained ? "⟦" : "⟧";
    is_open = is_trained;
    append_visibly(shown, decoder.push(ids[at]));
  }
  return shown + decoder.finish() + (is_open ? "⟧" : "");
}

// Of a row, whose excerpts all end with a trained target.
std::string marked_text(const Tokenizer& tokenizer, Excerpt excerpt) {
  std::vector<int32_t> ids(excerpt.tokens.begin(), excerpt.tokens.end());
  ids.push_back(excerpt.targets.back());
  return marked_text(tokenizer, ids, excerpt.targets);
}

Json to_json(Excerpt excerpt) {
  return {{"tokens", Json::array_t(excerpt.tokens.begin(), excerpt.tokens.end())},
          {"targets", Json::array_t(excerpt.targets.begin(), excerpt.targets.end())}};
}

// What no row of `seq_len` has room for is not trained.
Example as_trained(Example example, int64_t seq_len) {
  if (example.has_prompt)
    std::fill(example.targets.begin() + usable_part(example, seq_len).size(), example.targets.end(),
              kNoTarget);
  return example;
}

// A folder may hold a tokenizer alone.
int64_t context_of(const std::string& model) {
  const Path folder = model_folder(model, Needs::tokenizer);
  const Path base =
      Adapter::is_in(folder) ? model_folder(Adapter(folder).base().name, Needs::tokenizer) : folder;
  if (is_gguf(base)) return Checkpoint(base).config().spec.context;
  const Json config = exists(base / "config.json") ? read_json(base / "config.json") : Json();
  for (const char* key : {"max_position_embeddings", "n_positions"}) {
    if (config.contains(key) && config[key].is_number_unsigned())
      return std::clamp<int64_t>(config[key], 1, InOrder::kAll);
  }
  return InOrder::kAll;
}

void show_documents(const ShowDataOptions& options, const Tokenizer& tokenizer) {
  constexpr int64_t kSummarizedBytes = 4 << 20;
  const int64_t seq_len = options.seq_len > 0 ? options.seq_len : context_of(options.model);
  const auto show = [&](const Source& source, std::span<const Example> examples) {
    for (const Example& whole : examples) {
      const Example example = as_trained(whole, seq_len);
      if (options.json) {
        print_json({{"ids", example.ids}, {"trained", example.trained_flags()}});
        continue;
      }
      print_line(fmt::format("--- {}: {} tokens, {} trained\n{}",
                             describe(source.files[example.id.file], example.place), example.ids.size(),
                             example.trained().trained(),
                             marked_text(tokenizer, example.ids, example.trained().targets)));
    }
  };
  const InOrder reading{.vocabulary = tokenizer.vocab_size(),
                        .seq_len = seq_len,
                        .documents = options.all ? InOrder::kAll : options.limit,
                        .summarized_bytes = kSummarizedBytes};
  for (const std::string& summary : for_each_example(options.data, &tokenizer, reading, show))
    fmt::print(options.json ? stderr : stdout, "{}Data: {}\n", options.json ? "" : "\n", summary);
}

void time_rows(const ShowDataOptions& options, TokenStream& stream) {
  const double seconds = seconds_for([&] {
    for (int64_t row = 0; row < options.rows; ++row) stream.next(1);
  });
  int64_t tokens = 0;
  for (const SourceInfo& source : stream.sources()) tokens += source.tokens_served;
  const double rate = tokens / seconds;
  if (options.json) return print_json({{"tokens", tokens}, {"tokens_s", std::round(rate)}});
  print_line(
      fmt::format("{} tokens in {:.1f} s: {} a second", format_count(tokens), seconds, format_count(rate)));
}

void show_rows(const ShowDataOptions& options, const Tokenizer& tokenizer) {
  TokenStream stream(
      options.data, &tokenizer,
      {.vocabulary = tokenizer.vocab_size(), .seq_len = options.seq_len, .seed = options.seed});
  for (const SourceInfo& source : stream.sources()) fmt::print(stderr, "{}\n", source.summary);
  if (options.time) return time_rows(options, stream);
  for (int64_t number = 1; number <= options.rows; ++number) {
    const OwnedRows next = stream.next(1);
    Json excerpts = Json::array();
    for (const Excerpt& excerpt : next.rows[0]) {
      if (options.json) {
        excerpts.push_back(to_json(excerpt));
      } else {
        print_line(fmt::format("--- row {}: {} tokens, {} trained\n{}", number, excerpt.size(),
                               excerpt.trained(), marked_text(tokenizer, excerpt)));
      }
    }
    if (options.json) print_json(excerpts);
  }
}

}  // namespace

void run_show_data(const ShowDataOptions& options) {
  const Tokenizer tokenizer = with_chat_template(load_tokenizer(options.model), options.chat_template);
  options.rows > 0 ? show_rows(options, tokenizer) : show_documents(options, tokenizer);
}

}  // namespace tonic
