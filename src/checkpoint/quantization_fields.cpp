#include "checkpoint/quantization_fields.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "spec/model_spec.h"

namespace tonic {
namespace {

Encoding read_blocks(ConfigReader& fields, std::string_view key) {
  if (!fields.has(key)) return kFp8ByRow;
  const std::vector<int64_t> sizes = fields.integers(key);
  const auto is_extent = [](int64_t size) { return size >= 1 && size <= ModelSpec::kMaxExtent; };
  if (sizes.size() != 2 || !is_extent(sizes[0]) || !is_extent(sizes[1])) fields.reject(key, "two sizes");
  return {Encoding::Codes::fp8, sizes[0], sizes[1], /*fp8_activations=*/true};
}

void require_fp8(ConfigReader& scheme) {
  scheme.support_only("num_bits", "8");
  scheme.support_only("type", R"("float")");
  scheme.support_only("symmetric", "true");
}

Json fp8_scheme(const char* strategy, bool dynamic) {
  return {
      {"num_bits", 8}, {"type", "float"}, {"strategy", strategy}, {"symmetric", true}, {"dynamic", dynamic}};
}

}  // namespace

Fp8Schemes::Fp8Schemes(ConfigReader quantization) {
  if (quantization.keys().empty()) return;
  quantization.support_only("quant_method", R"("compressed-tensors", "fp8", "mxfp4")");
  if (quantization.text("quant_method") == "compressed-tensors") {
    read_compressed_tensors(quantization);
  } else {
    usual_ = read_blocks(quantization, "weight_block_size");
  }
}

// However a file scales its activations, Tonic scales them a token at a time, which cannot overflow.
void Fp8Schemes::read_compressed_tensors(ConfigReader& quantization) {
  quantization.support_only("format", R"("float-quantized", "naive-quantized", "mixed-precision")");
  quantization.support_only("kv_cache_scheme", "null");
  quantization.support_only("sparsity_config", "{}");
  quantization.support_only("transform_config", "{}");

  ConfigReader groups = quantization.section("config_groups");
  for (const std::string& name : groups.keys()) {
    ConfigReader group = groups.section(name);
    ConfigReader weights = group.section("weights");
    ConfigReader activations = group.section("input_activations");
    require_fp8(weights);
    require_fp8(activations);
    weights.support_only("strategy", R"("tensor", "channel", "block")");
    group.support_only("output_activations", "null");
    Encoding encoding = read_blocks(weights, "block_structure");
    encoding.fp8_activations = group.has("input_activations");

    // A target is a module's name, else a pattern for the start of one, else a class such as Linear.
    for (const std::string& target : group.texts("targets")) {
      if (target.starts_with("re:")) {
        targeted_.emplace_back(Pattern(fmt::format("^(?:{})", target.substr(3))), encoding);
      } else if (target.find('.') != std::string::npos) {
        targeted_.emplace(targeted_.begin(), Pattern(fmt::format(R"(^\Q{}\E$)", target)), encoding);
      } else {
        usual_ = encoding;
      }
    }
  }
}

Encoding Fp8Schemes::of(const std::string& module) const {
  const auto found =
      std::ranges::find_if(targeted_, [&](const auto& one) { return one.first.matches(module); });
  return found != targeted_.end() ? found->second : usual_;
}

Json quantization_fields(const Encoding& encoding, std::span<const std::string> ignored_modules) {
  const Json::array_t ignored(ignored_modules.begin(), ignored_modules.end());
  if (encoding.is_grouped()) {
    return {{"quant_method", "fp8"},
            {"activation_scheme", "dynamic"},
            {"weight_block_size", {encoding.group_rows, encoding.group_cols}},
            {"modules_to_not_convert", ignored}};
  }
  const Json group = {{"targets", Json::array({"Linear"})},
                      {"weights", fp8_scheme("channel", false)},
                      {"input_activations", fp8_scheme("token", true)}};
  return {{"quant_method", "compressed-tensors"},
          {"format", "float-quantized"},
          {"quantization_status", "compressed"},
          {"ignore", ignored},
          {"config_groups", {{"group_0", group}}}};
}

}  // namespace tonic
