#pragma once

#include <optional>
#include <string_view>

#include "train/objective/reward.h"

namespace tonic {

// What --reward names. A length is measured against `max_tokens`.
std::unique_ptr<Reward> built_in_reward(const std::string& spec, int64_t max_tokens);

// The spec, with a checksum in place of any file's path.
std::string public_reward_name(const std::string& spec);

// The number that the text spells between any white space.
std::optional<double> parse_finite(std::string_view text);

}  // namespace tonic
