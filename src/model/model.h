#pragma once

#include <vector>

#include "model/cut.h"
#include "model/lora.h"
#include "model/sharding.h"
#include "ops/pool.h"
#include "spec/model_spec.h"
#include "spec/parameters.h"

namespace tonic {

struct ModelFormat {
  DType activations = DType::bf16;  // Also the dtype of every weight that is not quantized.
  bool fp8_projections = false;
  bool mxfp4_experts = false;  // Takes precedence for the projections of experts.

  // Training rewrites the weights each step, so they stay row-major. Otherwise the back end packs them.
  bool trainable = false;

  // The longest sequence that will be run; zero means the spec's context.
  int64_t context = 0;

  // Trains adapters in place of the weights.
  std::optional<LoraSpec> lora;

  // How several ranks divide the model: in training, and in serving as model/tensor_parallel.h says.
  Sharding sharding;
  Communicator* tensor_parallel = nullptr;
};

// As model/lora.h lays it out. The scale is a diagonal matrix, so that a product applies it.
struct LoraWeights {
  Tensor a;
  Tensor scale;
  Tensor b;
};

// As model/token_rows.h says.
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
  Tensor values;
  Tensor scales;     // f32 [rows, 1], when the values are FP8.
  Tensor exponents;  // When the values are MXFP4.
  std::optional<LoraWeights> lora;
  std::optional<TokenRows> tokens;

  // With a shard, `values` has no memory. It stands in for the weight until borrow_weights() has passed.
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

  // A role's gain or sinks, and its bias. Absent if the model has none.
  Tensor values(Role role, int layer = kNoLayer) const { return values_of(parameters_.find(role, layer)); }
  Tensor bias(Role role, int layer = kNoLayer) const {
    return values_of(parameters_.find(role, layer, true));
  }

  const std::vector<TrainedTensor>& trained() const { return trained_; }
  const Tensor& values(const TrainedTensor& tensor) const;

  // The rows of a trained() tensor that this rank updates, and their values. Those are absent if there are
  // none.
  const RowShare& share(int trained) const { return shares_[trained]; }
  Tensor owned_values(int trained) const;

  const Tensor& rotary_table(int layer) const { return rotary_tables_[layer]; }

  // The weights start as zeros.
  void allocate();

  // Sets some rows of a parameter from host memory, converting or quantizing them as the format requires.
  // FP8 values come with one scale a row. A rank keeps only its own part of them.
  void load_rows(int parameter, int64_t first_row, int64_t rows, const void* values, DType dtype,
                 const float* scales = nullptr);

  // The same from MXFP4, laid out as core/mxfp4.h says.
  void load_mxfp4_rows(int parameter, int64_t first_row, int64_t rows, const uint8_t* codes,
                       const uint8_t* exponents);

  // Sets every parameter to its initial value.
  void randomize(uint64_t seed);

 private:
  Weight declare(const Parameter& parameter, const Cut& cut);
  void declare_shards();
  std::optional<LoraWeights> declare_lora(const Parameter& parameter);
  std::optional<TokenRows> declare_tokens(const Parameter& parameter);
  void upload_adapter_constants(const Parameter& parameter, const Weight& weight);
  Tensor values_of(std::optional<int> parameter) const {
    return parameter ? weight(*parameter).values : Tensor{};
  }

  Backend& backend_;
  ModelSpec spec_;
  ModelFormat format_;
  ParameterTable parameters_;
  std::vector<TrainedTensor> trained_;
  std::vector<RowShare> shares_;
  Pool pool_;
  std::vector<Weight> weights_;
  std::vector<Cut> cuts_;              // For each parameter.
  std::vector<Tensor> rotary_tables_;  // For each layer. Layers that rotate alike share one.
};

}  // namespace tonic
