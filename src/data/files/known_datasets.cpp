#include "data/files/known_datasets.h"

#include <algorithm>
#include <sstream>

namespace tonic {
namespace {

// C4's English variants have a folder each. mC4's languages share one, in which a file's name begins with
// c4-LANGUAGE.tfrecord, or with c4-LANGUAGE-validation.tfrecord.
std::string c4_pattern(const std::string& part) {
  if (part == "en" || part.starts_with("en.") || part == "realnewslike") return part + "/c4-train.*.json.gz";
  return "multilingual/c4-" + (part == "multilingual" ? "{??,???,*-Latn}" : part) + ".tfrecord-*.json.gz";
}

struct KnownDataset {
  std::string_view name;
  std::string_view repo;
  std::string (*pattern_of)(const std::string& part);
  std::string_view default_part;
};

constexpr KnownDataset kKnown[] = {
    {"oscar", "oscar-corpus/colossal-oscar-1.0",
     [](const std::string& language) { return "**/" + language + "_meta/*.jsonl.zst"; }, "*"},
    {"fineweb-edu", "HuggingFaceFW/fineweb-edu",
     [](const std::string& sample) { return "sample/" + sample + "/*.parquet"; }, "10BT"},
    {"c4", "allenai/c4", c4_pattern, "en"},
};

}  // namespace

std::optional<HubFiles> find_known_dataset(const std::string& source) {
  const size_t colon = std::min(source.find(':'), source.size());
  const size_t name_end = std::min(source.find('@'), colon);
  const auto* known = std::ranges::find(kKnown, source.substr(0, name_end), &KnownDataset::name);
  if (known == std::end(kKnown)) return std::nullopt;

  HubFiles files{.repo = std::string(known->repo) + source.substr(name_end, colon - name_end)};
  std::istringstream parts(colon + 1 < source.size() ? source.substr(colon + 1)
                                                     : std::string(known->default_part));
  for (std::string part; std::getline(parts, part, ',');) files.patterns.push_back(known->pattern_of(part));
  return files;
}

}  // namespace tonic
