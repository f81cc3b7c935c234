#pragma once

// A checkpoint's training/checksums.json, which has the checksum of each of its other files. A checkpoint
// without one is taken on trust.

#include <functional>

#include "core/files.h"

namespace tonic {

// Has `write` fill the folder, and adds the checksums. They are taken from the bytes on their way to the
// disk, which costs far less than reading them back.
void write_with_checksums(const Path& checkpoint, const std::function<void()>& write);

// Throws an Error that names the first missing or changed file. Returns false if there are no checksums.
bool verify_files(const Path& checkpoint);

// The same for the weights alone, of any model's folder. People edit a model's other files.
void verify_weights(const Path& model);

}  // namespace tonic
