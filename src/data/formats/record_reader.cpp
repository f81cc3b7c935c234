#include "data/formats/record_reader.h"

#include <algorithm>

#include <dlfcn.h>

#include "core/host.h"
#include "data/formats/parquet.h"

namespace tonic {
namespace {

decltype(&tonic_open_parquet) load_parquet_module() {
  const Path path = own_binary().parent_path() / TONIC_PARQUET_MODULE;
  require(std::filesystem::exists(path),
          "this build cannot read Parquet: it was made without Apache Arrow, or {} has been lost",
          path.lexically_normal().string());
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (module == nullptr) fail("cannot load the reader of Parquet: {}", dlerror());
  return reinterpret_cast<decltype(&tonic_open_parquet)>(dlsym(module, "tonic_open_parquet"));
}

Record read_text_document(std::string_view text, Place& place) {
  const size_t fault = find_non_text(text);
  if (fault == std::string_view::npos)
    return {.kind = Record::plain, .text = std::string(text), .shape = "text"};
  place.line += std::ranges::count(text.substr(0, fault), '\n');
  return {.kind = Record::broken, .text = std::string(kNotUtf8)};
}

std::unique_ptr<Splitter> split_records(StoredBytes& stored, const FieldNames& names, int64_t split_above) {
  return stored.file().format == DataFormat::csv ? split_table(stored, names)
                                                 : split_json(stored, split_above);
}

// Faults are passed over here, to be met again in their turn.
FileSample sample_items(Splitter& splitter) {
  constexpr int kSampledRecords = 16;
  FileSample sample;
  for (splitter.start(0); sample.items < kSampledRecords; ++sample.items) {
    try {
      const std::optional<std::string_view> item = splitter.next();
      if (!item) break;
      note_fields(*item, sample.fields);
    } catch (const BadItem&) {
      continue;
    } catch (const BadData&) {
      break;
    }
  }
  return sample;
}

}  // namespace

FileSample sample_file(const DataFile& file, const FieldNames& names) {
  StoredBytes stored(file, {});
  return sample_items(*split_records(stored, names, file.size));
}

RecordReader::RecordReader(const Source& source, int64_t file, int64_t split_above,
                           const std::stop_token& stop)
    : stored_(source.files[file], stop), next_id_{.file = file} {
  const DataFormat format = stored_.file().format;
  if (format == DataFormat::parquet) {
    open_parquet(source);
  } else if (format == DataFormat::text) {
    splitter_ = (source.has_line_documents ? split_lines : split_documents)(stored_, split_above);
  } else {
    splitter_ = split_records(stored_, source.fields, split_above);
    layout_ = choose_layout(sample_items(*splitter_).fields, source);
  }
}

RecordLayout RecordReader::choose_layout(std::span<const RecordField> fields, const Source& source) const
    try {
  return {fields, source.fields, source.rewrites_turns};
} catch (const Error& error) {
  fail("{}: {}", stored_.file().name, error.what());
}

void RecordReader::open_parquet(const Source& source) try {
  static const auto open = load_parquet_module();
  std::unique_ptr<ParquetSplitter> parquet(
      open(stored_.file().size, [this](int64_t offset, std::span<char> out) { stored_.read(offset, out); }));
  const std::vector<RecordField> columns = parquet->columns();
  layout_ = choose_layout(columns, source);
  std::vector<std::string> used;
  for (const RecordField& column : columns) {
    if (layout_->select(column.name)) used.push_back(column.name);
  }
  parquet->select(used);
  splitter_ = std::move(parquet);
} catch (const BadData& error) {
  fault_ = error.what();
}

void RecordReader::start(int64_t part, int64_t items) {
  next_id_.part = part;
  next_id_.item = 0;
  has_ended_ = false;
  if (splitter_) splitter_->start(part);
  while (items_read() < items) {
    require(next_item().has_value(), "{} has fewer records than it had", stored_.file().name);
  }
}

std::optional<std::string_view> RecordReader::next_item() {
  if (has_ended_) return std::nullopt;
  std::optional<std::string_view> item;
  try {
    if (splitter_) {
      fault_.clear();
      item = splitter_->next();
    }
  } catch (const BadItem& error) {
    item = fault_ = error.what();
  } catch (const BadData& error) {
    fault_ = error.what();
  }
  has_ended_ = !item;
  if (!fault_.empty()) item = fault_;
  if (item) ++next_id_.item;
  return item;
}

std::optional<Record> RecordReader::next() {
  while (true) {
    const RecordId id = next_id_;
    const std::optional<std::string_view> item = next_item();
    if (!item) return std::nullopt;

    Place place = splitter_ ? splitter_->place() : Place();
    Record record = !fault_.empty() ? Record{.kind = Record::broken, .text = fault_}
                    : layout_       ? layout_->parse(*item)
                                    : read_text_document(*item, place);
    record.id = id;
    record.place = place;
    if (record.kind != Record::blank) return record;
  }
}

void refuse_unless_skipped(const Source& source, const Record& broken) {
  if (source.skip_bad_records) return;
  fail("{}: {} (--skip-bad-records goes on without it)", describe(source.files[broken.id.file], broken.place),
       broken.text);
}

}  // namespace tonic
