#pragma once

// From a JSON object to a record: which of its fields hold what.

#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/records/record.h"
#include "data/records/shapes.h"

namespace tonic {

// A member of a JSON object, or a column.
struct RecordField {
  std::string name;
  bool could_be_document = false;  // It is a string, or a list of objects or of whole numbers.
};

// Adds to `fields` what a record shows of them, if it is a JSON object.
void note_fields(std::string_view json, std::vector<RecordField>& fields);

// Whether the fields are those of one of the shapes, or of what the user has named.
bool has_known_shape(std::span<const RecordField> fields, const FieldNames& names);

// The names of the fields that had values, by what became of those.
struct FieldUse {
  std::set<std::string> read;
  std::set<std::string> left_out;
};

class RecordLayout {
 public:
  // From the fields of the file's first records. If those fit no shape, the document is the only field that
  // could be one. Throws if there is no telling. `rewrites_turns` is as ChatEncoder's.
  RecordLayout(std::span<const RecordField> fields, const FieldNames& names, bool rewrites_turns);

  // Whether records like the first need that column. If not, it counts as left out.
  bool select(const std::string& name);

  Record parse(std::string_view json);

  // Adds what has become of the fields so far.
  void report(FieldUse& use) const;

 private:
  struct Column {
    std::optional<RoleMatch> match;
    bool was_read = false;
    bool was_left_out = false;
  };

  struct Values;

  std::optional<RoleMatch> match(std::string_view name) const;
  Column& column(std::string_view name);
  const RecordShape* shape_of(FieldRoles present) const;
  std::string name_for(FieldRoles roles) const;
  Record read(const RecordShape& shape, Values& values) const;

  std::map<std::string, FieldRole, std::less<>> named_;  // What the user has named, or the only document.
  FieldRoles named_roles_;
  bool needs_answer_;
  bool prefers_text_;
  RecordForm form_;
  bool rewrites_turns_;

  std::vector<std::string> first_names_;  // Of the first records' fields.
  FieldRoles first_roles_;
  std::map<std::string, Column, std::less<>> columns_;
  Column untracked_;  // Stands for the fields past the most that are told apart.
};

}  // namespace tonic
