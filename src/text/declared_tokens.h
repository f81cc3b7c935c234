#pragma once

#include <map>
#include <string>
#include <vector>

#include "text/added_tokens.h"
#include "text/field.h"
#include "text/tokenizer.h"

namespace tonic {

// An entry of "added_tokens" in tokenizer.json, or one of the same form elsewhere, without its id.
AddedToken read_added_token(const Field& field);

// What tokenizer_config.json, special_tokens_map.json and added_tokens.json add to tokenizer.json, as
// transformers reads them.
struct DeclaredTokens {
  // Errors name the files as if they lay in `folder`. `known` holds the added tokens of tokenizer.json.
  DeclaredTokens(const Tokenizer::Files& files, const Path& folder, const std::vector<AddedToken>& known);

  // The text of each token that has a name, such as "eos_token".
  std::map<std::string, std::string, std::less<>> named;

  // These have no ids. A token that the tokenizer has keeps its id and takes these flags, and the others take
  // the next free ids in this order. transformers does so whatever ids the files give.
  std::vector<AddedToken> added;
};

}  // namespace tonic
