#pragma once

// What `tonic generate` is asked: its one prompt, or each of a file's.

#include <string>
#include <vector>

#include "generate.h"

namespace tonic {

class ModelSource;

struct Query {
  Completion completion;
  std::string shown;  // As JSON: the text, or the messages.
};

// Each has the prompt that the server would build. A record's own answer is left out. Throws for the first
// that the model cannot take, so no time is spent on the others.
std::vector<Query> read_queries(const GenerateOptions& options, const ModelSource& source,
                                const Tokenizer& tokenizer);

}  // namespace tonic
