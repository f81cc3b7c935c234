#include "data/files/fingerprint.h"

#include <algorithm>
#include <bit>

#include <zlib.h>

#include "core/random.h"
#include "core/sizes.h"

namespace tonic {
namespace {

constexpr int64_t kSampleBytes = 256 << 10;
constexpr int64_t kMaxSamples = 1024;

int64_t sample_stride(const Source& source) {
  return std::max(kSampleBytes, ceil_div(source.bytes(), kMaxSamples));
}

struct Fingerprint {
  void add(uint64_t word) { value = Random(value).bits(word); }

  void add(std::string_view bytes) {
    add(bytes.size());
    add(crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
  }

  void add(const Source& source) {
    add(source.fields.document);
    for (const auto& [field, role] : source.fields.columns) add(fmt::format("{}={}", name_of(role), field));
    add(source.files.size());
    const int64_t stride = sample_stride(source);
    int64_t sample = 0;  // Where the next one starts, from the file's start. It may start in the file before.
    for (const DataFile& file : source.files) {
      add(static_cast<uint64_t>(file.format));
      add(file.size);
      if (file.dataset) {
        add(file.in_dataset->hash);
        continue;
      }
      for (; sample < file.size; sample += stride) {
        const int64_t begin = std::max<int64_t>(sample, 0);
        add(StoredBytes(file, {}).read(begin, sample + kSampleBytes - begin));
        if (sample + kSampleBytes > file.size) break;
      }
      sample -= file.size;
    }
  }

  uint64_t value = 0;
};

}  // namespace

std::string fingerprint_of(std::span<const Source> sources, const DataSpec& data,
                           const Tokenizer* tokenizer) {
  Fingerprint fingerprint;
  for (const Source& source : sources) fingerprint.add(source);
  for (const double weight : data.weights) fingerprint.add(std::bit_cast<uint64_t>(weight));
  if (!data.template_variables.empty()) fingerprint.add(data.template_variables);
  if (data.version > 1) fingerprint.add(static_cast<uint64_t>(data.special_tokens));
  for (const auto& [name, contents] : tokenizer != nullptr ? tokenizer->files() : Tokenizer::Files()) {
    if (data.version > 1 || name != "added_tokens.json") fingerprint.add(contents);
  }
  return fmt::format("{:016x}", fingerprint.value);
}

int64_t sampled_files_modified(const Source& source) {
  if (sample_stride(source) == kSampleBytes) return 0;
  return std::ranges::max_element(source.files, {}, &DataFile::modified)->modified;
}

}  // namespace tonic
