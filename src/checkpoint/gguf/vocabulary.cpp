#include "checkpoint/gguf/vocabulary.h"

#include <unordered_map>

#include <boost/algorithm/string/predicate.hpp>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/utf8.h"

namespace tonic {
namespace {

enum class TokenKind : uint8_t { normal = 1, unknown, control, user_defined, unused, byte };

// A value of tokenizer.ggml.pre, with the tokenizer.json that it stands for.
struct WordSplitting {
  std::vector<std::string_view> names;  // Exports take the first.
  std::vector<std::string> patterns;    // Applied in turn.
  bool composes = false;                // To NFC.
  bool prefers_whole_words = false;
};

const std::vector<WordSplitting>& word_splittings() {
  const std::string gpt2 = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
  const std::string endings = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const auto ending_with = [](const std::string& words, std::string_view digits, std::string_view breaks,
                              std::string_view letters = R"(\p{L})") {
    return fmt::format(R"({}|\p{{N}}{}| ?[^\s{}\p{{N}}]+[{}]*|\s*[\r\n]+|\s+(?!\S)|\s+)", words, digits,
                       letters, breaks);
  };
  const auto by_letters = [&](std::string_view digits, std::string_view letters = R"(\p{L})") {
    return ending_with(fmt::format("{}|{}[{}]+", endings, lead, letters), digits, R"(\r\n)", letters);
  };
  const auto by_case = [&](const std::string& suffix, std::string_view digits) {
    const std::string_view upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
    const std::string_view lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
    return ending_with(fmt::format("{0}{1}*{2}+{3}|{0}{1}+{2}*{3}", lead, upper, lower, suffix), digits,
                       R"(\r\n/)");
  };
  static const std::vector<WordSplitting> kAll = {
      {{"gpt-2", "phi-2", "jais"}, {gpt2}},
      {{"olmo", "mpt"}, {gpt2}, true},
      {{"smollm", "starcoder", "refact", "codeshell"}, {R"(\p{N})", gpt2}},
      {{"llama-bpe", "llama3", "llama-v3", "falcon3"}, {by_letters("{1,3}")}, false, true},
      {{"dbrx", "smaug-bpe"}, {by_letters("{1,3}")}},
      {{"qwen2", "deepseek-r1-qwen"}, {by_letters("")}, true},
      {{"qwen35"}, {by_letters("", R"(\p{L}\p{M})")}, true},
      {{"stablelm2"}, {by_letters("")}},
      {{"gpt-4o", "llama4"}, {by_case(endings + "?", "{1,3}")}, false, true},
      {{"tekken"}, {by_case("", "")}, false, true}};
  return kAll;
}

Json isolating(const std::string& pattern) {
  return {{"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}, {"invert", false}};
}

// Phi-3's added tokens swallow the white space after them, but for these. Only the model's name says so.
constexpr const char* kNameKey = "general.name";
constexpr std::string_view kPhi3PlainTokens[] = {"<unk>", "<s>", "<|endoftext|>"};

bool is_phi3_name(const std::string& name) {
  return boost::icontains(name, "phi-3") || boost::icontains(name, "phi3");
}

// These are special in Gemma 4's own tokenizer. A file lists them as plain, so that llama.cpp prints them.
bool is_gemma4_markup(std::string_view token) {
  constexpr std::string_view kMarkup[] = {"<|channel>",   "<channel|>",       "<|tool_call>",
                                          "<tool_call|>", "<|tool_response>", "<tool_response|>",
                                          "<|\"|>"};
  return std::ranges::count(kMarkup, token) > 0;
}

// The keys under "tokenizer.ggml.".
class Vocabulary {
 public:
  Vocabulary(const Json& metadata, const std::string& origin)
      : origin_(origin),
        keys_(metadata, origin),
        tokens_(list("tokens", metadata, &Json::is_string)),
        metadata_(metadata) {
    const Json& kinds = list("token_type", metadata, &Json::is_number_integer);
    require(kinds.size() == tokens_.size(),
            "{}: key tokenizer.ggml.token_type does not have a type for each token", origin);
    for (const Json& kind : kinds) kinds_.push_back(static_cast<TokenKind>(kind.get<int64_t>()));
  }

  Tokenizer::Files files() {
    const std::string kind = keys_.text("tokenizer.ggml.model");
    keys_.support_only("tokenizer.ggml.model", R"("gpt2", "llama", "gemma4")");
    Json root = kind == "gpt2" ? byte_level() : sentence_piece(/*has_merges=*/kind == "gemma4");
    const bool is_phi3 = is_phi3_name(keys_.text(kNameKey, ""));
    root["version"] = "1.0";
    root["added_tokens"] = Json::array();
    Json::object_t vocabulary;
    vocabulary.reserve(tokens_.size());
    for (size_t id = 0; id < tokens_.size(); ++id) {
      if (kinds_[id] == TokenKind::unused) continue;
      vocabulary.emplace_back(text(id), id);
      if (kinds_[id] == TokenKind::normal || kinds_[id] == TokenKind::byte) continue;
      root["added_tokens"].push_back(
          {{"id", id},
           {"content", text(id)},
           {"single_word", false},
           {"lstrip", false},
           {"rstrip", is_phi3 && std::ranges::count(kPhi3PlainTokens, text(id)) == 0},
           {"normalized", false},
           {"special", kinds_[id] != TokenKind::user_defined || is_gemma4_markup(text(id))}});
    }
    root["model"]["vocab"] = std::move(vocabulary);
    root["post_processor"] = framing(/*adds_bos=*/kind != "gpt2" || usually_adds_bos_);

    Json settings = {{"tokenizer_class", "PreTrainedTokenizerFast"}, {"clean_up_tokenization_spaces", false}};
    for (const auto& [name, key] :
         {std::pair{"bos", "bos"}, {"eos", "eos"}, {"unk", "unknown"}, {"pad", "padding"}}) {
      if (const auto id = id_of(key)) settings[fmt::format("{}_token", name)] = text(*id);
    }
    Tokenizer::Files files = {{"tokenizer.json", root.dump()}, {"tokenizer_config.json", settings.dump(2)}};
    for (const auto& [file, key] : {std::pair{"chat_template.jinja", "tokenizer.chat_template"},
                                    {Tokenizer::kToolTemplateFile, "tokenizer.chat_template.tool_use"}}) {
      if (keys_.has(key)) files[file] = keys_.text(key);
    }
    return files;
  }

 private:
  const Json& list(std::string_view name, const Json& metadata,
                   bool (Json::*is_item)() const noexcept) const {
    const auto found = metadata.find(fmt::format("tokenizer.ggml.{}", name));
    require(found != metadata.end() && found->is_array() && std::ranges::all_of(*found, is_item),
            "{} has no valid key tokenizer.ggml.{}", origin_, name);
    return *found;
  }

  const std::string& text(size_t id) const { return tokens_[id].get_ref<const std::string&>(); }

  std::optional<size_t> id_of(std::string_view role) {
    const int64_t id = keys_.integer(fmt::format("tokenizer.ggml.{}_token_id", role), -1);
    return id >= 0 && id < std::ssize(tokens_) ? std::optional<size_t>(id) : std::nullopt;
  }

  Json byte_level() {
    const std::string name = keys_.text("tokenizer.ggml.pre");
    const auto& all = word_splittings();
    const auto found = std::ranges::find_if(
        all, [&](const WordSplitting& one) { return std::ranges::count(one.names, name) > 0; });
    if (found == all.end()) {
      std::vector<std::string_view> names;
      for (const WordSplitting& one : all) names.insert(names.end(), one.names.begin(), one.names.end());
      fail("{}: tokenizer.ggml.pre is \"{}\", but the supported ones are {}", origin_, name,
           fmt::join(names, ", "));
    }
    usually_adds_bos_ = found->prefers_whole_words && found->names.front() != "gpt-4o";
    const Json bytes = {
        {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
    Json steps = Json::array();
    for (const std::string& pattern : found->patterns) steps.push_back(isolating(pattern));
    steps.push_back(bytes);
    return {{"normalizer", found->composes ? Json{{"type", "NFC"}} : Json()},
            {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", steps}}},
            {"decoder", bytes},
            {"model",
             {{"type", "BPE"},
              {"ignore_merges", found->prefers_whole_words},
              {"merges", list("merges", metadata_, &Json::is_string)}}}};
  }

  // SentencePiece joins the two neighbours that make the token with the highest score.
  Json merges_by_score() const {
    constexpr size_t kLongestPiece = 256;
    const Json& scores = list("scores", metadata_, &Json::is_number);
    require(scores.size() == tokens_.size(),
            "{}: key tokenizer.ggml.scores does not have a score for each token", origin_);
    std::unordered_map<std::string_view, size_t> ids;
    std::vector<size_t> ranked;
    for (size_t id = 0; id < tokens_.size(); ++id) {
      const bool is_text = kinds_[id] == TokenKind::normal || kinds_[id] == TokenKind::user_defined;
      if (!is_text || text(id).size() > kLongestPiece || std::isnan(scores[id].get<double>())) continue;
      ids.emplace(text(id), id);
      ranked.push_back(id);
    }
    std::ranges::stable_sort(ranked, std::greater{}, [&](size_t id) { return scores[id].get<double>(); });
    Json merges = Json::array();
    for (const size_t id : ranked) {
      const std::string_view token = text(id);
      for (size_t cut = 1; cut < token.size(); ++cut) {
        if (ids.contains(token.substr(0, cut)) && ids.contains(token.substr(cut)))
          merges.push_back(Json::array({token.substr(0, cut), token.substr(cut)}));
      }
    }
    return merges;
  }

  // Gemma 4's has merges in place of scores, and they join no line break to anything else.
  Json sentence_piece(bool has_merges) {
    const auto replacing = [](const char* from, const char* to) {
      return Json{{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
    };
    Json normalizers = Json::array({replacing(" ", "\u2581")});
    Json decoders =
        Json::array({replacing("\u2581", " "), Json{{"type", "ByteFallback"}}, Json{{"type", "Fuse"}}});
    if (keys_.flag("tokenizer.ggml.add_space_prefix", !has_merges)) {
      normalizers.insert(normalizers.begin(), Json{{"type", "Prepend"}, {"prepend", "\u2581"}});
      decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
    }
    const auto unknown = std::ranges::find(kinds_, TokenKind::unknown);
    return {{"normalizer", {{"type", "Sequence"}, {"normalizers", normalizers}}},
            {"pre_tokenizer", has_merges ? isolating("\n+") : Json()},
            {"decoder", {{"type", "Sequence"}, {"decoders", decoders}}},
            {"model",
             {{"type", "BPE"},
              {"byte_fallback", true},
              {"fuse_unk", true},
              {"unk_token", unknown != kinds_.end() ? tokens_[unknown - kinds_.begin()] : Json()},
              {"merges", has_merges ? list("merges", metadata_, &Json::is_string) : merges_by_score()}}}};
  }

  Json framing(bool adds_bos) {
    const Json sequence = {{"Sequence", {{"id", "A"}, {"type_id", 0}}}};
    Json step = {
        {"type", "TemplateProcessing"}, {"single", Json::array()}, {"special_tokens", Json::object()}};
    const auto add = [&](const char* role, bool fallback) {
      const auto id = id_of(role);
      if (!id || !keys_.flag(fmt::format("tokenizer.ggml.add_{}_token", role), fallback)) return;
      step["single"].push_back({{"SpecialToken", {{"id", text(*id)}, {"type_id", 0}}}});
      step["special_tokens"][text(*id)] = {
          {"id", text(*id)}, {"ids", Json::array({*id})}, {"tokens", Json::array({text(*id)})}};
    };
    add("bos", adds_bos);
    step["single"].push_back(sequence);
    add("eos", false);
    step["pair"] = step["single"];
    step["pair"].push_back({{"Sequence", {{"id", "B"}, {"type_id", 1}}}});
    return step;
  }

  const std::string& origin_;
  ConfigReader keys_;
  const Json& tokens_;
  const Json& metadata_;
  std::vector<TokenKind> kinds_;
  bool usually_adds_bos_ = false;
};

// The tokens and their kinds, with unused ones to fill the embedding.
Json token_keys(const Json& root, const Tokenizer& tokenizer, int64_t count, bool has_bytes) {
  std::vector<std::string> tokens(count);
  std::vector<TokenKind> kinds(count, TokenKind::unused);
  const auto put = [&](const std::string& token, int64_t id, TokenKind kind) {
    if (id >= count) return;
    tokens[id] = token;
    kinds[id] = is_gemma4_markup(token) ? TokenKind::user_defined : kind;
  };
  for (const auto& [token, id] : root["model"]["vocab"].items())
    put(token, id,
        has_bytes && token.size() == 6 && token.starts_with("<0x") ? TokenKind::byte : TokenKind::normal);
  for (const Json& added : root.value("added_tokens", Json::array())) {
    // llama.cpp would print the marks in Gemma's runs of spaces as they are. Merges make those runs too.
    if (has_bytes && added["content"].get<std::string>().starts_with("\u2581")) continue;
    put(added["content"], added["id"],
        tokenizer.is_special(added["id"]) ? TokenKind::control : TokenKind::user_defined);
  }
  for (int32_t id = 0; id < count; ++id) {
    if (kinds[id] != TokenKind::unused) continue;
    const std::string declared(tokenizer.token_bytes(id));  // In tokenizer_config.json alone.
    if (declared.empty()) tokens[id] = fmt::format("[PAD{}]", id);
    if (!declared.empty())
      put(declared, id, tokenizer.is_special(id) ? TokenKind::control : TokenKind::user_defined);
  }
  if (const Json unknown = root["model"].value("unk_token", Json()); has_bytes && unknown.is_string()) {
    if (const auto id = tokenizer.find_token(unknown.get<std::string>()))
      put(unknown, *id, TokenKind::unknown);
  }
  return {{"tokenizer.ggml.tokens", tokens}, {"tokenizer.ggml.token_type", kinds}};
}

std::vector<std::pair<std::string, std::string>> merges_in(const Json& model) {
  std::vector<std::pair<std::string, std::string>> merges;
  for (const Json& merge : model["merges"]) {
    if (merge.is_array()) merges.emplace_back(merge[0], merge[1]);
    if (merge.is_array()) continue;
    const auto& both = merge.get_ref<const std::string&>();
    merges.emplace_back(both.substr(0, both.find(' ')), both.substr(both.find(' ') + 1));
  }
  return merges;
}

// Words, numbers and marks on which the ways of splitting differ, and every run of four kinds of character.
std::string probe_text() {
  constexpr std::string_view kKinds = "sT1 \n\t\r.'/";
  std::string text =
      "Hello, World! I'M sure they've 1234567 camelCase HTTPServer e\u0301 \u00e9 /path/to//x (the) -and "
      "\"it's\" "
      "3.14 2024 100 in 10 x=1; \u4f60\u597d \u043c\u0438\u0440 \u0939\u093f\u0928\u094d\u0926\u0940 "
      "\u0e17\u0e35\u0e48 \U0001F642 end. ";
  for (int run = 0; run < 10000; ++run) {
    for (const char digit : fmt::format("{:04}", run)) text += kKinds[digit - '0'];
  }
  return text;
}

}  // namespace

bool has_gguf_tokenizer(const Json& metadata) { return metadata.contains("tokenizer.ggml.tokens"); }

Tokenizer read_gguf_tokenizer(const Json& metadata, const std::string& origin) {
  return Tokenizer(Vocabulary(metadata, origin).files(), origin);
}

void read_gguf_token_ids(const Json& metadata, ModelConfig& config) {
  const auto id_of = [&](const char* role) -> std::optional<int32_t> {
    const Json id = metadata.value(fmt::format("tokenizer.ggml.{}_token_id", role), Json());
    return id.is_number_integer() && id >= 0 && id < config.spec.vocabulary ? std::optional(id.get<int32_t>())
                                                                            : std::nullopt;
  };
  config.bos_id = id_of("bos");
  for (const char* role : {"eos", "eot", "eom"}) {
    if (const auto id = id_of(role)) add_eos_id(config, *id);
  }

  // A file has room for few such ids, so like llama.cpp this also knows them by their text.
  constexpr std::string_view kEndings[] = {"<|eot_id|>",    "<|eom_id|>", "<|end_of_text|>", "<|im_end|>",
                                           "<|endoftext|>", "<|return|>", "<|call|>",        "<eos>",
                                           "<end_of_turn>", "<turn|>",    "<|tool_response>"};
  const auto tokens = metadata.find("tokenizer.ggml.tokens");
  if (tokens == metadata.end() || !tokens->is_array()) return;
  const bool is_harmony = std::find(tokens->begin(), tokens->end(), Json("<|return|>")) != tokens->end();
  const auto is_ending = [&](const std::string& token) {
    return token == "<|end|>" ? !is_harmony : std::ranges::count(kEndings, token) > 0;
  };
  for (int32_t id = 0; const Json& token : *tokens) {
    if (token.is_string() && is_ending(token.get_ref<const std::string&>())) add_eos_id(config, id);
    ++id;
  }
}

Json gguf_tokenizer_keys(const Tokenizer& tokenizer, const ModelConfig& config) {
  const Json root = parse_json(tokenizer.files().at("tokenizer.json"), "tokenizer.json");
  const bool is_sentence_piece =
      root["model"].value("byte_fallback", false) && tokenizer.find_token("\u2581");
  Json keys = token_keys(root, tokenizer, config.spec.vocabulary, is_sentence_piece);
  const auto put = [&](std::string_view name, Json value) {
    keys[fmt::format("tokenizer.ggml.{}", name)] = std::move(value);
  };
  const bool is_gemma4 = is_sentence_piece && config.family->text_model().name().starts_with("gemma4");
  put("model", is_gemma4 ? "gemma4" : is_sentence_piece ? "llama" : "gpt2");
  const auto is_in_vocabulary = [&](std::string_view token) {
    return tokenizer.find_token(token).has_value();
  };
  if (std::ranges::all_of(kPhi3PlainTokens, is_in_vocabulary) && is_in_vocabulary("<|end|>") &&
      tokenizer.encode("<|end|>\n") == tokenizer.encode("<|end|>"))
    keys[kNameKey] = "Phi-3";

  const std::vector<int32_t> framed = tokenizer.encode("a");
  const std::optional<int32_t> bos = tokenizer.bos_id() ? tokenizer.bos_id() : config.bos_id;
  std::vector<int32_t> endings = config.eos_ids;
  std::ranges::stable_partition(endings, [&](int32_t id) { return id == tokenizer.eos_id(); });
  if (bos) put("bos_token_id", *bos);
  for (size_t i = 0; i < std::min<size_t>(endings.size(), 3); ++i)
    put(std::array{"eos_token_id", "eot_token_id", "eom_token_id"}[i], endings[i]);
  put("add_bos_token", framed.size() > 1 && framed.front() == bos);
  put("add_eos_token", framed.size() > 1 && framed.back() == tokenizer.eos_id());

  std::vector<std::pair<std::string_view, Json>> candidates;
  std::vector<double> scores(config.spec.vocabulary, -1e9);
  std::vector<std::string> lines;
  for (const auto& [left, right] : merges_in(root["model"])) {
    const std::optional<int32_t> id = tokenizer.find_token(left + right);
    if (id && *id < std::ssize(scores))
      scores[*id] = std::max(scores[*id], -static_cast<double>(lines.size()));
    lines.push_back(fmt::format("{} {}", left, right));
  }
  if (is_sentence_piece) put("scores", scores);
  if (!is_sentence_piece || is_gemma4) put("merges", lines);
  if (is_sentence_piece) {
    candidates = {{"add_space_prefix", true}, {"add_space_prefix", false}};
  } else {
    for (const WordSplitting& splitting : word_splittings())
      candidates.emplace_back("pre", splitting.names.front());
  }
  const std::string probe = probe_text();
  const std::vector<int32_t> expected = tokenizer.encode(probe);
  for (const auto& [name, value] : candidates) {
    put(name, value);
    if (read_gguf_tokenizer(keys, "the export").encode(probe) == expected) return keys;
  }
  fail(
      "GGUF cannot hold this tokenizer, since llama.cpp has no way of splitting words like its "
      "pre_tokenizer");
}

}  // namespace tonic
