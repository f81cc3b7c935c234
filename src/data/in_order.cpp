#include "data/in_order.h"

#include <utility>

#include "core/sizes.h"
#include "data/formats/record_reader.h"
#include "data/tally.h"
#include "data/wording.h"

namespace tonic {

FieldUse for_each_record(const Source& source, const std::function<bool(Record)>& visit) {
  FieldUse fields;
  bool goes_on = true;
  for (int64_t file = 0; goes_on && file < std::ssize(source.files); ++file) {
    RecordReader reader(source, file, /*split_above=*/source.files[file].size, {});
    for (int64_t part = 0; goes_on && part < reader.parts(); ++part) {
      reader.start(part);
      for (std::optional<Record> record; goes_on && (record = reader.next());)
        goes_on = visit(std::move(*record));
    }
    reader.report(fields);
  }
  return fields;
}

std::vector<std::string> for_each_example(
    const DataSpec& data, const Tokenizer* tokenizer, const InOrder& options,
    const std::function<void(const Source&, std::span<const Example>)>& visit) {
  constexpr int64_t kBatchBytes = 8 << 20;
  Encoder encoder(data, tokenizer, options.vocabulary);
  std::vector<std::string> summaries;
  for (Source& source : encoder.open_sources(data)) {
    Tally tally;
    std::vector<Record> records;
    int64_t bytes = 0;
    int64_t flushed_bytes = 0;
    const auto flush = [&] {
      const bool is_visited = tally.documents < options.documents;
      source.skip_bad_records |= !is_visited;  // A fault that is only summarized is only reported.
      const int64_t count = std::ssize(records);
      const std::vector<Example> examples =
          encoder.encode(source, std::exchange(records, {}), options.seq_len);
      tally.add(count, examples, options.seq_len);
      if (is_visited && !examples.empty()) visit(source, examples);
      flushed_bytes = bytes;
    };
    // Nothing is fetched from the Hub for a summary alone.
    const int64_t summarized_bytes = source.files.front().dataset ? 0 : options.summarized_bytes;
    bool is_whole = true;
    FieldUse fields = for_each_record(source, [&](Record record) {
      bytes += record.bytes();
      records.push_back(std::move(record));
      if (bytes - flushed_bytes >= kBatchBytes || tally.documents + std::ssize(records) == options.documents)
        flush();
      return is_whole = tally.documents < options.documents || bytes < summarized_bytes;
    });
    flush();
    require(tally.documents > 0, "{} is empty", source.name);

    tally.fields.read.merge(fields.read);
    tally.fields.left_out.merge(fields.left_out);
    summaries.push_back(fmt::format("{}: {} tokens in {}{}{}", source.name, format_count(tally.tokens),
                                    is_whole ? "" : "the first ", counted(tally.documents, "document"),
                                    describe_findings(source, tally, is_whole)));
    if (!source.validation.empty())
      summaries.back() += fmt::format("; the validation split of {} is held out",
                                      counted(std::ssize(source.validation), "file"));
  }
  return summaries;
}

}  // namespace tonic
