// Models that also take images or sound. Tonic runs their text models, and carries their other tensors along.

#include <fmt/format.h>

#include "checkpoint/families/family.h"
#include "core/error.h"

namespace tonic {
namespace {

class Multimodal final : public Family {
 public:
  Multimodal(std::string_view name, std::string_view architecture, std::string_view text_name)
      : Family(name, architecture), text_name_(text_name) {}

  const Family& text_model() const override { return find_family(text_name_, name()); }

  ModelSpec read_spec(ConfigReader& config) const override { return text_model().read_spec(config); }

  std::vector<StoredPart> parts(const Parameter& parameter, const ModelSpec& spec) const override {
    std::vector<StoredPart> parts = text_model().parts(parameter, spec);
    for (StoredPart& part : parts) part.name = with_prefix(part.name, kAlone, kWithin);
    return parts;
  }

  // Older files have the text model, head and all, at the top.
  std::string usual_name(const std::string& stored) const override {
    return with_prefix(with_prefix(stored, "language_model.model.", kWithin), "language_model.lm_head.",
                       "lm_head.");
  }

  bool carries(const std::string& name, const ModelSpec& spec) const override {
    if (name.starts_with(kWithin)) return text_model().carries(with_prefix(name, kWithin, kAlone), spec);
    return !name.starts_with("lm_head.");
  }

 private:
  static std::string with_prefix(const std::string& name, std::string_view old, std::string_view prefix) {
    return name.starts_with(old) ? std::string(prefix) + name.substr(old.size()) : name;
  }

  static constexpr std::string_view kAlone = "model.";
  static constexpr std::string_view kWithin = "model.language_model.";

  std::string_view text_name_;
};

}  // namespace

std::vector<const Family*> multimodal_families() {
  static const Multimodal kFamilies[] = {
      {"qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text"},
      {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"},
      {"gemma3", "Gemma3ForConditionalGeneration", "gemma3_text"},
      {"gemma4", "Gemma4ForConditionalGeneration", "gemma4_text"},
      {"gemma4_unified", "Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"},
      {"mistral3", "Mistral3ForConditionalGeneration", "mistral"},
      {"mistral3", "Mistral3ForConditionalGeneration", "ministral3"}};
  std::vector<const Family*> all;
  for (const Family& family : kFamilies) all.push_back(&family);
  return all;
}

const Family& find_multimodal_family(std::string_view name, std::string_view text_name,
                                     std::string_view origin) {
  std::vector<std::string_view> names;
  for (const Family* family : multimodal_families()) {
    if (family->name() != name) continue;
    if (text_name == name || family->text_model().name() == text_name) return *family;
    names.push_back(family->text_model().name());
  }
  fail("{} is \"{}\", but the text model of a {} must be {}", origin, text_name, name,
       fmt::join(names, " or "));
}

}  // namespace tonic
