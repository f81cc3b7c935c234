#include "engine/prefix_tree.h"

#include <algorithm>
#include <tuple>

namespace tonic {

std::strong_ordering PrefixTree::Key::operator<=>(const Key& other) const {
  if (parent != other.parent) return std::compare_three_way()(parent, other.parent);
  return std::tie(tokens, salt) <=> std::tie(other.tokens, other.salt);
}

PrefixTree::Prefix* PrefixTree::extend(Prefix* parent, std::span<const int32_t, kPageTokens> tokens,
                                       const std::string& salt) {
  Key key{.parent = parent, .salt = parent == nullptr ? salt : ""};
  std::ranges::copy(tokens, key.tokens.begin());
  const auto [found, is_new] = prefixes_.try_emplace(key);
  Prefix* const prefix = &found->second;
  if (is_new) {
    *prefix = {std::vector(groups_, kNoBlock), &found->first};
    if (parent != nullptr) hold(parent);
  }
  hold(prefix);
  return prefix;
}

void PrefixTree::release(Prefix* prefix) {
  while (prefix != nullptr && --prefix->holders == 0) {
    const Key key = *prefix->key;
    prefixes_.erase(key);
    prefix = key.parent;
  }
}

}  // namespace tonic
