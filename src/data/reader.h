#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/sources.h"

namespace tonic {

// About a mebibyte of a file, holding whole documents: the unit of work for a thread.
struct Chunk {
  DataFile file;
  std::string text_field;  // for JSONL, chosen by the file's first record
  size_t begin;
  size_t end;
};

std::vector<Chunk> cut_into_chunks(std::span<const DataFile> files);

// Passes on the chunk's documents in order, leaving out blank ones. Every Error, even one from a callback,
// gains the file and the line.
void read_chunk(const Chunk& chunk, const std::function<void(std::string_view)>& on_text,
                const std::function<void(std::span<const int32_t>)>& on_ids);

}  // namespace tonic
