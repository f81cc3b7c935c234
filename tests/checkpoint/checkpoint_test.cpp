#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include <nlohmann/json.hpp>

#include "checkpoint/presets.h"
#include "checkpoint/staged_folder.h"
#include "checkpoint/write_model.h"
#include "core/random.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"

namespace tonic {
namespace {

using ::testing::ElementsAre;

std::string safetensors(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

TensorFiles open_bytes(const ScratchFolder& folder, const std::string& bytes) {
  write_file(folder / "file.safetensors", bytes);
  return TensorFiles(folder / "file.safetensors");
}

TEST(Safetensors, WidensEveryKindOfHalf) {
  const ScratchFolder folder;
  const uint16_t halves[] = {0x3c00, 0xc100, 0x0001, 0x7bff, 0xfc00};
  const TensorFiles file =
      open_bytes(folder, safetensors(R"({"t":{"dtype":"F16","shape":[5],"data_offsets":[0,10]}})",
                                     {reinterpret_cast<const char*>(halves), sizeof(halves)}));
  std::vector<float> values(5);
  file.at("t", {5}).read(0, 5, values.data());
  EXPECT_THAT(values, ElementsAre(1, -2.5, 0x1p-24, 65504, -std::numeric_limits<float>::infinity()));
}

TEST(Safetensors, NamesWhatIsDamaged) {
  const auto tensor = [](std::string_view fields, size_t bytes) {
    return safetensors(fmt::format(R"({{"t":{{{}}}}})", fields), std::string(bytes, 'x'));
  };
  const std::pair<std::string, std::string> cases[] = {
      {"", "too short"},
      {"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"},
      {"<!DOCTYPE html>", "not a safetensors file"},
      {safetensors("{\"t\"", ""), "not valid JSON"},
      {safetensors("[]", ""), "not a JSON object"},
      {safetensors(R"({"t":3})", ""), "tensor t has no valid dtype"},
      {tensor(R"("dtype":"F32","shape":[-1],"data_offsets":[0,4])", 4), "tensor t has no valid shape"},
      {tensor(R"("dtype":"F32","shape":[1],"data_offsets":[4,0])", 4), "no valid data_offsets"},
      {tensor(R"("dtype":"F32","shape":[2],"data_offsets":[0,8])", 7), "tensor t runs past the end"},
      {tensor(R"("dtype":"F32","shape":[3],"data_offsets":[0,8])", 8), "do not match its shape [3]"},
      {tensor(R"("dtype":"F32","shape":[4611686018427387904],"data_offsets":[0,0])", 0), "do not match"},
      {tensor(R"("dtype":"F32","shape":[1],"data_offsets":[4,8])", 8), "tensor t does not start where"},
      {tensor(R"("dtype":"F32","shape":[1],"data_offsets":[0,4])", 9), "5 bytes after its last tensor"},
  };
  const ScratchFolder folder;
  for (const auto& damage : cases) {
    EXPECT_ERROR(open_bytes(folder, damage.first), damage.second);
    EXPECT_ERROR(open_bytes(folder, damage.first), "file.safetensors");
  }
}

TEST(Safetensors, RandomDamageIsRefusedOrStaysInBounds) {
  const std::string whole = safetensors(
      R"({"a":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]},"b":{"dtype":"F32","shape":[],"data_offsets":[12,16]}})",
      std::string(16, 'x'));
  const ScratchFolder folder;
  int refused = 0;
  for (uint64_t seed = 0; seed < 200; ++seed) {
    std::string damaged = whole;
    damaged[Random(seed).below(0, whole.size())] = "0123456789-,[]\"\xff"[Random(seed).below(1, 16)];
    try {
      const TensorFiles file = open_bytes(folder, damaged);
      size_t bytes = 0;
      for (const auto& [name, tensor] : file.tensors()) bytes += tensor.bytes.size();
      EXPECT_EQ(bytes, 16);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 100);
}

TEST(Safetensors, ShardsStayInTheirFolder) {
  const ScratchFolder folder;
  write_file(folder / "model.safetensors.index.json", R"({"weight_map": {"t": "../other.safetensors"}})");
  EXPECT_ERROR(TensorFiles::of_model(folder.path()),
               "the shard of tensor t must be a file in the same folder");
}

TEST(Presets, HaveTheirPublishedSizes) {
  const std::pair<const char*, const char*> sizes[] = {
      {"tiny", "2.6M"},    {"small", "123.6M"},  {"medium", "1.3B"},   {"large", "6.9B"},
      {"xlarge", "13.2B"}, {"llama-1b", "1.2B"}, {"llama-8b", "8.0B"}, {"gpt-oss-20b", "20.9B"}};
  for (const auto& [name, size] : sizes) {
    EXPECT_EQ(format_count(ParameterTable(preset_config(name, preset_family(name)).spec).count()), size);
  }
}

TEST(Presets, KeepMxfp4ExpertsWhereOverridesLeaveSomeThatFit) {
  const auto in_mxfp4 = [](std::string_view family, const Json& overrides) {
    const ModelConfig config = preset_config("gpt-oss-20b", find_family(family, "the test"), &overrides);
    return std::ranges::count_if(config.encodings, [](const auto& one) { return one.second == kMxfp4; });
  };
  EXPECT_EQ(in_mxfp4("gpt_oss", {{"num_hidden_layers", 2}}), 4);
  EXPECT_EQ(in_mxfp4("gpt_oss", {{"num_hidden_layers", 2}, {"intermediate_size", 100}}), 2);  // Gate and up.
  EXPECT_EQ(in_mxfp4("llama", Json::object()), 0);
}

class CheckpointTest : public ::testing::Test {
 protected:
  static ModelConfig config_of(std::string_view family) {
    Json overrides = {{"vocab_size", 11},
                      {"hidden_size", 6},
                      {"num_hidden_layers", 2},
                      {"num_attention_heads", 3},
                      {"tie_word_embeddings", false}};
    if (family != "gpt2")
      overrides.update({{"intermediate_size", 7}, {"num_key_value_heads", 1}, {"rope_theta", 500}});
    ModelConfig config = preset_config("tiny", find_family(family, "the test"), &overrides);
    config.eos_ids = {4, 9};
    return config;
  }

  static float weight_at(int parameter, int64_t element) { return Random(parameter).bell(element); }

  template <class Weight>
  void write(const ModelConfig& config, WeightFormat format, const Weight& weight) {
    const ParameterTable table(config.spec);
    write_model(folder_.path(), config, format, [&](int index, int64_t first, int64_t rows, float* values) {
      const int64_t cols = table[index].cols;
      for (int64_t i = 0; i < rows * cols; ++i) values[i] = weight(index, first * cols + i);
    });
  }

  ModelConfig read_with(std::string_view patch) {
    write(config_of("llama"), WeightFormat{DType::bf16}, weight_at);
    Json fields = read_json(folder_ / "config.json");
    fields.merge_patch(parse_json(patch, "the test"));
    write_json(folder_ / "config.json", fields);
    return Checkpoint(folder_.path()).config();
  }

  std::vector<float> read_parameter(int index) const {
    const Checkpoint checkpoint(folder_.path());
    const Parameter parameter = ParameterTable(checkpoint.config().spec)[index];
    std::vector<float> values(parameter.count());
    for (int64_t row = 0; row < parameter.rows; row += 4) {  // Blocks that straddle the segments.
      checkpoint.rows()(index, row, std::min<int64_t>(4, parameter.rows - row),
                        &values[row * parameter.cols]);
    }
    return values;
  }

  ScratchFolder folder_;
};

TEST_F(CheckpointTest, EveryFormatRoundTripsWithinItsPrecision) {
  const std::pair<WeightFormat, float> precisions[] = {{WeightFormat{DType::f32}, 0},
                                                       {WeightFormat{DType::bf16}, 0x1p-8F},
                                                       {WeightFormat{.projections = kFp8ByRow}, 0x1p-4F}};
  for (const char* family : {"llama", "mistral", "qwen2", "qwen3", "olmo", "olmo2", "olmo3", "gpt2",
                             "tiny_llama_v2", "mixtral", "qwen3_moe", "olmoe", "gpt_oss"}) {
    for (const auto& [format, precision] : precisions) {
      const ModelConfig config = config_of(family);
      write(config, format, weight_at);
      const Checkpoint checkpoint(folder_.path());
      EXPECT_EQ(checkpoint.config().spec, config.spec);
      EXPECT_EQ(checkpoint.config().eos_ids, config.eos_ids);
      const Encodings all = encode_projections(
          config.spec, [&, format = format](const Parameter&) { return format.projections; });
      EXPECT_EQ(checkpoint.config().encodings == all,
                format.projections.is_plain() || quantized_share(config, format) == 1);
      for (int index = 0; index < ParameterTable(config.spec).size(); ++index) {
        for (int64_t i = 0; const float value : read_parameter(index)) {
          const float expected = weight_at(index, i++);
          ASSERT_NEAR(value, expected, precision * std::max(std::abs(expected), 0x1p-12F));
        }
      }
    }
  }
}

TEST_F(CheckpointTest, TensorsAreAlignedWhateverTheShapes) {
  write(config_of("olmo2"), WeightFormat{.projections = kFp8ByRow}, weight_at);
  const TensorFiles file = TensorFiles::of_model(folder_.path());
  for (const auto& [name, tensor] : file.tensors()) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(tensor.bytes.data()) % size_of(memory_type(tensor.type)), 0)
        << name;
  }
}

TEST_F(CheckpointTest, ExtremeRowsQuantizeToFiniteValues) {
  const ModelConfig config = config_of("llama");
  write(config, WeightFormat{.projections = kFp8ByRow}, [](int /*parameter*/, int64_t element) {
    return element < 6 ? 0.0F : element < 12 ? 1e-30F : element == 12 ? 50000.0F : 0.01F;
  });
  const std::vector<float> values = read_parameter(ParameterTable(config.spec).index_of(Role::qkv, 0));
  EXPECT_TRUE(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }));
  EXPECT_EQ(values[0], 0);
  EXPECT_NEAR(values[6], 0, 1e-30);
  EXPECT_FLOAT_EQ(values[12], 50000);
}

TEST_F(CheckpointTest, NonFiniteWeightsAreRefusedByName) {
  const ModelConfig config = config_of("llama");
  const int gate_up = ParameterTable(config.spec).index_of(Role::gate_up, 1);
  const auto weight = [&](int parameter, int64_t element) {
    return parameter == gate_up && element == 8 * 6 + 2 ? std::numeric_limits<float>::infinity() : 1.0F;
  };
  for (const WeightFormat format : {WeightFormat{DType::bf16}, WeightFormat{.projections = kFp8ByRow}}) {
    EXPECT_ERROR(write(config, format, weight), "model.layers.1.mlp.up_proj.weight holds inf at element 8");
  }
}

TEST_F(CheckpointTest, ReadsBothSpellingsOfTheRotaryBase) {
  const auto theta = [&](std::string_view patch) {
    return read_with(patch).spec.layers[0].attention().rotary.theta;
  };
  EXPECT_EQ(theta(R"({"rope_theta": 7})"), 7);
  EXPECT_EQ(theta(R"({"rope_theta": null, "rope_parameters": {"rope_type": "default", "rope_theta": 8}})"),
            8);
  EXPECT_EQ(theta(R"({"rope_theta": null})"), 10000);
}

TEST_F(CheckpointTest, RefusesByNameWhatItWouldGetWrong) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"model_type": "mamba"})", "model_type is \"mamba\""},
      {R"({"rope_scaling": {"rope_type": "llama3", "factor": 8}})", "rope_scaling.low_freq_factor must be"},
      {R"({"rope_scaling": {"type": "dynamic"}})", "rope_scaling.rope_type is \"dynamic\""},
      {R"({"rope_scaling": {"type": "linear", "factor": 0}})", "config.json: the rotary scaling"},
      {R"({"rope_parameters": {"partial_rotary_factor": 0.5}})", "rope_parameters.partial_rotary_factor"},
      {R"({"rope_parameters": {"full_attention": {}}})", "rope_parameters.full_attention"},
      {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor is 0.5"},
      {R"({"attention_bias": true})", "no tensor model.layers.0.self_attn.q_proj.bias"},
      {R"({"mlp_bias": true})", "no tensor model.layers.0.mlp.gate_proj.bias"},
      {R"({"model_type": "qwen2", "layer_types": ["full_attention"]})", "an entry for each layer"},
      {R"({"model_type": "qwen2", "layer_types": ["full_attention", "linear"]})", "layer_types must be"},
      {R"({"model_type": "gpt2", "activation_function": "relu"})", "activation_function is \"relu\""},
      {R"({"model_type": "gpt_oss", "swiglu_limit": 5})", "swiglu_limit is 5"},
      {R"({"model_type": "olmoe", "num_experts": 4})", "experts for each token must be from 1 to 4"},
      {R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 1]}})",
       "weight_block_size"},
      {R"({"hidden_act": "gelu"})", "hidden_act is \"gelu\""},
      {R"({"sliding_window": 4})", "sliding_window is 4"},
      {R"({"clip_qkv": 8})", "clip_qkv is 8"},
      {R"({"quantization_config": {"quant_method": "hqq"}})", "quant_method is \"hqq\""},
      {R"({"quantization_config": {"quant_method": "compressed-tensors",
                                   "config_groups": {"g": {"weights": {"num_bits": 3}}}}})",
       "config_groups.g.weights.num_bits is 3"},
      {R"({"hidden_size": null})", "hidden_size must be a whole number from 1 to 16777216, but is missing"},
      {R"({"vocab_size": "11"})", "vocab_size must be a whole number"},
      {R"({"num_hidden_layers": 1000000000000})", "num_hidden_layers must be a whole number from 1 to 1024"},
      {R"({"rms_norm_eps": 0})", "config.json: the norm's epsilon"},
      {R"({"num_hidden_layers": 3})", "has no tensor model.layers.2.input_layernorm.weight"},
      {R"({"num_hidden_layers": 1})", "tensor model.layers.1.input_layernorm.weight has no place"},
      {R"({"intermediate_size": 8})",
       "gate_proj.weight has the shape [7, 6], but the configuration needs [8, 6]"},
  };
  for (const auto& refusal : cases) EXPECT_ERROR(read_with(refusal.first), refusal.second);
}

TEST(StagedFolder, AppearsOnlyOnCommit) {
  const ScratchFolder folder;
  {
    const StagedFolder abandoned(folder / "out");
    write_file(abandoned.path() / "file", "text");
  }
  EXPECT_TRUE(is_empty(folder.path()));

  StagedFolder staged(folder / "deep/out/");
  write_file(staged.path() / "file", "text");
  EXPECT_FALSE(exists(folder / "deep/out"));
  staged.commit();
  EXPECT_EQ(read_text(folder / "deep/out/file"), "text");
  EXPECT_ERROR(StagedFolder(folder / "deep/out"), "not an empty folder");
}

TEST(StagedFolder, ClearsWhatAKilledWriterLeftAndNothingElse) {
  const ScratchFolder folder;
  const Path abandoned = folder / ".out.partial-99999999";  // Past the largest process id.
  const Path under_way = folder / ".out.partial-1";
  const Path unrelated = folder / ".other.partial-99999999";
  for (const Path& path : {abandoned, under_way, unrelated}) create_folder(path / "inner");
  const StagedFolder staged(folder / "out");
  EXPECT_FALSE(exists(abandoned));
  EXPECT_TRUE(exists(under_way) && exists(unrelated));
}

TEST(StagedFolder, SparesFilesThatArriveMeanwhile) {
  const ScratchFolder folder;
  StagedFolder staged(folder / "out");
  create_folder(folder / "out");
  write_file(folder / "out/notes", "mine");
  EXPECT_ERROR(staged.commit(), "cannot write");
  EXPECT_EQ(read_text(folder / "out/notes"), "mine");
}

}  // namespace
}  // namespace tonic
