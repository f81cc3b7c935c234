#include "checkpoint/gguf/file.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "checkpoint/gguf/blocks.h"
#include "core/error.h"
#include "core/sizes.h"
#include "text/utf8.h"

namespace tonic {
namespace {

// Far beyond any model. They bound the memory that a damaged header can ask for.
constexpr uint64_t kMostKeys = 4096;
constexpr uint64_t kMostTensors = 1 << 20;
constexpr uint64_t kMostListItems = 1 << 23;  // In all the lists together.
constexpr uint32_t kMostAxes = 4;

class HeaderCursor {
 public:
  HeaderCursor(std::string_view bytes, const std::string& origin) : rest_(bytes), origin_(origin) {}

  const char* position() const { return rest_.data(); }

  // What errors are about from now on, such as "key general.name".
  void enter(std::string subject) { subject_ = std::move(subject); }
  std::string subject() const { return fmt::format("{}: {}", origin_, subject_); }

  template <class T>
  T number() {
    T value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  std::string text() {
    const std::string_view bytes = take(number<uint64_t>());
    if (find_invalid_utf8(bytes) != std::string_view::npos)
      fail("{} holds text that is not UTF-8", subject());
    return std::string(bytes);
  }

  Json value(GgufValue type) {
    using enum GgufValue;
    switch (type) {
      case u8:
        return number<uint8_t>();
      case i8:
        return number<int8_t>();
      case u16:
        return number<uint16_t>();
      case i16:
        return number<int16_t>();
      case u32:
        return number<uint32_t>();
      case i32:
        return number<int32_t>();
      case u64:
        return number<uint64_t>();
      case i64:
        return number<int64_t>();
      case f32:
        return std::strtod(fmt::to_string(number<float>()).c_str(), nullptr);  // So that 1e-5 stays 1e-5.
      case f64:
        return number<double>();
      case boolean:
        return number<uint8_t>() != 0;
      case string:
        return text();
      case array:
        return list();
    }
    fail("{} has the unknown type {}", subject(), static_cast<uint32_t>(type));
  }

 private:
  std::string_view take(uint64_t count) {
    if (count > rest_.size()) fail("{} runs past the end of the file, which may be cut short", subject());
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  Json list() {
    const auto type = number<GgufValue>();
    const auto count = number<uint64_t>();
    require(type != GgufValue::array, "{} is a list of lists, which is not supported", subject());
    require(count <= items_left_, "{} has {} items, past the limit of {} in a file", subject(), count,
            kMostListItems);
    items_left_ -= count;
    Json items = Json::array();
    for (uint64_t i = 0; i < count; ++i) items.push_back(value(type));
    return items;
  }

  std::string_view rest_;
  const std::string& origin_;
  std::string subject_ = "the header";
  uint64_t items_left_ = kMostListItems;
};

struct ListedTensor {
  std::string name;
  StoredTensor tensor;
  uint64_t offset;
  uint64_t bytes;
};

ListedTensor read_listed_tensor(HeaderCursor& header) {
  ListedTensor listed{.name = header.text()};
  header.enter("tensor " + listed.name);
  StoredTensor& tensor = listed.tensor;
  tensor.origin = header.subject();
  const auto axes = header.number<uint32_t>();
  require(axes >= 1 && axes <= kMostAxes, "{} has {} axes", tensor.origin, axes);
  int64_t count = 1;
  for (uint32_t axis = 0; axis < axes; ++axis) {
    const auto extent = header.number<int64_t>();
    require(extent > 0 && !__builtin_mul_overflow(count, extent, &count) && count < int64_t{1} << 48,
            "{} has an impossible shape", tensor.origin);
    tensor.shape.insert(tensor.shape.begin(), extent);
  }

  const auto id = header.number<uint32_t>();
  listed.offset = header.number<uint64_t>();
  for (const auto& [float_id, type] : kGgufFloats) {
    if (id != float_id) continue;
    tensor.type = type;
    listed.bytes = count * size_of(memory_type(type));
    return listed;
  }
  const auto found = std::ranges::find(block_types(), id, &BlockType::id);
  if (found == block_types().end()) {
    std::vector<std::string_view> names = {"F32", "F16", "BF16"};
    for (const BlockType& type : block_types()) names.push_back(type.name);
    fail("{} is {}, which is not supported: the supported types are {}", tensor.origin, block_type_name(id),
         fmt::join(names, ", "));
  }
  require(tensor.shape.back() % found->values == 0, "{} has rows of {}, which do not fill the blocks of {}",
          tensor.origin, tensor.shape.back(), found->name);
  tensor.type = StoredType::other;
  tensor.blocks = &*found;
  listed.bytes = found->row_bytes(count);
  return listed;
}

int64_t count_in(const Json& metadata, const char* key, int64_t fallback, int64_t most,
                 const std::string& origin) {
  const Json value = metadata.value(key, Json(fallback));
  require(value.is_number_integer() && value >= 0 && value <= most, "{}: key {} is not a number up to {}",
          origin, key, most);
  return value;
}

}  // namespace

TensorFiles::Tensors parse_gguf(std::string_view bytes, const std::string& origin, Json& metadata) {
  require(bytes.starts_with(kGgufMagic), "{} is not a GGUF file", origin);
  HeaderCursor header(bytes.substr(kGgufMagic.size()), origin);
  const auto version = header.number<uint32_t>();
  require(version == 2 || version == 3, "{} has GGUF version {}, but only 2 and 3, little-endian, are read",
          origin, version);
  const auto tensor_count = header.number<uint64_t>();
  const auto key_count = header.number<uint64_t>();
  require(tensor_count <= kMostTensors && key_count <= kMostKeys,
          "{} claims {} tensors and {} keys, past the limits of {} and {}", origin, tensor_count, key_count,
          kMostTensors, kMostKeys);

  // An ordered object would copy its long lists each time that it grew.
  metadata = Json::object();
  metadata.get_ref<Json::object_t&>().reserve(key_count);
  for (uint64_t i = 0; i < key_count; ++i) {
    header.enter(fmt::format("the name of key {}", i + 1));
    const std::string key = header.text();
    header.enter("key " + key);
    require(!metadata.contains(key), "{} is there twice", header.subject());
    metadata[key] = header.value(header.number<GgufValue>());
  }
  std::vector<ListedTensor> listed;
  for (uint64_t i = 0; i < tensor_count; ++i) {
    header.enter(fmt::format("the name of tensor {}", i + 1));
    listed.push_back(read_listed_tensor(header));
  }

  const int64_t alignment = count_in(metadata, "general.alignment", kGgufAlignment, 1 << 20, origin);
  require(std::has_single_bit<uint64_t>(alignment), "{}: key general.alignment is not a power of two",
          origin);
  const std::string_view data =
      bytes.substr(std::min<size_t>(round_up(header.position() - bytes.data(), alignment), bytes.size()));
  std::ranges::stable_sort(listed, {}, &ListedTensor::offset);
  TensorFiles::Tensors tensors;
  for (uint64_t end = 0; auto& [name, tensor, offset, size] : listed) {
    require(offset == static_cast<uint64_t>(round_up(static_cast<int64_t>(end), alignment)),
            "{} does not start where the one before it ends", tensor.origin);
    end = offset + size;
    require(end <= data.size(), "{} runs past the end of the file, which may be cut short", tensor.origin);
    tensor.bytes = data.substr(offset, size);
    require(tensors.emplace(name, tensor).second, "{} is there twice", tensor.origin);
  }
  return tensors;
}

TensorFiles open_gguf(const Path& path, Json& metadata) {
  TensorFiles files;
  files.add_file(path, [&](std::string_view bytes) { return parse_gguf(bytes, path, metadata); });
  const int64_t parts = count_in(metadata, "split.count", 1, 99999, path);
  if (parts <= 1) return files;
  const auto ending = [&](int64_t part) { return fmt::format("-{:05}-of-{:05}.gguf", part, parts); };
  const std::string first = path;
  require(first.ends_with(ending(1)), "{} is one of {} parts: name the one that ends with {}", first, parts,
          ending(1));
  for (int64_t part = 2; part <= parts; ++part) {
    const std::string other = first.substr(0, first.size() - ending(1).size()) + ending(part);
    Json unused;
    files.add_file(other, [&](std::string_view bytes) { return parse_gguf(bytes, other, unused); });
  }
  return files;
}

}  // namespace tonic
