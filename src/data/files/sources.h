#pragma once

// From what the user calls a source to its files.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "data/data_spec.h"
#include "data/files/data_file.h"
#include "data/records/shapes.h"

namespace tonic {

constexpr std::string_view kHubPrefix = "hf://datasets/";

// Files that a folder or a glob has and that are not read.
struct LeftOutFiles {
  std::string_view reason;
  std::vector<std::string> names;  // From the folder.
};

struct Source {
  std::string name;
  std::vector<DataFile> files;       // Sorted by path. There is at least one.
  std::vector<DataFile> validation;  // Its validation split, if it has one and is for training.
  std::vector<LeftOutFiles> left_out;

  FieldNames fields;
  bool has_line_documents = false;  // In its text files.
  bool skip_bad_records = false;
  bool rewrites_turns = false;  // As ChatEncoder's. It bears on how many chats fill a window.

  int64_t bytes() const;
};

// Checks the spec and lists its sources. Folders and globs leave out hidden files and what selection.h says.
// Several links to a file count once.
std::vector<Source> list_sources(const DataSpec& data);

}  // namespace tonic
