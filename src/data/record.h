#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/splitter.h"

namespace tonic {

constexpr std::string_view kNotUtf8 =
    "this is not UTF-8 text; convert the file if it is text in another encoding";

// Tells a source's records apart, and orders them as its files do.
struct RecordId {
  int64_t file = 0;
  int64_t part = 0;
  int64_t item = 0;

  auto operator<=>(const RecordId&) const = default;
};

// A document as a file has it.
struct Record {
  enum Kind : uint8_t { blank, plain, chat, tokens, broken };

  Kind kind = blank;
  std::string text;  // For a chat, the JSON of its messages and tools. For a broken record, the cause.
  std::vector<int32_t> ids;
  RecordId id;
  Place place;

  // About what it takes in memory, whatever the file's format.
  int64_t bytes() const { return 128 + std::ssize(text) + 4 * std::ssize(ids); }
};

// A member of a JSON object, or a column.
struct RecordField {
  std::string name;
  bool could_be_document = false;  // It is a string, or a list of objects or of whole numbers.
};

// Which fields of a file's records hold their documents.
class RecordLayout {
 public:
  // From the fields of the file's first records. Unless `wanted` names one, a record's document is its
  // `input_ids`, else its `messages`, else its `text` or the only field that could be. Throws if there is no
  // telling.
  RecordLayout(std::span<const RecordField> fields, const std::string& wanted);

  bool uses(const std::string& name) const;

  Record parse(std::string_view json) const;

 private:
  std::vector<std::string> names_;  // The first that a record has counts.
};

// Adds to `fields` what a record shows of them, if it is a JSON object.
void note_fields(std::string_view json, std::vector<RecordField>& fields);

}  // namespace tonic
