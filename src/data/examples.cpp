#include "data/examples.h"

#include <algorithm>
#include <utility>

#include "core/host.h"
#include "data/chat_record.h"
#include "data/record_reader.h"

namespace tonic {
namespace {

// More would only take cores from the rest of the job.
constexpr int kMostWorkers = 8;

int64_t count_text_bytes(const Tokenizer& tokenizer, std::span<const int32_t> ids) {
  int64_t bytes = 0;
  for (const int32_t id : ids) {
    if (id != kNoTarget && !tokenizer.is_special(id)) bytes += std::ssize(tokenizer.token_bytes(id));
  }
  return bytes;
}

// Calls visit(record) in the order of the files, until it returns false.
template <class Visit>
void for_each_record(const Source& source, const Visit& visit) {
  for (int64_t file = 0; file < std::ssize(source.files); ++file) {
    RecordReader reader(source, file, /*split_above=*/source.files[file].size, {});
    for (int64_t part = 0; part < reader.parts(); ++part) {
      reader.start(part);
      while (std::optional<Record> record = reader.next()) {
        if (!visit(std::move(*record))) return;
      }
    }
  }
}

}  // namespace

std::vector<int> Example::trained_flags() const {
  std::vector<int> flags = {0};
  for (const int32_t target : trained().targets) flags.push_back(target != kNoTarget ? 1 : 0);
  return flags;
}

Encoder::Encoder(const Tokenizer* tokenizer, int64_t vocabulary)
    : vocabulary_(vocabulary), workers_(std::min(usable_cores(), kMostWorkers)) {
  if (tokenizer != nullptr) tokenizer_ = *tokenizer;
}

std::vector<Example> Encoder::encode(const Source& source, std::vector<Record> records,
                                     const std::stop_token& stop) {
  const std::scoped_lock lock(turn_);
  for (const Record& record : records) prepare_for(source, record);

  std::vector<Example> examples(records.size());
  workers_.for_each(std::ssize(records), [&](int64_t index, int /*worker*/) {
    Record& record = records[index];
    if (record.kind == Record::broken || stop.stop_requested()) return;
    try {
      examples[index] = encode(record);
    } catch (const Error& error) {
      record.kind = Record::broken;
      record.text = error.what();
    }
  });
  require(!stop.stop_requested(), "stopped");

  for (const Record& record : records) {
    if (record.kind != Record::broken) continue;
    refuse_unless_skipped(source, record);
    report_skipped(source, record);
  }
  std::erase_if(examples, [](const Example& example) { return example.ids.empty(); });
  return examples;
}

// What the model lacks is no fault of the record, and is never skipped.
void Encoder::prepare_for(const Source& source, const Record& record) {
  if (record.kind != Record::plain && record.kind != Record::chat) return;
  const auto need = [&](bool is_there, std::string_view lack) {
    if (!is_there) fail("{}: {}", describe(source.files[record.id.file], record.place), lack);
  };
  need(tokenizer_.has_value(), R"(the model has no tokenizer.json, so its data must be "input_ids")");
  if (record.kind == Record::plain) {
    return need(tokenizer_->eos_id().has_value(),
                "tokenizer_config.json names no eos_token to end this document with");
  }
  if (!chat_) chat_ = ChatTemplate::of(*tokenizer_);
  need(chat_.has_value(),
       "this is a chat, but the model has no chat template; put one in its folder as "
       "chat_template.jinja, or start from its instruct version");
}

Example Encoder::encode(const Record& record) const {
  Example example{.is_chat = record.kind == Record::chat, .id = record.id, .place = record.place};
  if (record.kind == Record::plain) {
    example.ids = tokenizer_->encode_plain(record.text);
    const int32_t eos = *tokenizer_->eos_id();
    if (example.ids.empty() || example.ids.back() != eos) example.ids.push_back(eos);
    example.ids.shrink_to_fit();
    example.text_bytes = std::ssize(record.text);
  } else if (example.is_chat) {
    ChatTokens chat = encode_chat(*chat_, *tokenizer_, record.text);
    example.ids = std::move(chat.ids);
    example.targets = std::move(chat.targets);
    example.text_bytes = count_text_bytes(*tokenizer_, example.targets);
  } else {
    example.ids = record.ids;
    if (tokenizer_) example.text_bytes = count_text_bytes(*tokenizer_, example.ids);
  }
  const int32_t largest = example.ids.empty() ? 0 : std::ranges::max(example.ids);
  require(largest < vocabulary_, "token id {} is outside the model's vocabulary of {}", largest, vocabulary_);
  return example;
}

void Encoder::report_skipped(const Source& source, const Record& broken) {
  constexpr size_t kMostReports = 20;
  if (reported_.size() == kMostReports || !reported_.emplace(&source, broken.id).second) return;
  fmt::print(stderr, "Skipped {}: {}\n{}", describe(source.files[broken.id.file], broken.place), broken.text,
             reported_.size() == kMostReports ? "Further bad records are skipped without a word.\n" : "");
}

void for_each_example(const DataSpec& data, const Tokenizer* tokenizer, int64_t vocabulary,
                      const std::function<void(const Source&, std::span<const Example>)>& visit,
                      int64_t limit) {
  constexpr int64_t kBatchBytes = 8 << 20;
  Encoder encoder(tokenizer, vocabulary);
  for (const Source& source : list_sources(data)) {
    std::vector<Record> records;
    int64_t bytes = 0;
    int64_t visited = 0;
    const auto flush = [&] {
      const std::vector<Example> examples = encoder.encode(source, std::exchange(records, {}));
      if (!examples.empty()) visit(source, examples);
      visited += std::ssize(examples);
      bytes = 0;
    };
    for_each_record(source, [&](Record record) {
      bytes += record.bytes();
      records.push_back(std::move(record));
      if (bytes >= kBatchBytes || visited + std::ssize(records) == limit) flush();
      return visited < limit;
    });
    flush();
    require(visited > 0, "{} is empty", source.name);
  }
}

}  // namespace tonic
