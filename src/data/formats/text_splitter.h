#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "data/files/byte_stream.h"
#include "data/formats/splitter.h"

namespace tonic {

// What the splitters of text files share: a buffer over the file, decompressed, in which every line ends with
// a line feed alone. The file is one part, unless a subclass divides it.
class TextSplitter : public Splitter {
 public:
  explicit TextSplitter(StoredBytes& stored) : stored_(stored) {}

  int64_t parts() const override { return 1; }
  void start(int64_t /*part*/) override { open(0, stored_.file().size); }

  Place place() const override { return place_; }
  double stored_bytes_read() const override { return bytes_read_ * stream_->stored_ratio(); }

 protected:
  static constexpr size_t kNowhere = std::string_view::npos;
  static constexpr std::string_view kBlank = " \t\r\n";
  static constexpr size_t kMaxItemBytes = 64 << 20;

  StoredBytes& stored() const { return stored_; }

  void open(int64_t begin, int64_t end);

  // What is buffered and not yet taken. It lasts until the next fill().
  std::string_view rest() const { return std::string_view(buffer_).substr(used_); }

  // Lengthens rest(), or returns false at the end.
  bool fill();

  // Whether rest() can be made to reach that index. Throws BadData if it is past the limit for an item.
  bool has(size_t index) { return index < rest().size() || fill_to(index); }

  // As rest().find_first_of(), filling as need be. The size of rest() if there is none before the end.
  size_t find_first_of(std::string_view characters, size_t from = 0);

  std::string_view take(size_t length);

  // Takes blank lines, and also byte order marks and any `separator`, which files that were joined have in
  // the middle too. Returns whether anything is left, which is then where the next item starts.
  bool find_item(std::string_view separator = {}, std::string_view blank = kBlank);

 private:
  bool fill_to(size_t index);
  void unify_line_ends(size_t from);

  StoredBytes& stored_;
  std::optional<ByteStream> stream_;
  std::string buffer_;
  size_t used_ = 0;
  int64_t line_ = 1;  // Of rest().
  Place place_;
  int64_t bytes_read_ = 0;
  bool after_return_ = false;
};

}  // namespace tonic
