#pragma once

// `oneOf` is `anyOf` as long as nothing that we write for one option is valid under another.

#include <optional>
#include <span>
#include <utility>

#include "grammar/budget.h"
#include "grammar/constraints.h"

namespace tonic {

// Two options for which that is not plain, if there are any. `rules` holds what we write for each.
std::optional<std::pair<size_t, size_t>> find_overlap(std::span<const Constraints> options,
                                                      std::span<const Rule> rules, SchemaBudget& budget);

}  // namespace tonic
