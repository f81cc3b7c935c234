#include "checkpoint/quantization_fields.h"

#include <nlohmann/json.hpp>

#include "spec/model_spec.h"

namespace tonic {
namespace {

std::optional<ScaleBlock> read_block(ConfigReader& fields, std::string_view key) {
  if (!fields.has(key)) return std::nullopt;
  const std::vector<int64_t> sizes = fields.integers(key);
  const auto is_extent = [](int64_t size) { return size >= 1 && size <= ModelSpec::kMaxExtent; };
  if (sizes.size() != 2 || !is_extent(sizes[0]) || !is_extent(sizes[1])) fields.reject(key, "two sizes");
  return ScaleBlock{sizes[0], sizes[1]};
}

void require_fp8(ConfigReader& scheme) {
  scheme.support_only("num_bits", "8");
  scheme.support_only("type", R"("float")");
  scheme.support_only("symmetric", "true");
}

// However a file scales its activations, Tonic scales them a token at a time, which cannot overflow.
std::optional<ScaleBlock> read_compressed_tensors(ConfigReader& quantization) {
  quantization.support_only("format", R"("float-quantized", "naive-quantized")");
  quantization.support_only("kv_cache_scheme", "null");
  quantization.support_only("sparsity_config", "{}");
  quantization.support_only("transform_config", "{}");

  std::optional<ScaleBlock> block;
  ConfigReader groups = quantization.section("config_groups");
  for (const std::string& name : groups.keys()) {
    ConfigReader group = groups.section(name);
    ConfigReader weights = group.section("weights");
    ConfigReader activations = group.section("input_activations");
    require_fp8(weights);
    require_fp8(activations);
    weights.support_only("strategy", R"("tensor", "channel", "block")");
    group.support_only("output_activations", "null");
    if (!block) block = read_block(weights, "block_structure");
  }
  return block;
}

Json fp8_scheme(const char* strategy, bool dynamic) {
  return {
      {"num_bits", 8}, {"type", "float"}, {"strategy", strategy}, {"symmetric", true}, {"dynamic", dynamic}};
}

}  // namespace

std::optional<ScaleBlock> read_quantization(ConfigReader quantization) {
  if (quantization.keys().empty()) return std::nullopt;
  quantization.support_only("quant_method", R"("compressed-tensors", "fp8", "mxfp4")");
  if (quantization.text("quant_method") == "compressed-tensors") return read_compressed_tensors(quantization);
  return read_block(quantization, "weight_block_size");
}

Json fp8_row_quantization(std::span<const std::string> ignored_modules) {
  const Json group = {{"targets", Json::array({"Linear"})},
                      {"weights", fp8_scheme("channel", false)},
                      {"input_activations", fp8_scheme("token", true)}};
  return {{"quant_method", "compressed-tensors"},
          {"format", "float-quantized"},
          {"quantization_status", "compressed"},
          {"ignore", Json::array_t(ignored_modules.begin(), ignored_modules.end())},
          {"config_groups", {{"group_0", group}}}};
}

Json fp8_block_quantization(std::span<const std::string> ignored_modules) {
  return {{"quant_method", "fp8"},
          {"activation_scheme", "dynamic"},
          {"weight_block_size", {kFp8Block.rows, kFp8Block.cols}},
          {"modules_to_not_convert", Json::array_t(ignored_modules.begin(), ignored_modules.end())}};
}

}  // namespace tonic
