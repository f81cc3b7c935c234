#pragma once

#include "core/json.h"
#include "grammar/rules.h"
#include "grammar/strictness.h"

namespace tonic {

// JSON texts that are valid under a JSON Schema. They are not all of the valid ones: properties come in the
// schema's order, for one. If it is strict, throws an Error for a keyword that cannot be enforced, or if no
// value is valid. If it is loose, always gives a rule that matches something, however few steps are left.
Rule schema_rule(Rules& rules, const Json& schema, Strictness strictness = Strictness::strict);

}  // namespace tonic
