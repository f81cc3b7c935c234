#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "data/files/sources.h"
#include "text/tokenizer.h"

namespace tonic {

// A hash that is the same on every machine. It notices accidents, not forgeries. Of a source it takes the
// fields named for it, and its files' formats, sizes and contents. The Hub tells a hash of each file. Those
// on a disk are read whole up to 256 MiB in all, and past that in as much of even samples.
std::string fingerprint_of(std::span<const Source> sources, const DataSpec& data, const Tokenizer* tokenizer);

// When the last of the files was modified, if the fingerprint only samples them. Otherwise zero.
int64_t sampled_files_modified(const Source& source);

}  // namespace tonic
