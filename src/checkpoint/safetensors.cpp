#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <set>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/checksum.h"
#include "core/error.h"
#include "core/host.h"
#include "core/json.h"
#include "core/sizes.h"
#include "core/thread_pool.h"

namespace tonic {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

struct TypeInfo {
  std::string_view name;
  DType dtype;
};

// In the order of StoredType.
constexpr TypeInfo kTypes[] = {{"F32", DType::f32},     {"F16", DType::f16}, {"BF16", DType::bf16},
                               {"F8_E4M3", DType::fp8}, {"U8", DType::u8},   {"I8", DType::u8},
                               {"I32", DType::i32}};

const TypeInfo& info_of(StoredType type) { return kTypes[static_cast<int>(type)]; }

bool holds_floats(StoredType type) { return type < StoredType::u8; }

std::string describe(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

// Negative if it overflows.
int64_t bytes_of(StoredType type, const Shape& shape) {
  int64_t bytes = size_of(info_of(type).dtype);
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) return -1;
  }
  return bytes;
}

Shape read_sizes(const Json& entry, const char* key, const std::string& origin) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= std::numeric_limits<int64_t>::max();
  };
  const auto list = entry.find(key);
  require(list != entry.end() && list->is_array() && std::all_of(list->begin(), list->end(), is_size),
          "{} has no valid {}", origin, key);
  return list->get<Shape>();
}

StoredTensor read_entry(const Json& entry, std::string_view data, const std::string& origin) {
  const auto dtype = entry.find("dtype");
  require(dtype != entry.end() && dtype->is_string(), "{} has no valid dtype", origin);
  const auto type =
      static_cast<StoredType>(std::ranges::find(kTypes, dtype->get<std::string>(), &TypeInfo::name) - kTypes);
  const Shape shape = read_sizes(entry, "shape", origin);
  const Shape offsets = read_sizes(entry, "data_offsets", origin);
  require(offsets.size() == 2 && offsets[0] <= offsets[1], "{} has no valid data_offsets", origin);
  require(offsets[1] <= std::ssize(data), "{} runs past the end of the file, which may be cut short", origin);

  const int64_t bytes = offsets[1] - offsets[0];
  require(type == StoredType::other || bytes == bytes_of(type, shape),
          "{} has {} bytes, which do not match its shape {}", origin, bytes, describe(shape));
  return {origin, type, shape, data.substr(offsets[0], bytes), nullptr, *dtype};
}

// The format allows neither overlaps nor gaps, so either is a sign of damage.
void require_end_to_end(std::vector<const StoredTensor*> tensors, std::string_view data, const Path& path) {
  std::ranges::sort(tensors, {}, [](const StoredTensor* tensor) {
    return std::pair(tensor->bytes.data(), tensor->bytes.size());
  });
  for (const StoredTensor* tensor : tensors) {
    require(tensor->bytes.data() == data.data(), "{} does not start where the one before it ends",
            tensor->origin);
    data.remove_prefix(tensor->bytes.size());
  }
  require(data.empty(), "{} has {} bytes after its last tensor", path.string(), data.size());
}

TensorFiles::Tensors parse_safetensors(std::string_view bytes, const Path& path) {
  uint64_t header_bytes = 0;
  require(bytes.size() >= sizeof(header_bytes), "{} is too short to be a safetensors file", path.string());
  std::memcpy(&header_bytes, bytes.data(), sizeof(header_bytes));
  bytes.remove_prefix(sizeof(header_bytes));
  require(header_bytes <= std::min<uint64_t>(bytes.size(), kMaxHeaderBytes),
          "{} is cut short, or is not a safetensors file: its header claims {} bytes", path.string(),
          header_bytes);

  const Json header = parse_json(bytes.substr(0, header_bytes), "the header of " + path.string());
  require(header.is_object(), "the header of {} is not a JSON object", path.string());
  const std::string_view data = bytes.substr(header_bytes);
  TensorFiles::Tensors tensors;
  std::vector<const StoredTensor*> added;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const std::string origin = fmt::format("{}: tensor {}", path.string(), name);
    const auto [place, is_new] = tensors.emplace(name, read_entry(entry, data, origin));
    require(is_new, "{} is there twice", origin);
    added.push_back(&place->second);
  }
  require_end_to_end(std::move(added), data, path);
  return tensors;
}

}  // namespace

DType memory_type(StoredType type) {
  require(holds_floats(type), "this stored type has no counterpart in memory");
  return info_of(type).dtype;
}

void StoredTensor::read(int64_t first, int64_t count, float* values) const {
  const DType dtype = memory_type(type);
  convert(bytes.data() + first * size_of(dtype), dtype, values, DType::f32, count);
}

TensorFiles::TensorFiles(const Path& file) { add_safetensors(file); }

TensorFiles TensorFiles::of_model(const Path& folder) {
  const Path single = folder / "model.safetensors";
  TensorFiles files;
  files.origin_ = folder / "model.safetensors.index.json";
  if (exists(single)) return TensorFiles(single);
  if (!exists(files.origin_)) {
    for (const auto& entry : std::filesystem::directory_iterator(folder)) refuse_pickle(entry.path());
    fail("{} has no model.safetensors", folder.string());
  }

  const Json index = read_json(files.origin_);
  const auto map = index.find("weight_map");
  require(map != index.end() && map->is_object(), "{} has no weight_map", files.origin_.string());
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : map->items()) {
    require(shard.is_string() && !Path(shard.get<std::string>()).has_parent_path(),
            "{}: the shard of tensor {} must be a file in the same folder", files.origin_.string(), tensor);
    shards.insert(shard.get<std::string>());
  }
  for (const std::string& shard : shards) files.add_safetensors(folder / shard);
  return files;
}

void TensorFiles::add_safetensors(const Path& path) {
  add_file(path, [&](std::string_view bytes) { return parse_safetensors(bytes, path); });
}

void TensorFiles::add_file(const Path& path, const std::function<Tensors(std::string_view)>& parse) {
  if (origin_.empty()) origin_ = path;
  const std::string_view bytes = files_.emplace_back(std::make_shared<WatchedFile>(path))->bytes();
  require(!bytes.starts_with("version https://git-lfs"), "{} is a Git LFS pointer: run `git lfs pull`",
          path.string());
  Tensors added = parse(bytes);
  tensors_.merge(added);
  if (!added.empty()) fail("{} is in another shard too", added.begin()->second.origin);
}

std::string_view TensorFiles::hold(std::string bytes) {
  return *held_.emplace_back(std::make_shared<std::string>(std::move(bytes)));
}

int64_t TensorFiles::file_bytes() const {
  int64_t bytes = 0;
  for (const auto& file : files_) bytes += std::ssize(file->bytes());
  return bytes;
}

std::string TensorFiles::checksum() const {
  std::vector<const StoredTensor*> all;
  std::vector<std::string> lines;
  for (const auto& [name, tensor] : tensors_) {
    all.push_back(&tensor);
    lines.push_back(name + describe(tensor.shape));
  }
  ThreadPool(usable_cores()).for_each(std::ssize(all), [&](int64_t index, int /*worker*/) {
    lines[index] += checksum_of(all[index]->bytes);
  });
  require_unchanged();
  return checksum_of(fmt::format("{}", fmt::join(lines, "\n")));
}

void TensorFiles::require_unchanged() const {
  for (const auto& file : files_) file->require_unchanged();
}

void TensorFiles::rename(const std::function<std::string(const std::string&)>& rename) {
  Tensors renamed;
  for (const auto& [name, tensor] : tensors_) {
    require(renamed.emplace(rename(name), tensor).second, "{} is there under another name too",
            tensor.origin);
  }
  tensors_ = std::move(renamed);
}

const StoredTensor& TensorFiles::at(const std::string& name, const Shape& shape) const {
  const StoredTensor& tensor = shaped(name, shape);
  require(holds_floats(tensor.type), "{} is not F32, F16, BF16 or F8_E4M3", tensor.origin);
  return tensor;
}

const StoredTensor& TensorFiles::typed_at(const std::string& name, const Shape& shape,
                                          StoredType type) const {
  const StoredTensor& tensor = shaped(name, shape);
  require(tensor.type == type, "{} is not {}", tensor.origin, info_of(type).name);
  return tensor;
}

const StoredTensor& TensorFiles::shaped(const std::string& name, const Shape& shape) const {
  const auto found = tensors_.find(name);
  require(found != tensors_.end(), "{} has no tensor {}", origin_.string(), name);
  const StoredTensor& tensor = found->second;
  require(tensor.shape == shape, "{} has the shape {}, but the configuration needs {}", tensor.origin,
          describe(tensor.shape), describe(shape));
  return tensor;
}

void refuse_pickle(const Path& file) {
  const Path kind = file.extension();
  require(kind != ".bin" && kind != ".pt" && kind != ".pth",
          "{} is a PyTorch pickle, which can run code, so Tonic does not read it. If you trust it, load the "
          "model in transformers and call save_pretrained(), or pass its state dict to "
          "safetensors.torch.save_file() and put model.safetensors beside config.json",
          file.string());
}

TensorWriter::TensorWriter(const Path& path, std::span<const TensorEntry> entries) : file_(path) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  for (const TensorEntry& entry : entries) {
    const auto type =
        static_cast<StoredType>(std::ranges::find(kTypes, entry.dtype, &TypeInfo::dtype) - kTypes);
    require(type != StoredType::other, "{} tensors cannot be stored", name_of(entry.dtype));
    const StoredTensor* original = entry.copy_of;
    const int64_t bytes = original != nullptr ? std::ssize(original->bytes) : bytes_of(type, entry.shape);
    const int64_t begin = std::exchange(bytes_left_, bytes_left_ + bytes);
    header += fmt::format(R"(,{}:{{"dtype":{},"shape":{},"data_offsets":[{},{}]}})", Json(entry.name).dump(),
                          Json(original != nullptr ? original->type_name : info_of(type).name).dump(),
                          describe(entry.shape), begin, bytes_left_);
  }
  header += '}';
  header.resize(round_up(std::ssize(header), sizeof(uint64_t)), ' ');  // Aligns the data.

  const uint64_t header_bytes = header.size();
  file_.write(&header_bytes, sizeof(header_bytes));
  file_.write(header.data(), std::ssize(header));
}

void TensorWriter::write(const void* data, int64_t bytes) {
  file_.write(data, bytes);
  bytes_left_ -= bytes;
}

void TensorWriter::finish() {
  require(bytes_left_ == 0, "the tensors written differ from their header by {} bytes", bytes_left_);
  file_.finish();
}

}  // namespace tonic
