#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tonic {

// The data of a job, as the user names it.
struct DataSpec {
  // Each a file, a folder, a glob, hf://datasets/OWNER/NAME[@REVISION][/GLOB] or a well-known data set.
  std::vector<std::string> sources;
  // Each source's share of the tokens, on any scale. Without them, sources count by their sizes.
  std::vector<double> weights;
  // The field of a record that holds its document: one name for all sources, or one for each. Where there is
  // none, or it is "auto", the field is found.
  std::vector<std::string> fields;
  // Report a broken record and go on, instead of throwing.
  bool skip_bad_records = false;
  // The most that pieces of the Hub's files may take on disk.
  double cache_gib = 4;
  // Where the job writes, if anywhere. Folders and globs leave it out.
  std::string output_folder;
};

}  // namespace tonic
