#pragma once

// What post-training makes of a record. Each read() gives nothing if rows of `seq_len` leave no room for an
// answer, and throws if the record is broken.

#include <optional>
#include <string>
#include <vector>

#include "data/records/examples.h"

namespace tonic {

// A prompt for the model to reply to.
struct Question {
  static constexpr RecordForm kForm = RecordForm::question;
  static constexpr std::string_view kNoun = "prompt";

  static std::optional<Question> read(const Encoder& encoder, const Source& source, const Record& record,
                                      int64_t seq_len);

  int64_t length() const { return std::ssize(ids); }

  std::vector<int32_t> ids;
  bool is_chat = false;
  std::string fields;  // The record as a JSON object, whose `prompt` is the text or the messages.
  std::optional<std::string> answer;  // The record's own.
  int64_t source = 0;
};

// Two answers to one prompt, of which the first is the better.
struct Preference {
  static constexpr RecordForm kForm = RecordForm::preference;
  static constexpr std::string_view kNoun = "pair";

  static std::optional<Preference> read(const Encoder& encoder, const Source& source, const Record& record,
                                        int64_t seq_len);

  int64_t length() const { return std::max(chosen.whole().size(), rejected.whole().size()); }

  Example chosen;
  Example rejected;
  bool is_chat = false;
  int64_t source = 0;
};

}  // namespace tonic
