#include "checkpoint/families/rotary_fields.h"

#include <cmath>
#include <utility>

#include <nlohmann/json.hpp>

#include "spec/model_spec.h"

namespace tonic {
namespace {

constexpr const char* kOriginalContext = "original_max_position_embeddings";
constexpr const char* kShare = "partial_rotary_factor";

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

LongScaling read_long_rope(ConfigReader& rope, int64_t original_context, int64_t context) {
  rope.support_only(kOriginalContext, std::to_string(original_context));
  const double factor =
      rope.has("factor") ? rope.number("factor") : static_cast<double>(context) / original_context;
  const double amplitude = factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(original_context)) : 1;
  return {rope.numbers("short_factor"), rope.numbers("long_factor"), original_context,
          rope.has("attention_factor") ? rope.number("attention_factor") : amplitude};
}

// Leaves in the object's notes all but the base and the share of a head. `usual` has their fallbacks.
RotarySpec read_rope_object(ConfigReader& rope, const RotaryDefaults& usual, int64_t original_context,
                            int64_t context) {
  RotarySpec rotary{.theta = rope.number("rope_theta", usual.theta)};
  if (usual.head_share) rotary.head_share = rope.number(kShare, usual.head_share);
  rope.notes().clear();
  rope.alias("rope_type", "type");
  rope.support_only("rope_type", usual.has_long_rope
                                     ? R"("default", "longrope", "su", "yarn")"
                                     : R"("default", "linear", "llama3", "yarn", "proportional")");

  const std::string type = rope.text("rope_type", "default");
  if (usual.has_long_rope && type != "default") {
    rotary.scaling = read_long_rope(rope, original_context, context);
    rope.notes().erase("rope_type");
    rope.notes()["type"] = "longrope";  // transformers 4 counts the object's keys.
  } else if (type == "linear") {
    rotary.scaling = LinearScaling{rope.number("factor")};
  } else if (type == "yarn") {
    rotary.scaling = read_yarn(rope, context);
  } else if (type == "llama3") {
    rotary.scaling = Llama3Scaling{.factor = rope.number("factor"),
                                   .original_context = read_original_context(rope, context),
                                   .low_turns = rope.number("low_freq_factor"),
                                   .high_turns = rope.number("high_freq_factor")};
  } else if (type == "proportional") {
    rotary.turning_share = rope.number(kShare, std::exchange(rotary.head_share, 1));
    if (rope.has("factor")) rotary.scaling = LinearScaling{rope.number("factor")};
  }
  if (!rope.was_read(kShare)) rope.support_only(kShare, "1");
  for (const std::string_view key : usual.other_keys) rope.keep(key);
  for (const std::string& key : rope.keys()) {
    if (!rope.was_read(key) && key != kOriginalContext && key != "finetuned") rope.support_only(key, "null");
  }
  return rotary;
}

// The object `rope_scaling`, if there is one, and otherwise `parameters`.
RotarySpec read_either_spelling(ConfigReader& config, ConfigReader& parameters, RotaryDefaults usual,
                                int64_t context) {
  config.support_only("rope_interleaved", "false");
  usual.theta = parameters.number("rope_theta", config.number("rope_theta", usual.theta));
  if (usual.head_share) {
    usual.head_share = parameters.number(kShare, config.number(kShare, usual.head_share));
  } else {
    config.support_only(kShare, "1");
  }
  if (!usual.has_long_rope) config.support_only(kOriginalContext, std::to_string(context));
  const int64_t original =
      usual.has_long_rope ? config.size(kOriginalContext, ModelSpec::kMaxExtent, 4096) : context;

  const bool has_neither = !config.has("rope_scaling") && !config.has("rope_parameters");
  const Json fallback = parse_json(usual.scaling, "the usual scaling");
  ConfigReader scaling = config.section("rope_scaling");
  ConfigReader usual_scaling(fallback, config.origin());
  ConfigReader& rope = has_neither ? usual_scaling : scaling.keys().empty() ? parameters : scaling;
  const RotarySpec rotary = read_rope_object(rope, usual, original, context);

  // A null would bring back the usual scaling.
  const bool says_nothing = fallback.empty() && rope.notes() == Json{{"rope_type", "default"}};
  config.notes()["rope_theta"] = rotary.theta;
  config.notes()["rope_scaling"] = says_nothing ? Json() : rope.notes();
  if (usual.head_share) config.notes()[kShare] = rotary.head_share;
  return rotary;
}

}  // namespace

RotarySpec read_rotary(ConfigReader& config, const RotaryDefaults& defaults, int64_t context) {
  ConfigReader parameters = config.section("rope_parameters");
  return read_either_spelling(config, parameters, defaults, context);
}

RotaryByLayerType read_rotary_by_layer_type(ConfigReader& config, const RotaryDefaults& full_defaults,
                                            double sliding_theta, int64_t context) {
  ConfigReader parameters = config.section("rope_parameters");
  ConfigReader full = parameters.section("full_attention");
  ConfigReader sliding = parameters.section("sliding_attention");
  for (const std::string& key : parameters.keys()) {
    if (!parameters.was_read(key)) parameters.support_only(key, "null");
  }
  const RotaryByLayerType rotary{.full = read_either_spelling(config, full, full_defaults, context),
                                 .sliding = read_rope_object(sliding, {sliding_theta}, context, context)};

  // transformers 5 applies `rope_theta` to full layers alone, so sliding layers are given theirs.
  sliding.notes()["rope_theta"] = rotary.sliding.theta;
  config.notes()["rope_parameters"] = {{"sliding_attention", sliding.notes()}};
  Json& noted_full = config.notes()["rope_parameters"]["full_attention"];
  noted_full = {{"rope_type", "default"}, {"rope_theta", rotary.full.theta}};
  if (const Json scaling = config.notes().at("rope_scaling"); !scaling.is_null()) noted_full.update(scaling);
  return rotary;
}

}  // namespace tonic
