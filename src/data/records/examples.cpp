#include "data/records/examples.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include "chat/conversation.h"
#include "core/host.h"
#include "data/formats/record_reader.h"

namespace tonic {
namespace {

// More would only take cores from the rest of the job.
constexpr int kMostWorkers = 8;

constexpr const char* kDateFormat = "%Y-%m-%d";

// What the model lacks is no fault of the record, and is never skipped.
struct ModelLack : Error {
  using Error::Error;
};

int64_t count_text_bytes(const Tokenizer& tokenizer, std::span<const int32_t> ids) {
  int64_t bytes = 0;
  for (const int32_t id : ids) {
    if (id != kNoTarget && !tokenizer.is_special(id)) bytes += std::ssize(tokenizer.token_bytes(id));
  }
  return bytes;
}

std::tm parse_date(const std::string& date) {
  std::tm parts{};
  require(strptime(date.c_str(), kDateFormat, &parts) != nullptr, R"("{}" is not a date)", date);
  return parts;
}

Example with_answers(std::vector<int32_t> ids, std::span<const ChatExample::Answer> answers) {
  Example example{.targets = std::vector(std::max<size_t>(ids.size(), 1) - 1, kNoTarget), .has_prompt = true};
  for (const auto [begin, end] : answers) {
    for (int64_t at = std::max<int64_t>(begin, 1); at < end; ++at) example.targets[at - 1] = ids[at];
  }
  example.ids = std::move(ids);
  return example;
}

}  // namespace

std::string today() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  char text[16];
  return {text, std::strftime(text, sizeof text, kDateFormat, localtime_r(&now, &parts))};
}

std::vector<int> Example::trained_flags() const {
  std::vector<int> flags = {0};
  for (const int32_t target : trained().targets) flags.push_back(target != kNoTarget ? 1 : 0);
  return flags;
}

Encoder::Encoder(const DataSpec& data, const Tokenizer* tokenizer, int64_t vocabulary)
    : vocabulary_(vocabulary),
      is_version_1_(data.version == 1),
      template_variables_(data.template_variables),
      why_no_chats_(
          "this is a chat, but the model has no chat template; give one with --chat-template, or start "
          "from its instruct version"),
      workers_(std::min(usable_cores(), kMostWorkers)) {
  Json no_request;
  add_template_variables(template_variables_, no_request);  // So that their fault is not laid on a record.
  if (tokenizer == nullptr) return;
  tokenizer_ = *tokenizer;
  spelled_.emplace(*tokenizer, data.special_tokens);
  const std::tm date = parse_date(data.date.empty() ? today() : data.date);
  try {
    if (auto chat_template = ChatTemplate::of(*tokenizer))
      chat_.emplace(std::move(*chat_template), data.special_tokens == SpecialTokens::allowed, date);
  } catch (const Error& error) {
    why_no_chats_ = error.what();  // Plain text has no need of it.
  }
}

std::vector<Source> Encoder::open_sources(const DataSpec& data) const {
  std::vector<Source> sources = list_sources(data);
  const bool rewrites_turns = chat_ && chat_->rewrites_turns();
  for (Source& source : sources) source.rewrites_turns = rewrites_turns;
  return sources;
}

std::vector<Example> Encoder::encode(const Source& source, std::vector<Record> records, int64_t seq_len,
                                     const std::stop_token& stop) {
  const std::scoped_lock lock(turn_);
  std::vector<std::vector<Example>> encoded(records.size());
  std::vector<uint8_t> model_lacks(records.size());
  workers_.for_each(std::ssize(records), [&](int64_t index, int /*worker*/) {
    Record& record = records[index];
    if (record.kind == Record::broken || stop.stop_requested()) return;
    try {
      encoded[index] = encode(record, seq_len);
      record = {};  // Its memory is free for the examples that follow.
    } catch (const Error& error) {
      model_lacks[index] = dynamic_cast<const ModelLack*>(&error) != nullptr ? 1 : 0;
      record.kind = Record::broken;
      record.text = error.what();
    }
  });
  require(!stop.stop_requested(), "stopped");

  std::vector<Example> examples;
  examples.reserve(records.size());
  for (size_t index = 0; index < records.size(); ++index) {
    std::ranges::move(std::exchange(encoded[index], {}), std::back_inserter(examples));
    const Record& record = records[index];
    if (record.kind != Record::broken) continue;
    if (model_lacks[index] != 0)
      fail("{}: {}", describe(source.files[record.id.file], record.place), record.text);
    skip(source, record);
  }
  return examples;
}

std::vector<Example> Encoder::encode(const Record& record, int64_t seq_len) const {
  if (record.kind != Record::tokens && !tokenizer_)
    throw ModelLack(R"(the model has no tokenizer.json, so its data must be "input_ids")");

  std::vector<Example> examples;
  if (record.kind == Record::tokens) {
    examples.push_back({.ids = record.ids, .targets = record.targets, .has_prompt = !record.targets.empty()});
  } else if (record.kind == Record::plain) {
    examples.push_back(encode_text(record.text));
  } else {
    ChatRecord chat(record.text);
    examples =
        chat.completion ? std::vector{encode_completion(*chat.completion)} : encode_chat(chat, seq_len);
    if (!examples.empty()) examples.front().fields_left_out.merge(chat.left_out);
  }
  std::erase_if(examples, [](const Example& example) { return example.ids.empty(); });
  for (Example& example : examples) {
    example.id = record.id;
    example.place = record.place;
    example.shape = record.shape;
    example.is_chat |= is_marked_up(example);
    if (tokenizer_ && record.kind != Record::plain)
      example.text_bytes = count_text_bytes(*tokenizer_, example.has_prompt ? example.targets : example.ids);
    int32_t largest = std::ranges::max(example.ids);
    if (!example.targets.empty()) largest = std::max(largest, std::ranges::max(example.targets));
    require(largest < vocabulary_, "token id {} is outside the model's vocabulary of {}", largest,
            vocabulary_);
  }
  return examples;
}

// Whether a text or ids have the template's end of a turn before their last token, which may be mere EOS.
bool Encoder::is_marked_up(const Example& example) const {
  if (!chat_ || !chat_->traits().end_of_turn || (example.spelling != Spelling::tokens && !example.has_prompt))
    return false;
  return std::ranges::count(example.whole().tokens, *chat_->traits().end_of_turn) > 0;
}

int32_t Encoder::eos() const {
  const std::optional<int32_t> id = tokenizer_->eos_id();
  if (!id) throw ModelLack("tokenizer_config.json names no eos_token to end this document with");
  return *id;
}

// A text that spells its own BOS gets no second one.
std::vector<int32_t> Encoder::ids_of(const std::string& text, Spelling spelling) const {
  if (spelling != Spelling::tokens) return tokenizer_->encode_plain(text);
  const std::optional<int32_t> bos = tokenizer_->bos_id();
  return tokenizer_->encode(text, {.add_special = !bos || !text.starts_with(tokenizer_->token_bytes(*bos))});
}

Example Encoder::encode_text(const std::string& text) const {
  Example example{.text_bytes = std::ssize(text), .spelling = spelled_->spelling_of(text)};
  example.ids = ids_of(text, example.spelling);
  if (example.ids.empty() || example.ids.back() != eos()) example.ids.push_back(eos());
  example.ids.shrink_to_fit();
  return example;
}

Example Encoder::encode_completion(const ChatRecord::Completion& completion) const {
  const std::string joined = completion.prompt + completion.text;
  const Spelling spelling = spelled_->spelling_of(joined);
  std::vector<int32_t> ids = ids_of(completion.prompt, spelling);
  const std::vector<int32_t> joined_ids = ids_of(joined, spelling);
  // Some tokenizers end every text with EOS.
  if (!ids.empty() && ids.back() == eos() && tokenizer_->encode("a").back() == eos()) ids.pop_back();
  const int64_t begin = std::ssize(ids);
  const jinja::Text text =
      jinja::from_utf8(completion.text, spelling == Spelling::tokens ? 0 : jinja::kPlain);
  std::ranges::copy(completion_ids(*tokenizer_, ids, joined_ids, text).ids, std::back_inserter(ids));
  if (std::ssize(ids) == begin || ids.back() != eos()) ids.push_back(eos());

  const ChatExample::Answer answer{begin, completion.is_trained ? std::ssize(ids) : begin};
  Example example = with_answers(std::move(ids), {&answer, 1});
  example.spelling = spelling;
  return example;
}

std::vector<Example> Encoder::encode_chat(const ChatRecord& chat, int64_t seq_len) const {
  if (!chat_) throw ModelLack(why_no_chats_);
  if (chat.is_trained.empty()) return {};
  add_template_variables(template_variables_, *chat.request);
  if (is_version_1_ && !chat_->traits().shows_tools) chat.request->erase("tools");
  const Conversation conversation = chat.conversation(chat_->traits());
  std::vector<bool> is_trained;
  is_trained.reserve(conversation.origins.size());
  for (const auto [begin, end] : conversation.origins) {
    is_trained.push_back(
        std::all_of(chat.is_trained.begin() + begin, chat.is_trained.begin() + end, std::identity()));
  }
  std::vector<Example> examples;
  for (ChatExample& encoded :
       chat_->encode(conversation, is_trained, is_version_1_ ? INT64_MAX : seq_len + 1)) {
    Example& example = examples.emplace_back(with_answers(std::move(encoded.ids), encoded.answers));
    example.is_chat = true;
    example.lacks_history = encoded.lacks_history;
    example.lacks_reasoning = encoded.lacks_reasoning;
  }
  return examples;
}

void Encoder::skip(const Source& source, const Record& broken) {
  constexpr size_t kMostReports = 20;
  refuse_unless_skipped(source, broken);
  if (reported_.size() == kMostReports || !reported_.emplace(&source, broken.id).second) return;
  fmt::print(stderr, "Skipped {}: {}\n{}", describe(source.files[broken.id.file], broken.place), broken.text,
             reported_.size() == kMostReports ? "Further bad records are skipped without a word.\n" : "");
}

}  // namespace tonic
