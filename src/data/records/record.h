#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "data/formats/splitter.h"

namespace tonic {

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
  std::string text;  // For a chat, a JSON object of its fields by role. For a broken record, the cause.
  std::vector<int32_t> ids;
  std::vector<int32_t> targets;  // Where a mask or labels say what is trained of the ids: see Example.
  std::string fields;            // For RecordForm::question: the JSON object that it was read from, if any.
  std::string_view shape;
  int64_t copies = 1;  // About how many times its examples will repeat its text.
  RecordId id;
  Place place;

  // About what it takes in memory, whatever the file's format.
  int64_t bytes() const { return 128 + copies * std::ssize(text) + 4 * std::ssize(ids); }
};

}  // namespace tonic
