#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>

#include "core/error.h"
#include "hub/dataset.h"

namespace tonic {

enum class DataFormat : uint8_t { text, json, parquet, csv };
enum class Compression : uint8_t { none, gzip, zstd };

// A fault in a file's contents, which --skip-bad-records may pass over, unlike one in reaching them.
class BadData : public Error {
 public:
  using Error::Error;
};

// The offset of the first byte that is zero or not UTF-8, or npos.
size_t find_non_text(std::string_view bytes);

constexpr std::string_view kNotUtf8 =
    "this is not UTF-8 text; convert the file if it is text in another encoding";

// A file of documents, on a disk or on the Hub.
struct DataFile {
  std::string name;  // Its path, or its hf:// address.
  int64_t size = 0;
  DataFormat format = DataFormat::text;
  Compression compression = Compression::none;

  int64_t modified = 0;  // On a disk: in nanoseconds.

  std::shared_ptr<const HubDataset> dataset;  // On the Hub.
  const RepoFile* in_dataset = nullptr;

  // The extensions give the format.
  static DataFile on_disk(const Path& path);
  static DataFile on_hub(const std::string& name, std::shared_ptr<const HubDataset> dataset,
                         const RepoFile& file);
};

// In lower case, and before any of compression: ".csv" for "A.CSV.gz".
std::string extension_of(const Path& path);

// Why a file of that name cannot be read, if it is of a kind that may hold documents all the same.
std::optional<std::string_view> why_unreadable(const Path& path);

std::string lower_case(std::string text);

// A file's bytes as they are stored, for one thread.
class StoredBytes {
 public:
  // `stop` cuts reading short, with an Error.
  StoredBytes(const DataFile& file, const std::stop_token& stop);

  const DataFile& file() const { return file_; }

  // Fills `out`, which must end within the file. Throws if the file has changed since it was listed.
  void read(int64_t offset, std::span<char> out);

  // Up to `size` bytes: fewer at the file's end.
  std::string read(int64_t offset, int64_t size);

 private:
  const DataFile& file_;
  std::stop_token stop_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> local_{nullptr, std::fclose};
  std::optional<HubDataset::Reader> remote_;
};

}  // namespace tonic
