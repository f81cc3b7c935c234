#include "data/files/data_file.h"

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstring>
#include <initializer_list>

#include <sys/stat.h>
#include <unistd.h>

#include "text/utf8.h"

namespace tonic {
namespace {

bool has_extension(const Path& path, std::initializer_list<std::string_view> extensions) {
  return std::ranges::find(extensions, lower_case(path.extension())) != extensions.end();
}

Compression compression_of(const Path& path) {
  if (has_extension(path, {".gz", ".gzip"})) return Compression::gzip;
  return has_extension(path, {".zst", ".zstd"}) ? Compression::zstd : Compression::none;
}

Path unpacked_name(const Path& path) {
  return compression_of(path) == Compression::none ? path : path.stem();
}

// Unknown extensions are text.
DataFormat format_of(const Path& path) {
  const Path unpacked = unpacked_name(path);
  if (has_extension(unpacked, {".parquet", ".pq"})) return DataFormat::parquet;
  if (has_extension(unpacked, {".csv", ".tsv"})) return DataFormat::csv;
  return has_extension(unpacked, {".jsonl", ".ndjson", ".json"}) ? DataFormat::json : DataFormat::text;
}

DataFile describe(const std::string& name, int64_t size) {
  return {.name = name, .size = size, .format = format_of(name), .compression = compression_of(name)};
}

int64_t modification_time(const struct stat& status) {
  return static_cast<int64_t>(uint64_t{1'000'000'000} * status.st_mtim.tv_sec + status.st_mtim.tv_nsec);
}

void check_call(bool succeeded, const std::string& name) {
  if (!succeeded) fail("cannot read {}: {}", name, std::strerror(errno));
}

}  // namespace

size_t find_non_text(std::string_view bytes) { return std::min(bytes.find('\0'), find_invalid_utf8(bytes)); }

std::string lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

std::string extension_of(const Path& path) { return lower_case(unpacked_name(path).extension()); }

std::optional<std::string_view> why_unreadable(const Path& path) {
  const Path unpacked = unpacked_name(path);
  if (has_extension(unpacked, {".bz2", ".xz", ".lz4", ".7z", ".rar", ".zip", ".tar", ".tgz"}))
    return "only gzip and zstd are read, and no archives; unpack it first";
  if (has_extension(unpacked, {".xlsx", ".xls", ".ods"}))
    return "spreadsheets are not read; save it as CSV in UTF-8";
  if (has_extension(unpacked, {".arrow", ".feather"}))
    return "Arrow's own files are not read; save it as Parquet";
  if (has_extension(unpacked, {".pdf", ".doc", ".docx", ".odt", ".epub"}))
    return "only its text could be read; extract that first";
  if (format_of(path) == DataFormat::parquet && unpacked != path)
    return "Parquet cannot be read through a second compression; unpack it first";
  return std::nullopt;
}

DataFile DataFile::on_disk(const Path& path) {
  struct stat status {};
  check_call(stat(path.c_str(), &status) == 0, path);
  require(S_ISREG(status.st_mode), "{} is not a regular file", path.string());
  DataFile file = describe(path, status.st_size);
  file.modified = modification_time(status);
  return file;
}

DataFile DataFile::on_hub(const std::string& name, std::shared_ptr<const HubDataset> dataset,
                          const RepoFile& file) {
  DataFile described = describe(name, file.size);
  described.dataset = std::move(dataset);
  described.in_dataset = &file;
  return described;
}

StoredBytes::StoredBytes(const DataFile& file, const std::stop_token& stop) : file_(file), stop_(stop) {
  if (file.dataset) {
    remote_.emplace(*file.dataset, *file.in_dataset, stop);
  } else {
    local_.reset(std::fopen(file.name.c_str(), "re"));
    check_call(local_ != nullptr, file.name);
  }
}

void StoredBytes::read(int64_t offset, std::span<char> out) {
  require(!stop_.stop_requested(), "stopped");
  if (remote_) return remote_->read(offset, out);

  const int descriptor = fileno(local_.get());
  for (ssize_t count = 1; !out.empty() && count > 0; out = out.subspan(count), offset += count) {
    count = TEMP_FAILURE_RETRY(pread(descriptor, out.data(), out.size(), offset));
    check_call(count >= 0, file_.name);
  }
  struct stat status {};
  check_call(fstat(descriptor, &status) == 0, file_.name);
  require(out.empty() && status.st_size == file_.size && modification_time(status) == file_.modified,
          "{} changed while it was in use", file_.name);
}

std::string StoredBytes::read(int64_t offset, int64_t size) {
  std::string bytes(std::clamp<int64_t>(file_.size - offset, 0, size), '\0');
  read(offset, bytes);
  return bytes;
}

}  // namespace tonic
