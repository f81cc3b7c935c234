#pragma once

#include <string>
#include <string_view>

namespace tonic {

// A table's cell holds a list or an object as text: JSON, or else whatever Python or NumPy printed, as pandas
// and `datasets` write CSV. This turns any of them into JSON. It throws for some text that is none of them,
// and leaves the rest for the parser of JSON to refuse.
std::string python_to_json(std::string_view literal);

}  // namespace tonic
