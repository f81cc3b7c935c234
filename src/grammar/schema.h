#pragma once

#include "core/json.h"
#include "grammar/rules.h"

namespace tonic {

// JSON texts that are valid under a JSON Schema. They are not all of the valid ones: properties come in the
// schema's order, for one. Throws an Error for a keyword that it cannot enforce, or if no value is valid.
Rule schema_rule(Rules& rules, const Json& schema);

}  // namespace tonic
