#include "checkpoint/families/rotary_fields.h"

#include <cmath>

#include <nlohmann/json.hpp>

#include "spec/model_spec.h"

namespace tonic {
namespace {

constexpr const char* kOriginalContext = "original_max_position_embeddings";

double read_original_context(ConfigReader& rope, int64_t context) {
  return static_cast<double>(rope.size(kOriginalContext, ModelSpec::kMaxExtent, context));
}

YarnScaling read_yarn(ConfigReader& rope, int64_t context) {
  YarnScaling yarn{.original_context = read_original_context(rope, context),
                   .low_turns = rope.number("beta_slow", 1),
                   .high_turns = rope.number("beta_fast", 32),
                   .truncate = rope.flag("truncate", true)};
  yarn.factor = rope.number("factor", static_cast<double>(context) / yarn.original_context);

  const auto optional = [&](const char* key) { return rope.has(key) ? rope.number(key) : 0; };
  const auto gain = [&](double slope) {
    return yarn.factor > 1 ? 1 + 0.1 * slope * std::log(yarn.factor) : 1;
  };
  const double above = optional("mscale");
  const double below = optional("mscale_all_dim");
  yarn.amplitude = above != 0 && below != 0 ? gain(above) / gain(below) : gain(1);
  if (rope.has("attention_factor")) yarn.amplitude = rope.number("attention_factor");
  return yarn;
}

// Leaves in the object's notes all but the base.
RotarySpec read_rope_object(ConfigReader& rope, double theta, int64_t context) {
  RotarySpec rotary{.theta = rope.number("rope_theta", theta)};
  rope.notes().erase("rope_theta");
  rope.support_only("partial_rotary_factor", "1");
  rope.alias("rope_type", "type");
  rope.support_only("rope_type", R"("default", "linear", "llama3", "yarn")");

  const std::string type = rope.text("rope_type", "default");
  if (type == "linear") rotary.scaling = LinearScaling{rope.number("factor")};
  if (type == "yarn") rotary.scaling = read_yarn(rope, context);
  if (type == "llama3") {
    rotary.scaling = Llama3Scaling{.factor = rope.number("factor"),
                                   .original_context = read_original_context(rope, context),
                                   .low_turns = rope.number("low_freq_factor"),
                                   .high_turns = rope.number("high_freq_factor")};
  }
  for (const std::string& key : rope.keys()) {
    if (!rope.was_read(key) && key != kOriginalContext && key != "finetuned") rope.support_only(key, "null");
  }
  return rotary;
}

// The object `rope_scaling`, if there is one, and otherwise `parameters`.
RotarySpec read_either_spelling(ConfigReader& config, ConfigReader& parameters, double theta,
                                int64_t context) {
  config.support_only("partial_rotary_factor", "1");
  config.support_only("rope_interleaved", "false");
  config.support_only(kOriginalContext, std::to_string(context));

  ConfigReader scaling = config.section("rope_scaling");
  ConfigReader& rope = scaling.keys().empty() ? parameters : scaling;
  const RotarySpec rotary = read_rope_object(rope, parameters.number("rope_theta", theta), context);
  config.notes()["rope_theta"] = rotary.theta;
  config.notes()["rope_scaling"] = rotary.scaling.index() == 0 ? Json() : rope.notes();
  return rotary;
}

}  // namespace

RotarySpec read_rotary(ConfigReader& config, double default_theta, int64_t context) {
  ConfigReader parameters = config.section("rope_parameters");
  return read_either_spelling(config, parameters, config.number("rope_theta", default_theta), context);
}

RotaryByLayerType read_rotary_by_layer_type(ConfigReader& config, double default_theta, int64_t context) {
  const double theta = config.number("rope_theta", default_theta);
  ConfigReader parameters = config.section("rope_parameters");
  ConfigReader full = parameters.section("full_attention");
  ConfigReader sliding = parameters.section("sliding_attention");
  for (const std::string& key : parameters.keys()) {
    if (!parameters.was_read(key)) parameters.support_only(key, "null");
  }
  const RotaryByLayerType rotary{.full = read_either_spelling(config, full, theta, context),
                                 .sliding = read_rope_object(sliding, theta, context)};

  // transformers 5 applies `rope_theta` to full layers alone, so sliding layers are given theirs.
  sliding.notes()["rope_theta"] = rotary.sliding.theta;
  config.notes()["rope_parameters"] = {{"sliding_attention", sliding.notes()}};
  Json& noted_full = config.notes()["rope_parameters"]["full_attention"];
  noted_full = {{"rope_type", "default"}, {"rope_theta", rotary.full.theta}};
  if (const Json scaling = config.notes().at("rope_scaling"); !scaling.is_null()) noted_full.update(scaling);
  return rotary;
}

}  // namespace tonic
