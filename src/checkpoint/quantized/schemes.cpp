#include "checkpoint/quantized/schemes.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "core/integer_codes.h"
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

// Of `bits` or `num_bits`, and of a `group_size` that is -1 for the whole row.
Encoding read_integers(ConfigReader& fields, std::string_view bits_key, const Encoding& usual) {
  fields.support_only(bits_key, "4, 8");
  const int64_t bits = fields.integer(bits_key, usual.codes == Encoding::Codes::int8 ? 8 : 4);
  const int64_t group_cols = fields.integer("group_size", usual.group_cols);
  if (group_cols < -1 || group_cols > ModelSpec::kMaxExtent) fields.reject("group_size", "a size, or -1");
  return integer_encoding(bits == 8 ? Encoding::Codes::int8 : Encoding::Codes::int4,
                          std::max<int64_t>(group_cols, 0));
}

// However a file scales its activations, Tonic takes their scales afresh, which cannot overflow.
Encoding read_config_group(ConfigReader& group) {
  ConfigReader weights = group.section("weights");
  group.support_only("output_activations", "null");
  weights.support_only("type", R"("float", "int")");
  if (weights.text("type", "float") == "int") {
    weights.support_only("strategy", R"("tensor", "channel", "group")");
    return read_integers(weights, "num_bits", {});
  }
  weights.support_only("num_bits", "4, 8");
  weights.support_only("symmetric", "true");
  if (weights.integer("num_bits", 8) == 4) {
    weights.support_only("group_size", "16");
    return kFp4;
  }
  ConfigReader activations = group.section("input_activations");
  activations.support_only("num_bits", "8");
  activations.support_only("type", R"("float")");
  activations.support_only("symmetric", "true");
  weights.support_only("strategy", R"("tensor", "channel", "block")");
  Encoding encoding = read_blocks(weights, "block_structure");
  encoding.fp8_activations = group.has("input_activations");
  return encoding;
}

Json scheme_fields(int bits, const char* type, const char* strategy, bool dynamic) {
  return {
      {"num_bits", bits}, {"type", type}, {"strategy", strategy}, {"symmetric", true}, {"dynamic", dynamic}};
}

Pattern name_starting(std::string_view pattern) { return Pattern(fmt::format("^(?:{})", pattern)); }

}  // namespace

QuantizationSchemes::QuantizationSchemes(ConfigReader quantization) {
  if (quantization.keys().empty()) return;
  quantization.support_only("quant_method",
                            R"("awq", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4")");
  const std::string method = quantization.text("quant_method");
  if (method == "compressed-tensors") {
    read_compressed_tensors(quantization);
  } else if (method == "gptq") {
    read_gptq(quantization);
  } else if (method == "awq") {
    read_awq(quantization);
  } else {
    quantization.support_only("quant_algo", R"("FP8", "NVFP4")");
    usual_ = read_blocks(quantization, "weight_block_size");
  }
}

void QuantizationSchemes::read_gptq(ConfigReader& quantization) {
  quantization.alias("checkpoint_format", "format");
  quantization.support_only("checkpoint_format", R"("gptq", "gptq_v2")");
  quantization.support_only("is_marlin_format", "false");
  quantization.support_only("rotation", "null");
  stores_zero_less_one_ = quantization.text("checkpoint_format", "gptq") == "gptq";
  usual_ = read_integers(quantization, "bits", kInt4);

  // A pattern after "-:" names modules that were left alone, which their tensors show too.
  ConfigReader exceptions = quantization.section("dynamic");
  for (const std::string& key : exceptions.keys()) {
    if (key.starts_with("-:")) continue;
    ConfigReader exception = exceptions.section(key);
    targeted_.emplace_back(name_starting(key.substr(key.starts_with("+:") ? 2 : 0)),
                           read_integers(exception, "bits", usual_));
  }
}

void QuantizationSchemes::read_awq(ConfigReader& quantization) {
  quantization.support_only("version", R"("gemm", "GEMM")");
  quantization.support_only("zero_point", "true");
  quantization.support_only("bits", "4");
  is_awq_ = true;
  usual_ = read_integers(quantization, "bits", kInt4);
}

// A `kv_cache_scheme` is advice to the server, whose cache --kv-cache-dtype decides.
void QuantizationSchemes::read_compressed_tensors(ConfigReader& quantization) {
  quantization.support_only("format",
                            R"("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", )"
                            R"("nvfp4-pack-quantized", "mixed-precision")");
  quantization.support_only("sparsity_config", "{}");
  quantization.support_only("transform_config", "{}");

  ConfigReader groups = quantization.section("config_groups");
  for (const std::string& name : groups.keys()) {
    ConfigReader group = groups.section(name);
    const Encoding encoding = read_config_group(group);

    // A target is a module's name, else a pattern for the start of one, else a class such as Linear.
    for (const std::string& target : group.texts("targets")) {
      if (target.starts_with("re:")) {
        targeted_.emplace_back(name_starting(target.substr(3)), encoding);
      } else if (target.find('.') != std::string::npos) {
        targeted_.emplace(targeted_.begin(), Pattern(fmt::format(R"(^\Q{}\E$)", target)), encoding);
      } else {
        usual_ = encoding;
      }
    }
  }
}

Encoding QuantizationSchemes::of(const std::string& module) const {
  const auto found =
      std::ranges::find_if(targeted_, [&](const auto& one) { return one.first.matches(module); });
  return found != targeted_.end() ? found->second : usual_;
}

Json quantization_fields(const Encoding& encoding, std::span<const std::string> ignored_modules) {
  const Json::array_t ignored(ignored_modules.begin(), ignored_modules.end());
  if (encoding == kFp8ByBlock) {
    return {{"quant_method", "fp8"},
            {"activation_scheme", "dynamic"},
            {"weight_block_size", {encoding.group_rows, encoding.group_cols}},
            {"modules_to_not_convert", ignored}};
  }
  Json group = {{"targets", Json::array({"Linear"})}};
  if (encoding.is_integer()) {
    group["weights"] = scheme_fields(format_of(encoding).bits(), "int", "group", /*dynamic=*/false);
    group["weights"]["group_size"] = encoding.group_cols;
  } else {
    group["weights"] = scheme_fields(8, "float", "channel", /*dynamic=*/false);
    group["input_activations"] = scheme_fields(8, "float", "token", /*dynamic=*/true);
  }
  return {{"quant_method", "compressed-tensors"},
          {"format", encoding.is_integer() ? "pack-quantized" : "float-quantized"},
          {"quantization_status", "compressed"},
          {"ignore", ignored},
          {"config_groups", {{"group_0", group}}}};
}

}  // namespace tonic
