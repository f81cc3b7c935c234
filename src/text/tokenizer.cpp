#include "text/tokenizer.h"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/declared_tokens.h"
#include "text/normalizer.h"
#include "text/pre_tokenizer.h"
#include "text/token_decoder.h"
#include "text/utf8.h"

namespace tonic {

struct Tokenizer::Parts {
  struct Token {
    std::string bytes;
    bool special = false;
  };

  Parts(const Field& root, Files all_files, const Path& folder)
      : files(std::move(all_files)),
        normalizer(root["normalizer"]),
        pre_tokenizer(root["pre_tokenizer"]),
        model(root["model"]),
        decoder(root["decoder"]) {
    for (const std::string& token : model.tokens())
      tokens.push_back({token.empty() ? "" : decoder.bytes_of(token)});

    std::vector<AddedToken> added;
    if (!root["added_tokens"].is_null()) {
      root["added_tokens"].for_each([&](const Field& field) {
        added.push_back(read_added_token(field));
        give_id(added.back(), field["id"].token_id());
      });
    }
    DeclaredTokens declared(files, folder, added);
    for (AddedToken& token : declared.added) {
      if (token.content.empty()) continue;
      give_id(token, find(token.content).value_or(static_cast<int32_t>(tokens.size())));
      added.push_back(std::move(token));
    }
    index(added);

    named_tokens = std::move(declared.named);
    // GPT-2's files name no token, and leave it to a default in transformers.
    if (added_ids.contains("<|endoftext|>")) named_tokens.emplace("eos_token", "<|endoftext|>");

    for (const Field& step : root["post_processor"].steps("processors")) add_post_processor(step);
  }

  void give_id(AddedToken& token, int32_t id) {
    added_ids[token.content] = token.id = id;
    if (id >= std::ssize(tokens)) tokens.resize(id + 1);
  }

  // Of several tokens with one text, the last is sought.
  void index(const std::vector<AddedToken>& added) {
    std::map<std::string_view, const AddedToken*> last;
    for (const AddedToken& token : added) last[token.content] = &token;
    for (const AddedToken& given : added) {
      AddedToken token = given;
      if (token.normalized) token.content = normalizer.apply(token.content);
      tokens[token.id] = {decoder.bytes_of(token.content), token.special};
      if (last.at(given.content) == &given)
        (given.normalized ? normalized_tokens : raw_tokens).add(std::move(token));
    }
  }

  void add_post_processor(const Field& step) {
    const std::string& type = step["type"].string();
    if (type == "ByteLevel") return;  // it changes only offsets
    if (type != "TemplateProcessing") step["type"].refuse();
    std::vector<int32_t> before;
    int texts = 0;
    step["single"].for_each([&](const Field& item) {
      if (!item["Sequence"].is_null()) {
        ++texts;
        return;
      }
      step["special_tokens"][item["SpecialToken"]["id"].string()]["ids"].for_each([&](const Field& id) {
        if (id.token_id() >= std::ssize(tokens)) id.refuse("is not in the vocabulary");
        (texts == 0 ? before : suffix).push_back(id.token_id());
      });
    });
    if (texts != 1) step["single"].refuse("should hold the text once");
    prefix.insert(prefix.begin(), before.begin(), before.end());
  }

  std::optional<int32_t> find(std::string_view token) const {
    const auto added = added_ids.find(token);
    return added != added_ids.end() ? added->second : model.find(token);
  }

  std::optional<int32_t> find_named(std::string_view name) const {
    const auto named = named_tokens.find(name);
    return named != named_tokens.end() ? find(named->second) : std::nullopt;
  }

  Files files;
  AddedTokens raw_tokens;
  Normalizer normalizer;
  AddedTokens normalized_tokens;
  PreTokenizer pre_tokenizer;
  Bpe model;
  std::vector<int32_t> prefix;
  std::vector<int32_t> suffix;

  TokenDecoder decoder;
  std::vector<Token> tokens;
  std::map<std::string, int32_t, std::less<>> added_ids;
  std::map<std::string, std::string, std::less<>> named_tokens;
};

TooManyTokens::TooManyTokens(int64_t most) : Error(fmt::format("the text has more than {} tokens", most)) {}

Tokenizer Tokenizer::load(const Path& folder) {
  Files files;
  files["tokenizer.json"] = read_text(folder / "tokenizer.json");
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                           "chat_template.jinja", kToolTemplateFile}) {
    if (std::filesystem::exists(folder / name)) files[name] = read_text(folder / name);
  }
  return Tokenizer(std::move(files), folder);
}

Tokenizer::Tokenizer(Files files, const Path& folder) {
  const std::string path = folder / "tokenizer.json";
  const Json root = parse_json(files["tokenizer.json"], path);
  parts_ = std::make_shared<Parts>(Field(root, path), std::move(files), folder);
}

void Tokenizer::save(const Path& folder) const {
  for (const auto& [name, contents] : parts_->files) {
    std::error_code ignored;  // Writing the file then says what is wrong.
    create_directory((folder / name).parent_path(), ignored);
    write_file(folder / name, contents);
  }
}

const Tokenizer::Files& Tokenizer::files() const { return parts_->files; }

std::vector<int32_t> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  const size_t invalid = find_invalid_utf8(text);
  require(invalid == std::string_view::npos, "the text is not valid UTF-8 at byte {}", invalid);
  std::string marks(text.size(), 0);
  for (const auto [begin, end] : options.plain)
    marks.replace(begin, end - begin, end - begin, MarkedView::kPlain);

  const Parts& parts = *parts_;
  std::vector<int32_t> ids;
  if (options.add_special) ids = parts.prefix;

  const auto stop_past_limit = [&](int64_t more = 0) {
    if (std::ssize(ids) + more > options.max_tokens) throw TooManyTokens(options.max_tokens);
  };
  bool at_start = true;
  const auto add_token = [&](int32_t id) {
    ids.push_back(id);
    at_start = false;
    stop_past_limit();
  };
  const auto add_word = [&](std::string_view word) {
    // Merging is slow, so a word that may be too long is first measured.
    if (std::ssize(ids) + std::ssize(word) > options.max_tokens)
      stop_past_limit(parts.model.fewest_tokens(word, options.max_tokens));
    parts.model.encode(word, ids);
    stop_past_limit();
  };
  const auto add_words = [&](MarkedView part) { parts.pre_tokenizer.split(part.text, at_start, add_word); };
  const auto add_stretch = [&](MarkedView stretch) {
    if (parts.normalizer.empty()) return parts.normalized_tokens.split(stretch, add_words, add_token);
    parts.normalized_tokens.split(parts.normalizer.apply(stretch).view(), add_words, add_token);
  };
  parts.raw_tokens.split({text, marks}, add_stretch, add_token);

  if (options.add_special) ids.insert(ids.end(), parts.suffix.begin(), parts.suffix.end());
  stop_past_limit();
  return ids;
}

std::vector<int32_t> Tokenizer::encode_plain(std::string_view text, bool add_special) const {
  const TextRange all{0, std::ssize(text)};
  return encode(text, {.add_special = add_special, .plain = {&all, 1}});
}

std::string Tokenizer::decode(std::span<const int32_t> ids, DecodeOptions options) const {
  StreamDecoder decoder(*this, options);
  std::string text;
  for (const int32_t id : ids) text += decoder.push(id);
  return text + decoder.finish();
}

std::string_view Tokenizer::token_bytes(int32_t id) const {
  return id >= 0 && id < vocab_size() ? parts_->tokens[id].bytes : std::string_view();
}

bool Tokenizer::is_special(int32_t id) const {
  return id >= 0 && id < vocab_size() && parts_->tokens[id].special;
}

int64_t Tokenizer::vocab_size() const { return std::ssize(parts_->tokens); }

const std::map<std::string, std::string, std::less<>>& Tokenizer::named_tokens() const {
  return parts_->named_tokens;
}

std::optional<int32_t> Tokenizer::bos_id() const { return parts_->find_named("bos_token"); }
std::optional<int32_t> Tokenizer::eos_id() const { return parts_->find_named("eos_token"); }
std::optional<int32_t> Tokenizer::find_token(std::string_view token) const { return parts_->find(token); }

StreamDecoder::StreamDecoder(Tokenizer tokenizer, DecodeOptions options)
    : tokenizer_(std::move(tokenizer)),
      skip_special_(options.skip_special),
      at_start_(!options.continuation) {}

std::string StreamDecoder::push(int32_t id) {
  std::string_view bytes = tokenizer_.token_bytes(id);
  if (bytes.empty() || (skip_special_ && tokenizer_.is_special(id))) return {};
  if (std::exchange(at_start_, false)) {
    const size_t spaces = std::min(bytes.find_first_not_of(' '), bytes.size());
    bytes.remove_prefix(std::min(spaces, tokenizer_.parts_->decoder.leading_spaces()));
  }
  return take_complete_utf8(partial_.append(bytes));
}

std::string StreamDecoder::finish() {
  return std::string(std::exchange(partial_, {}).empty() ? "" : kReplacementCharacter);
}

}  // namespace tonic
