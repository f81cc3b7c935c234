#pragma once

#include <map>
#include <string>
#include <vector>

#include "model/adapter/lora.h"
#include "model/cut.h"
#include "model/position_tables.h"
#include "model/sharding.h"
#include "ops/pool.h"
#include "spec/model_spec.h"
#include "spec/parameters.h"

namespace tonic {

// How each projection, embedding or head is stored, by its Parameter::name(). One that is not listed is
// plain.
using Encodings = std::map<std::string, Encoding>;

// Gives every projection the encoding that choose(parameter) returns.
Encodings encode_projections(const ModelSpec& spec, const std::function<Encoding(const Parameter&)>& choose);

// Whether it is an embedding or a head that may be in an integer encoding. GPT-2's is not, since it is
// rewritten as it loads.
bool is_encodable_table(const Parameter& parameter, const ModelSpec& spec);

struct ModelFormat {
  DType activations = DType::bf16;  // Also the dtype of every weight that is not quantized.
  Encodings encodings;              // A Model's own format has them as it has fitted them to its kernels.

  // Training rewrites the weights each step, so they stay row-major. Otherwise the back end packs them.
  bool trainable = false;

  // The longest sequence that will be run; zero means the spec's usual_context().
  int64_t context = 0;

  // Trains adapters in place of the weights.
  std::optional<LoraSpec> lora;

  // How several ranks divide the model: in training, and in serving as model/tensor_parallel.h says.
  Sharding sharding;
  Communicator* tensor_parallel = nullptr;

  // What the listed matrices are in, other than MXFP4 experts: "bf16", or for a mixture "bf16, fp8 and int4".
  std::string dtype_name() const;
};

// As model/adapter/lora.h lays it out. The scale is a diagonal matrix, so that a product applies it.
struct LoraWeights {
  Tensor a;
  Tensor scale;
  Tensor b;
};

// As model/adapter/token_rows.h says.
struct TokenRows {
  std::vector<int32_t> ids;
  Tensor values;    // A row for each of them.
  Tensor selector;  // [vocabulary, at least as many]
};

// What a rank keeps of a weight in ZeRO's last stage.
struct WeightShard {
  Tensor values;                // Absent if it owns no rows.
  std::vector<int64_t> bounds;  // As in Collective.
};

struct Weight {
  EncodedTensor values;
  std::optional<LoraWeights> lora;
  std::optional<TokenRows> tokens;

  // With a shard, `values` has no memory. It stands in for the weight until all_gather_weights() has passed.
  std::optional<WeightShard> shard;
};

// A decoder's weights on a device, in the form that its kernels read.
class Model {
 public:
  // Allocates nothing, so that the memory needed is known first.
  Model(Backend& backend, const ModelSpec& spec, const ModelFormat& format);

  Backend& backend() const { return backend_; }
  const ModelFormat& format() const { return format_; }

  // Under tensor parallelism the spec has this rank's heads and widths, while the table is the whole model's.
  const ModelSpec& spec() const { return spec_; }
  const ParameterTable& parameters() const { return parameters_; }
  int64_t bytes() const { return pool_.bytes(); }

  const Weight& weight(int parameter) const { return weights_[parameter]; }
  const Weight& weight(Role role, int layer = kNoLayer) const {
    return weight(parameters_.index_of(role, layer));
  }

  // A role's gain or coefficients, and its bias. Absent if the model has none.
  Tensor values(Role role, int layer = kNoLayer) const { return values_of(parameters_.find(role, layer)); }
  Tensor bias(Role role, int layer = kNoLayer) const {
    return values_of(parameters_.find(role, layer, true));
  }

  const std::vector<TrainedTensor>& trained() const { return trained_; }
  const Tensor& values(const TrainedTensor& tensor) const;

  // The rows of a trained() tensor that this rank updates, and their values, absent if there are none.
  const RowShare& share(int trained) const { return shares_[trained]; }
  Tensor owned_values(int trained) const;

  const Cut& cut(int parameter) const { return cuts_[parameter]; }
  const PositionTables& position_tables(int layer) const { return position_tables_[layer]; }

  // The weights start as zeros.
  void allocate();

  // Sets some rows of a parameter from host memory, converting or quantizing them as the format requires.
  // A rank keeps only its own part of them. An encoded parameter takes whole groups of rows.
  void load_rows(int parameter, int64_t first_row, int64_t rows, const void* values, DType dtype);

  // The same from rows that are in the parameter's own encoding already.
  void load_encoded_rows(int parameter, int64_t first_row, int64_t rows, const void* codes,
                         const void* scales);

  // Sets every parameter to its initial value.
  void randomize(uint64_t seed);

 private:
  Weight declare(const Parameter& parameter, const Cut& cut);
  void declare_shards();
  std::optional<LoraWeights> declare_lora(const Parameter& parameter);
  std::optional<TokenRows> declare_tokens(const Parameter& parameter);
  void upload_adapter_constants(const Parameter& parameter, const Weight& weight);
  Tensor values_of(std::optional<int> parameter) const {
    return parameter ? Tensor(weight(*parameter).values) : Tensor{};
  }

  Backend& backend_;
  ModelSpec spec_;
  ModelFormat format_;
  ParameterTable parameters_;
  std::vector<TrainedTensor> trained_;
  std::vector<RowShare> shares_;
  Pool pool_;
  std::vector<Weight> weights_;
  std::vector<Cut> cuts_;  // For each parameter.
  std::vector<PositionTables> position_tables_;
};

}  // namespace tonic
