#pragma once

#include "train/objective/reward.h"

namespace tonic {

// Runs a command in the shell for as long as the result lives. It reads each Submission::json() as a line,
// and writes a number on a line for each. Replies reach it only through that pipe. It has failed if it owes
// an answer and gives none for `timeout_s`.
std::unique_ptr<Reward> start_reward_command(const std::string& command, double timeout_s);

}  // namespace tonic
