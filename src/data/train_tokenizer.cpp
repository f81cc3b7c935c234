#include "data/train_tokenizer.h"

#include <algorithm>
#include <numeric>

#include <fmt/core.h>

#include "core/sizes.h"
#include "data/cursor.h"
#include "data/records/chat_record.h"

namespace tonic {
namespace {

constexpr double kTokenizerSampleBytes = 128 << 20;
constexpr double kSmallestTokenizerSample = 1 << 20;  // Of one source.
constexpr int64_t kTokenizerWindowBytes = 4 << 20;

// For the program, a window with its readers, and the words of that window.
constexpr int64_t kMemoryForReading = 96 << 20;
constexpr int64_t kLeastMemoryForLearning = 32 << 20;

// Less text than this takes only a moment, and is learned in silence.
constexpr int64_t kBytesBetweenNotes = 16 << 20;

// How many bytes to read of each source, at most.
std::vector<double> sample_sizes(const DataSpec& data, const std::vector<Source>& sources) {
  std::vector<double> sizes = data.weights;
  for (const Source& source : sources) {
    if (data.weights.empty()) sizes.push_back(static_cast<double>(source.bytes() + 1));
  }
  const double total = std::accumulate(sizes.begin(), sizes.end(), 0.0);
  for (double& size : sizes) size = std::max(kSmallestTokenizerSample, kTokenizerSampleBytes * size / total);
  return sizes;
}

std::vector<std::string> texts_of(const Source& source, std::vector<Record> records) {
  std::vector<std::string> texts;
  for (Record& record : records) {
    if (record.kind == Record::broken) refuse_unless_skipped(source, record);
    if (record.kind == Record::plain) texts.push_back(std::move(record.text));
    if (record.kind == Record::chat) texts.push_back(chat_text(record.text));
  }
  return texts;
}

}  // namespace

Tokenizer train_tokenizer(const DataSpec& data, int64_t vocab_size, int64_t memory,
                          const std::function<void(std::string_view)>& note) {
  const std::vector<Source> sources = list_sources(data);
  const std::vector<double> samples = sample_sizes(data, sources);
  const double all_samples = std::accumulate(samples.begin(), samples.end(), 0.0);
  BpeTrainer trainer(vocab_size, std::max(memory - kMemoryForReading, kLeastMemoryForLearning));

  int64_t read = 0;
  double memory_share = 0;  // What a source does not use of its share is left for the next.
  bool is_cut_short = false;
  for (size_t index = 0; index < sources.size(); ++index) {
    memory_share += samples[index] / all_samples;
    const auto sample = static_cast<int64_t>(samples[index]);
    Cursor cursor(sources[index], Random(0), std::min(sample, kTokenizerWindowBytes));
    CursorPosition position;
    for (const int64_t end = read + sample; read < end && position.epoch == 0;) {
      RecordWindow window = cursor.read(position);
      position = window.end;
      const int64_t before = read;
      for (const Record& record : window.records) read += record.bytes();
      if (read / kBytesBetweenNotes > before / kBytesBetweenNotes)
        note(fmt::format("Tokenizer: read {}", format_bytes(read)));
      if (!trainer.add(texts_of(sources[index], std::move(window.records)), memory_share)) {
        is_cut_short = true;
        break;
      }
    }
  }
  if (is_cut_short) {
    note(fmt::format("Tokenizer: learning from a sample of {}, to stay within {} of memory",
                     format_bytes(read),
                     format_bytes(std::max(memory, kMemoryForReading + kLeastMemoryForLearning))));
  }

  // The first merges are the commonest, and take the longest.
  int64_t next_note = 2 * kMinTrainedVocab;
  return std::move(trainer).train([&](int64_t tokens) {
    if (tokens < next_note || (read < kBytesBetweenNotes && !is_cut_short)) return;
    note(fmt::format("Tokenizer: {} of {} tokens", tokens, vocab_size));
    next_note *= 2;
  });
}

}  // namespace tonic
