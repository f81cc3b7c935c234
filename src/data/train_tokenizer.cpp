#include <algorithm>
#include <numeric>

#include "data/chat_record.h"
#include "data/cursor.h"
#include "data/token_stream.h"
#include "text/bpe_trainer.h"

namespace tonic {

Tokenizer train_tokenizer(const DataSpec& data, int64_t vocab_size) {
  constexpr double kSampleBytes = 128 << 20;
  constexpr double kSmallestSample = 1 << 20;
  const std::vector<Source> sources = list_sources(data);
  std::vector<double> weights = data.weights;
  for (const Source& source : sources) {
    if (data.weights.empty()) weights.push_back(static_cast<double>(source.bytes() + 1));
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);

  std::vector<std::string> texts;
  for (size_t index = 0; index < sources.size(); ++index) {
    const auto bytes = static_cast<int64_t>(std::max(kSmallestSample, kSampleBytes * weights[index] / total));
    for (Record& record : Cursor(sources[index], Random(0), bytes).read({}).records) {
      if (record.kind == Record::broken) refuse_unless_skipped(sources[index], record);
      if (record.kind == Record::plain) texts.push_back(std::move(record.text));
      if (record.kind == Record::chat) texts.push_back(chat_text(record.text));
    }
  }
  return train_bpe(texts, vocab_size);
}

}  // namespace tonic
