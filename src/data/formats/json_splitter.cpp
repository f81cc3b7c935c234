// JSON whose records are not a line each. Only brackets and strings are followed here, so memory stays at one
// record however large the array; the record's parser finds any other fault.

#include <algorithm>

#include "data/formats/text_splitter.h"
#include "data/records/record_layout.h"

namespace tonic {
namespace {

class JsonSplitter final : public TextSplitter {
 public:
  using TextSplitter::TextSplitter;

  void start(int64_t part) override {
    TextSplitter::start(part);
    is_in_array_ = false;
  }

  // Whether the file starts with something other than a line that is a record.
  bool is_needed() {
    start(0);
    if (!find_value()) return false;
    if (rest().front() == '[') return !opens_chat();
    const size_t line_end = find_first_of("\n");
    const char last = rest()[rest().find_last_not_of(kBlank, line_end)];
    return rest().front() == '{' && (last == '{' || last == '[' || last == ',');
  }

  std::optional<std::string_view> next() override {
    while (find_value()) {
      if (rest().front() != (is_in_array_ ? ']' : '[') || (!is_in_array_ && opens_chat()))
        return take(end_of_value(0));
      take(1);
      is_in_array_ = !is_in_array_;
    }
    if (is_in_array_) throw BadData("the array is never closed, so the file is cut short");
    return std::nullopt;
  }

 private:
  bool find_value() {
    if (!find_item(",")) return false;
    take(rest().find_first_not_of(kBlank));
    return true;
  }

  size_t end_of_string(size_t at) {
    for (++at; has(at) && rest()[at] != '"';) at += rest()[at] == '\\' ? 2 : 1;
    return at + 1;
  }

  size_t end_of_value(size_t begin) {
    const char first = rest()[begin];
    if (first == '"') return end_of_string(begin);
    if (first != '{' && first != '[') return find_first_of(",]\n", begin + 1);
    int64_t depth = 0;
    for (size_t at = begin; has(at);) {
      const char byte = rest()[at];
      at = byte == '"' ? end_of_string(at) : at + 1;
      if (byte == '{' || byte == '[') ++depth;
      if ((byte == '}' || byte == ']') && --depth == 0) return at;
    }
    throw BadData("the record is never closed, so it is not valid JSON or the file is cut short");
  }

  // Whether the array that starts here is one conversation, and not a list of records.
  bool opens_chat() {
    size_t first = 1;
    while (has(first) && kBlank.find(rest()[first]) != kNowhere) ++first;
    if (!has(first) || rest()[first] != '{') return false;
    const size_t end = end_of_value(first);
    std::vector<RecordField> fields;
    note_fields(rest().substr(first, end - first), fields);
    const auto have = [&](const char* name) {
      return std::ranges::count(fields, name, &RecordField::name) > 0;
    };
    return (have("role") && have("content")) || (have("from") && have("value"));
  }

  bool is_in_array_ = false;
};

}  // namespace

std::unique_ptr<Splitter> split_json(StoredBytes& stored, int64_t split_above) {
  auto values = std::make_unique<JsonSplitter>(stored);
  try {
    if (values->is_needed()) return values;
  } catch (const BadData&) {  // NOLINT(bugprone-empty-catch): the damage is met again, with its line.
  }
  return split_lines(stored, split_above);
}

}  // namespace tonic
