#pragma once

// From what the user calls a source to its files.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "data/data_file.h"
#include "data/data_spec.h"

namespace tonic {

constexpr std::string_view kHubPrefix = "hf://datasets/";

struct Source {
  std::string name;
  std::string field;            // Empty if it is to be found.
  std::vector<DataFile> files;  // Sorted by path. There is at least one.
  bool skip_bad_records = false;

  int64_t bytes() const;
};

// Checks the spec and lists its sources. Folders and globs leave out hidden files and, beside JSONL or
// Parquet, the likes of README.md. Several links to a file count once.
std::vector<Source> list_sources(const DataSpec& data);

}  // namespace tonic
