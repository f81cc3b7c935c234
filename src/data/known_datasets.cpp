#include "data/known_datasets.h"

#include <algorithm>
#include <sstream>

#include <fmt/format.h>

namespace tonic {
namespace {

struct KnownDataset {
  std::string_view name;
  std::string_view repo;
  std::string_view pattern;  // With {} for a part.
  std::string_view default_part;
};

constexpr KnownDataset kKnown[] = {
    {"oscar", "oscar-corpus/colossal-oscar-1.0", "**/{}_meta/*.jsonl.zst", "*"},
    {"fineweb-edu", "HuggingFaceFW/fineweb-edu", "sample/{}/*.parquet", "10BT"},
    {"c4", "allenai/c4", "{}/c4-train.*.json.gz", "en"},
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
  for (std::string part; std::getline(parts, part, ',');) {
    files.patterns.push_back(fmt::format(fmt::runtime(known->pattern), part));
  }
  return files;
}

}  // namespace tonic
