#pragma once

// The safetensors format: an 8-byte length, that much JSON describing the tensors, then all their bytes.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/watched_file.h"
#include "core/dtype.h"

namespace tonic {

// The element types that Tonic reads. Files may hold others, in tensors that nothing asks for.
enum class StoredType : uint8_t { f32, f16, bf16, fp8, u8, i8, i32, other };

// The type that holds the same bits in memory. It is for the floating-point types alone.
DType memory_type(StoredType type);

using Shape = std::vector<int64_t>;

struct BlockType;

struct StoredTensor {
  std::string origin;  // "folder/model.safetensors: tensor lm_head.weight", to begin an error with.
  StoredType type;
  Shape shape;
  std::string_view bytes;             // In the mapped file, and not necessarily aligned.
  const BlockType* blocks = nullptr;  // For a quantized tensor of a GGUF file, whose type is `other`.
  std::string type_name;              // As a safetensors file spells it.

  // Converts the elements from `first` on.
  void read(int64_t first, int64_t count, float* values) const;
};

// The tensors of one file or of several shards, mapped into memory. Every header is checked on opening.
class TensorFiles {
 public:
  using Tensors = std::map<std::string, StoredTensor>;

  TensorFiles() = default;
  explicit TensorFiles(const Path& file);

  // model.safetensors, or the shards that model.safetensors.index.json lists.
  static TensorFiles of_model(const Path& folder);

  // Maps a file of any format, in whose bytes parse() finds the tensors.
  void add_file(const Path& path, const std::function<Tensors(std::string_view bytes)>& parse);

  const Tensors& tensors() const { return tensors_; }

  // Bytes that last as long as the files do, for a tensor that is put together from others.
  std::string_view hold(std::string bytes);

  // The new ones must lie in the same files, or in what they hold.
  void replace_tensors(Tensors tensors) { tensors_ = std::move(tensors); }

  int64_t file_bytes() const;

  // Of each tensor's name, shape and bytes, so it does not depend on how they fall into shards.
  std::string checksum() const;

  // Throws if a file was written to since it was opened. Call it after reading a tensor's bytes.
  void require_unchanged() const;

  // Gives each tensor the name that rename(name) returns. Errors go on using the file's own.
  void rename(const std::function<std::string(const std::string&)>& rename);

  // These throw unless the tensor is there and in this shape, and holds floats or that type respectively.
  const StoredTensor& at(const std::string& name, const Shape& shape) const;
  const StoredTensor& typed_at(const std::string& name, const Shape& shape, StoredType type) const;

 private:
  const StoredTensor& shaped(const std::string& name, const Shape& shape) const;
  void add_safetensors(const Path& path);

  Path origin_;
  std::vector<std::shared_ptr<const WatchedFile>> files_;  // Copies of this object share them.
  std::vector<std::shared_ptr<const std::string>> held_;
  Tensors tensors_;
};

// Throws, saying how to convert it, if the file is named like a PyTorch pickle.
void refuse_pickle(const Path& file);

struct TensorEntry {
  std::string name;
  DType dtype;
  Shape shape;
  const StoredTensor* copy_of = nullptr;  // If so, it has that one's type, whatever it is.
};

// Writes a file from front to back, so that no tensor need be in memory whole.
class TensorWriter {
 public:
  TensorWriter(const Path& path, std::span<const TensorEntry> entries);

  // The next bytes of the tensors, in the order of the entries.
  void write(const void* data, int64_t bytes);
  void finish();

 private:
  OutputFile file_;
  int64_t bytes_left_ = 0;
};

}  // namespace tonic
