#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "data/files/data_file.h"

namespace tonic {

// A stretch of a file from start to end, decompressed.
class ByteStream {
 public:
  // A compressed file must be taken whole. It may be several frames or members, end to end.
  ByteStream(StoredBytes& stored, int64_t begin, int64_t end);
  ~ByteStream();

  // Appends some more, or returns false at the end. Throws BadData for damage, after all that came before it.
  bool append_to(std::string& text);

  // Stored bytes for each byte that came out, so far.
  double stored_ratio() const;

  class Decoder;

 private:
  size_t decode(std::span<char> room);

  StoredBytes& stored_;
  int64_t begin_;
  int64_t at_;
  int64_t end_;
  int64_t produced_ = 0;

  std::unique_ptr<Decoder> decoder_;
  std::string input_;
  std::string_view undecoded_;
  std::string damage_;
};

}  // namespace tonic
