#include "text/declared_tokens.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include <nlohmann/json.hpp>

namespace tonic {
namespace {

// In the order in which those that the tokenizer lacks get their ids.
constexpr auto kStandardNames = std::to_array<std::string_view>(
    {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"});

// A file that is absent reads as an empty object.
class TokenFile {
 public:
  TokenFile(const Tokenizer::Files& files, const Path& folder, const char* name)
      : path_(folder / name),
        value_(files.contains(name) ? parse_json(files.at(name), path_) : Json::object()) {}

  Field root() const { return {value_, path_}; }

 private:
  std::string path_;
  Json value_;
};

// "</s>" or {"content": "</s>", ...}.
AddedToken read_special_token(const Field& field) {
  if (field.is_string()) return {.content = field.string(), .special = true};
  AddedToken token = read_added_token(field);
  token.special = true;
  token.normalized = field["normalized"].flag(false);
  return token;
}

// The special tokens that files name or list. A later file's name overrides an earlier one's.
struct SpecialTokens {
  using Named = std::pair<std::string, AddedToken>;

  void read(const Field& file) {
    file.for_each_member([&](const std::string& key, const Field& value) {
      if (key.ends_with("_token")) name(key, value);
      if (key != "additional_special_tokens" && key != "extra_special_tokens") return;
      if (value.is_object()) value.for_each_member(std::bind_front(&SpecialTokens::name, this));
      if (value.is_array())
        value.for_each([&](const Field& one) { listed.push_back(read_special_token(one)); });
    });
  }

  void name(const std::string& key, const Field& value) {
    if (!value.is_string() && !value.is_object()) return;
    const auto [place, is_new] = places.try_emplace(key, named.size());
    if (is_new) named.emplace_back(key, AddedToken{});
    named[place->second].second = read_special_token(value);
  }

  std::vector<AddedToken> in_order() const {
    std::vector<Named> sorted = named;
    std::ranges::stable_sort(
        sorted, {}, [](const Named& entry) { return std::ranges::find(kStandardNames, entry.first); });
    std::vector<AddedToken> tokens;
    tokens.reserve(sorted.size() + listed.size());
    for (Named& entry : sorted) tokens.push_back(std::move(entry.second));
    tokens.insert(tokens.end(), listed.begin(), listed.end());
    return tokens;
  }

  std::vector<Named> named;
  std::map<std::string, size_t> places;  // In `named`.
  std::vector<AddedToken> listed;
};

using TokensById = std::map<int32_t, AddedToken>;

TokensById read_added_tokens_decoder(const Field& decoder) {
  TokensById tokens;
  decoder.for_each_member([&](const std::string& key, const Field& entry) {
    int32_t id = -1;
    std::from_chars(key.data(), key.data() + key.size(), id);
    if (id < 0) entry.refuse("should be under a token id");
    tokens[id] = read_added_token(entry);
  });
  return tokens;
}

TokensById read_added_tokens_file(const Field& file, const std::vector<AddedToken>& special,
                                  const std::vector<AddedToken>& known) {
  std::set<std::string_view> special_texts;
  for (const AddedToken& token : special) special_texts.insert(token.content);
  TokensById tokens;
  file.for_each_member([&](const std::string& text, const Field& id) {
    const bool is_special = special_texts.contains(text);
    tokens[id.token_id()] = {.content = text, .special = is_special, .normalized = !is_special};
  });
  for (const AddedToken& token : known) tokens.erase(token.id);
  return tokens;
}

}  // namespace

AddedToken read_added_token(const Field& field) {
  const bool special = field["special"].flag(false);
  return {.content = field["content"].string(),
          .special = special,
          .normalized = field["normalized"].flag(!special),
          .single_word = field["single_word"].flag(false),
          .lstrip = field["lstrip"].flag(false),
          .rstrip = field["rstrip"].flag(false)};
}

DeclaredTokens::DeclaredTokens(const Tokenizer::Files& files, const Path& folder,
                               const std::vector<AddedToken>& known) {
  const TokenFile config(files, folder, "tokenizer_config.json");
  const TokenFile token_map(files, folder, "special_tokens_map.json");

  // "added_tokens_decoder" has taken the place of the other two files.
  const Field decoder = config.root()["added_tokens_decoder"];
  SpecialTokens declared;
  declared.read(config.root());
  if (decoder.is_null()) declared.read(token_map.root());
  const std::vector<AddedToken> special = declared.in_order();
  const TokensById numbered =
      decoder.is_null()
          ? read_added_tokens_file(TokenFile(files, folder, "added_tokens.json").root(), special, known)
          : read_added_tokens_decoder(decoder);

  std::set<std::string_view> present;
  for (const AddedToken& token : known) present.insert(token.content);
  for (const auto& [id, token] : numbered) {
    present.insert(token.content);
    added.push_back(token);
  }
  for (const AddedToken& token : special) {
    if (present.insert(token.content).second) added.push_back(token);
  }

  // A name that only the older file has is better than none.
  SpecialTokens older;
  older.read(token_map.root());
  for (const SpecialTokens* source : {&declared, &older}) {
    for (const auto& [name, token] : source->named) named.emplace(name, token.content);
  }
}

}  // namespace tonic
