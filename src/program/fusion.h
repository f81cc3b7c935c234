#pragma once

// The one place where fusion is decided. Models emit plain ops, and the backward pass and every rewrite work
// on those. This pass comes last, and changes no result.

#include <vector>

#include "ops/backend.h"
#include "program/program.h"

namespace tonic {

// The program's ops, with one of ops/fused.h in place of each run that the back end has a kernel for.
std::vector<Op> fuse(const Program& program, const Backend& backend);

}  // namespace tonic
