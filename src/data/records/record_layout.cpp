#include "data/records/record_layout.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <ranges>

#include <fmt/format.h>
#include <simdjson.h>

#include "data/formats/python_literal.h"
#include "data/records/chat_record.h"
#include "data/records/token_record.h"
#include "data/wording.h"

namespace tonic {
namespace {

namespace dom = simdjson::dom;

constexpr size_t kMostFields = 200;

// What it returns lasts until the thread's next call.
simdjson::simdjson_result<dom::element> parse_line(std::string_view json) {
  thread_local dom::parser parser;
  return parser.parse(json.data(), json.size());
}

std::string explain(std::string_view line, simdjson::error_code error) {
  if (find_non_text(line) != std::string_view::npos) return std::string(kNotUtf8);
  const std::string_view text = line.substr(std::min(line.find_first_not_of(" \t"), line.size()));
  if (!text.starts_with('{') || text == "{") return "expected one JSON object on each line";
  if (!text.ends_with('}')) return "the record is not valid JSON: it does not end with a brace";
  if (error == simdjson::N_ATOM_ERROR || error == simdjson::T_ATOM_ERROR || error == simdjson::F_ATOM_ERROR) {
    return "the record is not valid JSON: it has a bare word other than true, false and null";
  }
  std::string_view cause = simdjson::error_message(error);
  if (cause.ends_with('.')) cause.remove_suffix(1);
  return fmt::format("the record is not valid JSON: {}", cause);
}

// A record may be a bare text, or a bare list of messages. This is the field that it stands for.
std::optional<std::string_view> implied_field(dom::element record) {
  if (record.is_string()) return name_of(FieldRole::text);
  return record.at(0).is_object() ? std::optional(name_of(FieldRole::messages)) : std::nullopt;
}

template <class Visit>
void for_each_field(dom::element record, const Visit& visit) {
  if (const auto name = implied_field(record)) return visit(*name, record);
  dom::object object;
  if (record.get(object) != simdjson::SUCCESS) return;
  for (const auto [name, value] : object) visit(name, value);
}

// A table's cell holds a list as text.
bool is_list(dom::element value) {
  std::string_view text;
  return value.is_array() || (value.get(text) == simdjson::SUCCESS && text.starts_with('['));
}

// Such messages may have their answer in a field of its own.
bool ends_with_question(dom::element messages) {
  dom::array list;
  if (messages.get(list) != simdjson::SUCCESS || list.size() == 0) return false;
  auto last = list.at(list.size() - 1);
  std::string_view role;
  return (last["role"].get(role) == simdjson::SUCCESS || last["from"].get(role) == simdjson::SUCCESS) &&
         (role == "user" || role == "human");
}

std::vector<int32_t> read_integers(dom::element value, std::string_view name, int64_t lowest) {
  thread_local dom::parser cell_parser;
  if (is_list(value) && value.is_string()) {
    require(cell_parser.parse(python_to_json(value.get_string().value())).get(value) == simdjson::SUCCESS,
            R"("{}" should be an array)", name);
  }
  require(value.is_array(), R"("{}" should be an array)", name);
  std::vector<int32_t> integers;
  for (const dom::element item : dom::array(value)) {
    const double number = item.is_bool()     ? static_cast<double>(bool(item))
                          : item.is_number() ? double(item)
                                             : -1e9;
    require(number >= lowest && number <= INT32_MAX && number == std::floor(number),
            R"(item {} of "{}" is not a token id)", integers.size() + 1, name);
    integers.push_back(static_cast<int32_t>(number));
  }
  return integers;
}

bool is_identifier(const std::string& name) {
  const std::string folded = lower_case(name);
  return folded.empty() || folded == "id" || folded == "uuid" || folded == "url" || folded.ends_with("_id");
}

bool has_field(std::span<const RecordField> fields, std::string_view folded) {
  return std::ranges::any_of(fields,
                             [&](const RecordField& field) { return lower_case(field.name) == folded; });
}

std::string quoted_names(std::span<const RecordField> fields) {
  return some_names(fields | std::views::transform(&RecordField::name), kMostFieldsShown);
}

// The roles that the user has given to fields of this file.
std::map<std::string, FieldRole, std::less<>> named_fields(std::span<const RecordField> fields,
                                                           const FieldNames& names) {
  std::map<std::string, FieldRole, std::less<>> named;
  const auto is_here = [&](const auto& column) { return has_field(fields, column.first); };
  if (!names.has_other_sources || std::ranges::any_of(names.columns, is_here)) named = names.columns;
  for (const auto& column : named) {
    require(fields.empty() || is_here(column), R"(--columns names "{}", but the fields are {})", column.first,
            quoted_names(fields));
  }
  if (names.document.empty()) return named;

  const std::string folded = lower_case(names.document);
  require(fields.empty() || has_field(fields, folded), R"(--text-field is "{}", but the fields are {})",
          names.document, quoted_names(fields));
  const FieldRoles documents = {FieldRole::input_ids, FieldRole::messages, FieldRole::text};
  const auto match = role_named(folded);
  named[folded] = match && documents.has(match->role) ? match->role : FieldRole::document;
  return named;
}

// For fields that fit no shape, and of which several could be the document.
[[noreturn]] void refuse_fields(std::span<const RecordField> fields, std::span<const std::string> candidates,
                                bool needs_answer) {
  const std::string all = quoted_names(fields);
  require(needs_answer,
          "cannot tell which of the fields {} is the prompt; name it with --columns prompt=FIELD", all);
  const auto is_chosen = [](const std::string& name) {
    return name == "chosen" || name == "chosen_messages";
  };
  if (const auto chosen = std::ranges::find_if(candidates, is_chosen, lower_case);
      chosen != candidates.end()) {
    const auto asks = [](const RecordField& field) {
      const auto match = role_named(lower_case(field.name));
      return match &&
             FieldRoles{FieldRole::prompt, FieldRole::instruction, FieldRole::question, FieldRole::input}.has(
                 match->role);
    };
    fail("the fields {} are preferences; to train on the better answers, add {}{}", all,
         std::ranges::any_of(fields, asks) ? "--columns answer=" : "--text-field ", *chosen);
  }
  const bool is_pair = candidates.size() == 2 &&
                       (candidates[0] + candidates[1]).find_first_of(" ,'\"$`\\") == std::string::npos;
  fail(
      "cannot tell what the fields {} are for. If one answers another, add --columns question={},answer={}. "
      "If just one is the text, name it with --text-field",
      all, is_pair ? candidates[0] : "FIELD", is_pair ? candidates[1] : "FIELD");
}

}  // namespace

// One record's, by role.
struct RecordLayout::Values {
  struct Value {
    dom::element element;
    std::string_view name;
    Column* column = nullptr;
  };

  Value& operator[](FieldRole role) { return by_role[static_cast<int>(role)]; }

  // Notes that the field has been read.
  const Value& take(FieldRole role) {
    taken.add(role);
    return (*this)[role];
  }

  Record text(FieldRole role) {
    const Value& value = take(role);
    std::string_view text;
    require(value.element.get(text) == simdjson::SUCCESS, R"("{}" should be a string)", value.name);
    if (text.find_first_not_of(" \t\r\n") == std::string_view::npos) return {};
    return {.kind = Record::plain, .text = std::string(text)};
  }

  Record tokens(FieldRole role) {
    const Value& ids = take(role);
    TokenColumns columns{.ids = read_integers(ids.element, ids.name, 0)};
    const auto beside = [&](FieldRole other) {
      // The labels of a classifier are single numbers.
      if (!present.has(other) || !is_list((*this)[other].element)) return std::vector<int32_t>();
      const Value& value = take(other);
      std::vector<int32_t> integers =
          read_integers(value.element, value.name, other == FieldRole::labels ? -100 : 0);
      require(integers.size() == columns.ids.size(), R"("{}" has {} items, but "{}" has {})", value.name,
              integers.size(), ids.name, columns.ids.size());
      return integers;
    };
    columns.labels = beside(FieldRole::labels);
    columns.attention_mask = beside(FieldRole::attention_mask);
    for (const FieldRole mask : {FieldRole::completion_mask, FieldRole::assistant_masks}) {
      if (auto integers = beside(mask); !integers.empty()) columns.loss_masks.push_back(std::move(integers));
    }
    return token_record(std::move(columns));
  }

  // Its conversation is read later, by a worker: see chat_record.h.
  Record chat(FieldRoles roles) {
    Record record{.kind = Record::chat, .text = "{"};
    for (int index = 0; index < kFieldRoles; ++index) {
      const auto role = static_cast<FieldRole>(index);
      if (!roles.has(role) || !(present.has(role) || role == FieldRole::tools)) continue;
      fmt::format_to(std::back_inserter(record.text), R"("{}":{},)", name_of(role),
                     present.has(role) ? simdjson::minify(take(role).element) : "null");
    }
    record.text.back() = '}';
    return record;
  }

  std::array<Value, kFieldRoles> by_role;
  FieldRoles present;
  FieldRoles taken;
};

RecordLayout::RecordLayout(std::span<const RecordField> fields, const FieldNames& names, bool rewrites_turns)
    : named_(named_fields(fields, names)),
      needs_answer_(names.needs_answer),
      prefers_text_(names.prefers_text),
      form_(names.form),
      rewrites_turns_(rewrites_turns) {
  for (const auto& [name, role] : named_) named_roles_.add(role);
  std::vector<std::string> candidates;
  for (const RecordField& field : fields) {
    first_names_.push_back(field.name);
    if (const auto found = match(field.name)) first_roles_.add(found->role);
    if (field.could_be_document && !is_identifier(field.name)) candidates.push_back(field.name);
  }
  if (fields.empty()) return;

  if (const RecordShape* shape = shape_of(first_roles_)) {
    // A number for an answer means nothing without the choices that it numbers.
    for (const char* choices : {"choices", "options"}) {
      require(shape->answer.empty() || !named_.empty() || !has_field(fields, choices),
              R"(the questions come with "{0}"; to show them after each question, add --columns input={0})",
              choices);
    }
    return;
  }
  require(
      form_ != RecordForm::preference,
      R"(preferences need the fields "chosen" and "rejected", or --columns chosen=FIELD,rejected=FIELD; the fields are {})",
      quoted_names(fields));
  require(named_.empty(),
          "--columns needs a role for the text, the messages, or both a question and its answer; the fields "
          "are {}",
          quoted_names(fields));
  if (candidates.size() != 1) refuse_fields(fields, candidates, needs_answer_);
  named_[lower_case(candidates.front())] = FieldRole::document;
  first_roles_.add(FieldRole::document);
}

std::optional<RoleMatch> RecordLayout::match(std::string_view name) const {
  const std::string folded = lower_case(std::string(name));
  if (const auto named = named_.find(folded); named != named_.end()) return RoleMatch{named->second, -1};
  const std::optional<RoleMatch> usual = role_named(folded);
  return usual && named_roles_.has(usual->role) ? std::nullopt : usual;
}

RecordLayout::Column& RecordLayout::column(std::string_view name) {
  if (const auto found = columns_.find(name); found != columns_.end()) return found->second;
  const Column added{match(name)};
  return columns_.size() < kMostFields || added.match ? columns_.emplace(name, added).first->second
                                                      : untracked_;
}

const RecordShape* RecordLayout::shape_of(FieldRoles present) const {
  for (const RecordShape& shape : shapes_for(form_)) {
    const bool gives_way = prefers_text_ && !shape.answer.empty() && present.has(FieldRole::text);
    if (shape.fits(present, needs_answer_) && shape.reads.has_all(named_roles_) && !gives_way) return &shape;
  }
  return nullptr;
}

bool RecordLayout::select(const std::string& name) {
  Column& named = column(name);
  const auto needs_it = [&](const RecordShape& shape) {
    return shape.fits(first_roles_, needs_answer_) && shape.reads.has(named.match->role);
  };
  named.was_left_out = !named.match || std::ranges::none_of(shapes_for(form_), needs_it);
  return !named.was_left_out || form_ == RecordForm::question;
}

Record RecordLayout::read(const RecordShape& shape, Values& values) const {
  if (shape.needs.has(FieldRole::text)) return values.text(FieldRole::text);
  if (shape.needs.has(FieldRole::input_ids)) return values.tokens(FieldRole::input_ids);
  FieldRoles roles = shape.reads;
  if (shape.needs.has(FieldRole::document)) {
    const Values::Value document = values[FieldRole::document];
    std::string_view text;
    if (document.element.get(text) == simdjson::SUCCESS && !spells_messages(text))
      return values.text(FieldRole::document);
    require(is_list(document.element), R"("{}" should be a string)", document.name);
    if (document.element.is_array() && !document.element.at(0).is_object())
      return values.tokens(FieldRole::document);
    values[FieldRole::messages] = values.take(FieldRole::document);
    values.present.add(FieldRole::messages);
    roles = FieldRoles{FieldRole::messages} | kChatSettings;
  } else if (shape.needs.has(FieldRole::messages) && !is_list(values[FieldRole::messages].element)) {
    // A "conversation" may be a transcript.
    require(lower_case(std::string(values[FieldRole::messages].name)) != "messages",
            R"("messages" should be an array)");
    return values.text(FieldRole::messages);
  } else if (shape.needs.has(FieldRole::messages) &&
             !ends_with_question(values[FieldRole::messages].element)) {
    roles = FieldRoles{FieldRole::messages} | kChatSettings;
  }
  Record record = values.chat(roles);
  // Each answer repeats the history before it, and a message has at least a brace.
  if (rewrites_turns_) record.copies += std::ranges::count(record.text, '{') / 4;
  return record;
}

Record RecordLayout::parse(std::string_view json) try {
  dom::element object;
  const simdjson::error_code error = parse_line(json).get(object);
  if (error != simdjson::SUCCESS || !(object.is_object() || implied_field(object)))
    fail("{}", explain(json, error));

  Values values;
  for_each_field(object, [&](std::string_view name, dom::element element) {
    if (element.is_null()) return;
    Column* named = &column(name);
    if (named->match) {
      Values::Value& value = values[named->match->role];
      values.present.add(named->match->role);
      if (value.column == nullptr || named->match->rank < value.column->match->rank)
        named = std::exchange(value, {element, name, named}).column;
    }
    if (named != nullptr) named->was_left_out = true;
  });

  const RecordShape* shape = shape_of(values.present);
  if (shape == nullptr) {
    const RecordShape* usual = shape_of(first_roles_);
    require(usual != nullptr, "the record has none of the fields that hold a document");
    fail(R"(the record has no "{}")",
         name_for(values.present.has_any(usual->needs) ? usual->answer : usual->needs));
  }
  Record record = read(*shape, values);
  record.shape = shape->name;
  if (form_ == RecordForm::question && object.is_object()) record.fields = json;
  for (const Values::Value& value : values.by_role) {
    if (value.column != nullptr)
      (values.taken.has(value.column->match->role) ? value.column->was_read : value.column->was_left_out) =
          true;
  }
  return record;
} catch (const Error& error) {
  return {.kind = Record::broken, .text = error.what()};
}

// What this file calls a field with one of those roles.
std::string RecordLayout::name_for(FieldRoles roles) const {
  return *std::ranges::find_if(first_names_, [&](const std::string& name) {
    const std::optional<RoleMatch> found = match(name);
    return found && roles.has(found->role);
  });
}

void RecordLayout::report(FieldUse& use) const {
  for (const auto& [name, named] : columns_) {
    if (named.was_read) use.read.insert(name);
    if (named.was_left_out && use.left_out.size() < kMostFields) use.left_out.insert(name);
  }
}

void note_fields(std::string_view json, std::vector<RecordField>& fields) {
  dom::element record;
  if (parse_line(json).get(record) != simdjson::SUCCESS) return;
  for_each_field(record, [&](std::string_view name, dom::element value) {
    auto field = std::ranges::find(fields, name, &RecordField::name);
    if (field == fields.end() && fields.size() == kMostFields) return;
    if (field == fields.end()) field = fields.insert(field, {std::string(name)});
    field->could_be_document |= value.is_string() || value.at(0).is_object() || value.at(0).is_uint64();
  });
}

bool has_known_shape(std::span<const RecordField> fields, const FieldNames& names) {
  FieldRoles present;
  for (const RecordField& field : fields) {
    const std::string folded = lower_case(field.name);
    if (names.columns.contains(folded) || (!folded.empty() && folded == lower_case(names.document)))
      return true;
    if (const auto match = role_named(folded)) present.add(match->role);
  }
  return std::ranges::any_of(shapes_for(names.form), [&](const RecordShape& shape) {
    return shape.fits(present, names.needs_answer);
  });
}

}  // namespace tonic
