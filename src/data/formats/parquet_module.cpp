#include <algorithm>
#include <exception>
#include <utility>

#include <arrow/array.h>
#include <arrow/buffer.h>
#include <arrow/extension_type.h>
#include <arrow/io/interfaces.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>

#include "data/formats/parquet.h"

namespace tonic {
namespace {

// Arrow's view of a file. An exception in reading it, such as the network's, waits here until Arrow returns.
class Input final : public arrow::io::RandomAccessFile {
 public:
  Input(int64_t size, ReadBytes read) : size_(size), read_(std::move(read)) {}

  arrow::Status Close() override { return arrow::Status::OK(); }
  bool closed() const override { return false; }
  arrow::Result<int64_t> GetSize() override { return size_; }
  arrow::Result<int64_t> Tell() const override { return at_; }

  arrow::Status Seek(int64_t position) override {
    at_ = std::clamp<int64_t>(position, 0, size_);
    return arrow::Status::OK();
  }

  arrow::Result<int64_t> Read(int64_t count, void* out) override try {
    count = std::min(count, size_ - at_);
    read_(at_, {static_cast<char*>(out), static_cast<size_t>(count)});
    at_ += count;
    return count;
  } catch (...) {
    error_ = std::current_exception();
    return arrow::Status::IOError("not read");
  }

  arrow::Result<std::shared_ptr<arrow::Buffer>> Read(int64_t count) override {
    std::string bytes(std::min(count, size_ - at_), '\0');
    ARROW_RETURN_NOT_OK(Read(count, bytes.data()));
    return arrow::Buffer::FromString(std::move(bytes));
  }

  void check(const arrow::Status& status) {
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    if (status.ok()) return;
    const std::string& cause = status.message();
    throw BadData("the file cannot be read as Parquet: " + cause.substr(0, cause.find('\n')));
  }

  template <class T>
  T checked(arrow::Result<T> result) {
    check(result.status());
    return std::move(result).ValueUnsafe();
  }

 private:
  int64_t size_;
  ReadBytes read_;
  int64_t at_ = 0;
  std::exception_ptr error_;
};

void write_value(const arrow::Array& array, int64_t index, std::string& json);

// A column of structs has the members of all its rows, so those that are null are left out.
void write_object(const arrow::FieldVector& fields, const arrow::ArrayVector& arrays, int64_t index,
                  std::string& json) {
  json += '{';
  for (size_t member = 0; member < fields.size(); ++member) {
    if (arrays[member]->IsNull(index)) continue;
    if (json.back() != '{') json += ',';
    append_json_string(fields[member]->name(), json);
    write_value(*arrays[member], index, json += ':');
  }
  json += '}';
}

template <class List>
void write_list(const arrow::Array& array, int64_t index, std::string& json) {
  const auto& list = static_cast<const List&>(array);
  json += '[';
  for (int64_t item = 0; item < list.value_length(index); ++item) {
    if (item > 0) json += ',';
    write_value(*list.values(), list.value_offset(index) + item, json);
  }
  json += ']';
}

void write_value(const arrow::Array& array, int64_t index, std::string& json) {
  using arrow::Type;
  switch (array.IsNull(index) ? Type::NA : array.type_id()) {
    case Type::NA:
      json += "null";
      return;
    case Type::STRING:
    case Type::BINARY:
      return append_json_string(static_cast<const arrow::BinaryArray&>(array).GetView(index), json);
    case Type::LARGE_STRING:
    case Type::LARGE_BINARY:
      return append_json_string(static_cast<const arrow::LargeBinaryArray&>(array).GetView(index), json);
    case Type::INT32:
      json += std::to_string(static_cast<const arrow::Int32Array&>(array).Value(index));
      return;
    case Type::INT64:
      json += std::to_string(static_cast<const arrow::Int64Array&>(array).Value(index));
      return;
    case Type::LIST:
      return write_list<arrow::ListArray>(array, index, json);
    case Type::LARGE_LIST:
      return write_list<arrow::LargeListArray>(array, index, json);
    case Type::FIXED_SIZE_LIST:
      return write_list<arrow::FixedSizeListArray>(array, index, json);
    case Type::STRUCT:
      return write_object(array.type()->fields(), static_cast<const arrow::StructArray&>(array).fields(),
                          index, json);
    case Type::EXTENSION:
      return write_value(*static_cast<const arrow::ExtensionArray&>(array).storage(), index, json);
    case Type::DICTIONARY: {
      const auto& coded = static_cast<const arrow::DictionaryArray&>(array);
      return write_value(*coded.dictionary(), coded.GetValueIndex(index), json);
    }
    default:
      const std::string text = array.GetScalar(index).ValueOrDie()->ToString();
      if (!arrow::is_numeric(array.type_id()) && array.type_id() != Type::BOOL)
        return append_json_string(text, json);
      json += text;
  }
}

bool could_be_document(const arrow::DataType& type) {
  if (type.id() == arrow::Type::DICTIONARY) {
    return could_be_document(*static_cast<const arrow::DictionaryType&>(type).value_type());
  }
  if (arrow::is_list(type.id())) {
    const arrow::Type::type item = type.field(0)->type()->id();
    return item == arrow::Type::STRUCT || arrow::is_integer(item);
  }
  return arrow::is_string(type.id()) || type.id() == arrow::Type::STRING_VIEW;
}

void add_leaves(const parquet::arrow::SchemaField& field, std::vector<int>& leaves) {
  if (field.is_leaf()) leaves.push_back(field.column_index);
  for (const parquet::arrow::SchemaField& child : field.children) add_leaves(child, leaves);
}

class ArrowSplitter final : public ParquetSplitter {
 public:
  ArrowSplitter(int64_t size, const ReadBytes& read)
      : size_(size), input_(std::make_shared<Input>(size, read)) {
    // A row group may be gigabytes, so it is read a page at a time, and on this thread.
    parquet::ReaderProperties pages(arrow::system_memory_pool());
    pages.enable_buffered_stream();
    pages.set_buffer_size(256 << 10);
    parquet::ArrowReaderProperties batches(/*use_threads=*/false);
    batches.set_pre_buffer(false);

    parquet::arrow::FileReaderBuilder builder;
    input_->check(builder.Open(input_, pages));
    file_ = input_->checked(builder.memory_pool(arrow::system_memory_pool())->properties(batches)->Build());
    const auto metadata = file_->parquet_reader()->metadata();
    for (int group = 0; group < metadata->num_row_groups(); ++group) {
      first_rows_.push_back(first_rows_.back() + metadata->RowGroup(group)->num_rows());
    }
  }

  std::vector<RecordField> columns() const override {
    std::vector<RecordField> all;
    for (const auto& column : file_->manifest().schema_fields) {
      all.push_back({column.field->name(), could_be_document(*column.field->type())});
    }
    return all;
  }

  void select(const std::vector<std::string>& names) override {
    for (const auto& column : file_->manifest().schema_fields) {
      if (std::ranges::count(names, column.field->name()) > 0) add_leaves(column, leaves_);
    }
  }

  int64_t parts() const override { return std::ssize(first_rows_) - 1; }

  void start(int64_t part) override {
    group_ = static_cast<int>(part);
    row_ = first_rows_[part];
    batches_ = nullptr;
    batch_ = nullptr;
  }

  std::optional<std::string_view> next() override {
    if (row_ == first_rows_[group_ + 1]) return std::nullopt;
    ++row_;
    if (!batches_) {
      file_->set_batch_size(batch_rows());
      batches_ = input_->checked(file_->GetRecordBatchReader({group_}, leaves_));
    }
    while (!batch_ || in_batch_ == batch_->num_rows()) {
      input_->check(batches_->ReadNext(&batch_));
      if (!batch_) throw BadData("the row group has fewer rows than the file says");
      in_batch_ = 0;
    }
    json_.clear();
    write_object(batch_->schema()->fields(), batch_->columns(), in_batch_++, json_);
    return json_;
  }

  Place place() const override { return {.line = row_}; }

  double stored_bytes_read() const override {
    return static_cast<double>(size_) * (row_ - first_rows_[group_]) /
           std::max<int64_t>(first_rows_.back(), 1);
  }

 private:
  // About a mebibyte of the group's rows.
  int64_t batch_rows() const {
    const auto group = file_->parquet_reader()->metadata()->RowGroup(group_);
    return std::clamp<int64_t>((group->num_rows() << 20) / std::max<int64_t>(group->total_byte_size(), 1), 1,
                               128);
  }

  int64_t size_;
  std::shared_ptr<Input> input_;
  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::vector<int64_t> first_rows_ = {0};  // Of each group, then the count of all.
  std::vector<int> leaves_;

  int group_ = 0;
  int64_t row_ = 0;  // The last one read, counting from one.
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  std::shared_ptr<arrow::RecordBatch> batch_;
  int64_t in_batch_ = 0;
  std::string json_;
};

}  // namespace

ParquetSplitter* tonic_open_parquet(int64_t size, const ReadBytes& read) {
  return new ArrowSplitter(size, read);
}

}  // namespace tonic
