#pragma once

// Which of the files that a folder or a glob has are documents, how each is read, and which split it is of.

#include <vector>

#include "data/files/sources.h"

namespace tonic {

struct FoundFile {
  DataFile file;
  Path path;  // From the folder, or from where the glob's wildcards start.
};

// Gives the source its files, its validation split and the list of what is left out: what --exclude names,
// what is not text, what a data set keeps beside its records, and its other splits. Throws if none is left.
void select_files(Source& source, std::vector<FoundFile> found, const DataSpec& data);

// A file that the user names is read whatever it is called. Throws if it cannot be.
void take_named_files(Source& source, std::vector<FoundFile> named);

}  // namespace tonic
