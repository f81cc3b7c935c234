#pragma once

// Reading adapters in peft's format: adapter_config.json and adapter_model.safetensors. Training and writing
// them is in trained_adapter.h.

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/peft/adapter_options.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/stored_part.h"
#include "core/thread_pool.h"
#include "spec/model_spec.h"

namespace tonic {

// The model that an adapter is for. Only an adapter that Tonic trained knows more than its name.
struct AdapterBase {
  std::string name;         // A folder, or a Hub id with any @REVISION.
  std::string fingerprint;  // Of the start of each tensor.
  std::string checksum;     // Of all their bytes. Version 1 of the record has none.

  // Tonic's record is a file apart, because peft warns of fields that it does not know.
  void write_record(const Path& folder) const;
};

// How peft names what it saves of a module.
namespace peft_names {

std::string factor(const StoredPart& part, char letter);  // 'A' or 'B'
std::string token_rows(const StoredPart& table);

// The base's own tensor. A `wrapper`, such as "base_layer.", holds it in a module that is adapted.
std::string whole(const StoredPart& part, std::string_view wrapper = "");
constexpr std::string_view kTokenWrapper = "token_adapter.base_layer.";

// A second copy of a module in `modules_to_save`, which peft writes but does not load.
bool is_spare(std::string_view tensor);

}  // namespace peft_names

// An adapter's folder, mapped into memory.
class Adapter {
 public:
  static constexpr const char* kWeightsFile = "adapter_model.safetensors";

  static bool is_in(const Path& folder);

  explicit Adapter(Path folder);

  const Path& folder() const { return folder_; }
  const AdapterOptions& options() const { return options_; }
  const AdapterBase& base() const { return base_; }
  const TensorFiles& files() const { return files_; }

  // Adds scale * left right to a matrix. With DoRA, each row is then given its magnitude.
  struct Pair {
    const StoredTensor* left;   // [rows, rank]
    const StoredTensor* right;  // [rank, cols]
    bool transposed;            // Both are stored so for an embedding.
    int64_t rank;
    double scale;
    const StoredTensor* magnitudes;

    void apply(const StoredPart& part, int64_t first_row, int64_t rows, float* values,
               ThreadPool& threads) const;
  };

  // Takes the place of some rows of a table.
  struct TokenRows {
    std::vector<int32_t> ids;
    const StoredTensor* values;

    void apply(int64_t cols, int64_t first_row, int64_t rows, float* table) const;
  };

  // What the adapter does to one of the base's tensors, in this order.
  struct Change {
    std::string replacement;  // The name of its own tensor in place of the base's, or empty.
    std::optional<Pair> pair;
    std::optional<TokenRows> tokens;
  };

  // For any tensor but the embedding and the head.
  Change change_of(const StoredPart& part) const;

  // An adapter may resize those two, and a tied pair stays tied only if it changes both alike.
  struct Tables {
    Change embedding;
    Change head;
    int64_t vocabulary;
    bool tied;
  };

  Tables tables(StoredPart embedding, StoredPart head, const ModelSpec& base) const;

 private:
  const StoredTensor* find(const std::string& name) const;
  std::string replacement_of(const StoredPart& part) const;
  std::optional<Pair> pair_of(const StoredPart& part) const;
  std::optional<TokenRows> tokens_of(const StoredPart& table, std::vector<int32_t> ids) const;
  bool changes_alike(const Change& embedding, const Change& head) const;

  Path folder_;
  AdapterOptions options_;
  TensorFiles files_;
  AdapterBase base_;
};

}  // namespace tonic
