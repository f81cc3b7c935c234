#pragma once

// A GPU's kernels are checked the first time that a build of Tonic meets a card, driver and library version.
// The verdict is kept in the user's cache folder.

#include "check/checklist.h"

namespace tonic {

// Checks any device afresh, and keeps a GPU's verdict.
CheckReport check_device(Backend& backend);

// Has a new back end avoid the kernels that failed. If it has no verdict yet it is checked now, and standard
// error says so if it `announces`.
void apply_verdict(Backend& backend, bool announces);

// One line, with what follows from it.
std::string describe(const Finding& finding);

}  // namespace tonic
