#pragma once

// File access whose every failure is an Error that names the path and the cause.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace tonic {

using Path = std::filesystem::path;

// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);
  MappedFile(MappedFile&& other) noexcept;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }

 private:
  std::string_view bytes_;
};

// A file being written. It is complete and on the disk only once finish() has returned.
class OutputFile {
 public:
  explicit OutputFile(Path path);
  OutputFile(const OutputFile&) = delete;
  ~OutputFile();

  void write(const void* data, int64_t bytes);
  void finish();

 private:
  Path path_;
  int descriptor_;
};

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// The file's text, less any UTF-8 byte order mark.
std::string read_text(const Path& path);

void write_file(const Path& path, std::string_view contents);

}  // namespace tonic
