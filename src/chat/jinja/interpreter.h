#pragma once

#include "chat/jinja/syntax.h"

namespace tonic::jinja {

// Runs a template within fixed limits on steps, depth and length. Throws a Refusal if the template raises an
// exception, and otherwise an Error that starts with "line N".
Text render(const Block& program, Variables variables);

}  // namespace tonic::jinja
