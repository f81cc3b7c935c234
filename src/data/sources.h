#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/files.h"

namespace tonic {

enum class DataFormat { text, jsonl };

struct DataFile {
  Path path;
  DataFormat format;
  // Named by itself, not found in a folder or by a glob.
  bool named;
};

// The files of each source, sorted by path. Hidden files are left out of folders, and several links to a file
// count once. Throws for a source without files and for a format that cannot be read.
std::vector<DataFile> list_files(std::span<const std::string> sources);

}  // namespace tonic
