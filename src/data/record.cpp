#include "data/record.h"

#include <algorithm>
#include <limits>
#include <optional>

#include <fmt/format.h>
#include <simdjson.h>

#include "text/utf8.h"

namespace tonic {
namespace {

namespace dom = simdjson::dom;

// What it returns lasts until the thread's next call.
simdjson::simdjson_result<dom::element> parse_line(std::string_view json) {
  thread_local dom::parser parser;
  return parser.parse(json.data(), json.size());
}

Record broken(std::string cause) { return {.kind = Record::broken, .text = std::move(cause)}; }

std::string explain(std::string_view line, simdjson::error_code error) {
  if (line.find('\0') != std::string_view::npos || find_invalid_utf8(line) != std::string_view::npos) {
    return std::string(kNotUtf8);
  }
  const std::string_view text = line.substr(std::min(line.find_first_not_of(" \t"), line.size()));
  if (!text.starts_with('{') || text == "{") {
    return "expected one JSON object on each line, as `jq -c '.[]'` makes of an array";
  }
  if (!text.ends_with('}')) return "the record is not valid JSON: it does not end with a brace";
  if (error == simdjson::N_ATOM_ERROR || error == simdjson::T_ATOM_ERROR || error == simdjson::F_ATOM_ERROR) {
    return "the record is not valid JSON: it has a bare word other than true, false and null";
  }
  std::string_view cause = simdjson::error_message(error);
  if (cause.ends_with('.')) cause.remove_suffix(1);
  return fmt::format("the record is not valid JSON: {}", cause);
}

std::optional<dom::element> member(dom::object record, const std::string& name) {
  dom::element value;
  const bool found = record.at_key(name).get(value) == simdjson::SUCCESS ||
                     record.at_key_case_insensitive(name).get(value) == simdjson::SUCCESS;
  return found && !value.is_null() ? std::optional(value) : std::nullopt;
}

Record read_ids(dom::array list, const std::string& name) {
  Record record{.kind = list.begin() == list.end() ? Record::blank : Record::tokens};
  for (const dom::element item : list) {
    uint64_t id = 0;
    if (item.get(id) != simdjson::SUCCESS || id > std::numeric_limits<int32_t>::max()) {
      return broken(fmt::format(R"(item {} of "{}" is not a token id)", record.ids.size() + 1, name));
    }
    record.ids.push_back(static_cast<int32_t>(id));
  }
  return record;
}

Record read_document(dom::object record, dom::element value, const std::string& name) {
  const bool must_be_list = name == "input_ids" || name == "messages";
  if (std::string_view text; !must_be_list && value.get(text) == simdjson::SUCCESS) {
    if (text.find_first_not_of(" \t\r\n") == std::string_view::npos) return {};
    return {.kind = Record::plain, .text = std::string(text)};
  }
  dom::array list;
  if (value.get(list) != simdjson::SUCCESS || name == "text") {
    return broken(fmt::format(R"("{}" should be {})", name, must_be_list ? "an array" : "a string"));
  }
  if (name == "input_ids" || (name != "messages" && !list.at(0).is_object())) return read_ids(list, name);
  const std::optional<dom::element> tools = member(record, "tools");
  return {.kind = Record::chat,
          .text = fmt::format(R"({{"messages":{},"tools":{}}})", simdjson::minify(value),
                              tools ? simdjson::minify(*tools) : "null")};
}

bool is_identifier(const std::string& name) {
  const std::string folded = lower_case(name);
  return folded == "id" || folded == "uuid" || folded == "url" || folded.ends_with("_id");
}

}  // namespace

RecordLayout::RecordLayout(std::span<const RecordField> fields, const std::string& wanted)
    : names_(wanted.empty() ? std::vector<std::string>{"input_ids", "messages", "text"}
                            : std::vector{wanted}) {
  std::vector<std::string> quoted;
  std::vector<std::string> candidates;
  for (const RecordField& field : fields) {
    if (lower_case(field.name) != "tools" && uses(field.name)) return;
    quoted.push_back(fmt::format("{:?}", field.name));
    if (field.could_be_document && !is_identifier(field.name)) candidates.push_back(field.name);
  }
  if (fields.empty()) return;
  require(wanted.empty(), R"(--text-field is "{}", but the fields are {})", wanted, fmt::join(quoted, ", "));
  require(candidates.size() == 1, "cannot tell which of the fields {} is the text; name it with --text-field",
          fmt::join(quoted, ", "));
  names_.back() = candidates[0];
}

bool RecordLayout::uses(const std::string& name) const {
  const std::string folded = lower_case(name);
  return folded == "tools" || std::ranges::find(names_, folded, lower_case) != names_.end();
}

Record RecordLayout::parse(std::string_view json) const {
  dom::object record;
  if (const auto error = parse_line(json).get(record)) return broken(explain(json, error));
  for (const std::string& name : names_) {
    if (const auto value = member(record, name)) return read_document(record, *value, name);
  }
  return broken(fmt::format(R"(the record has no "{}")", names_.back()));
}

void note_fields(std::string_view json, std::vector<RecordField>& fields) {
  constexpr size_t kMostFields = 200;
  dom::object record;
  if (parse_line(json).get(record) != simdjson::SUCCESS) return;
  for (const auto [name, value] : record) {
    if (fields.size() == kMostFields) return;
    auto field = std::ranges::find(fields, name, &RecordField::name);
    if (field == fields.end()) field = fields.insert(field, {std::string(name)});
    field->could_be_document |= value.is_string() || value.at(0).is_object() || value.at(0).is_uint64();
  }
}

}  // namespace tonic
