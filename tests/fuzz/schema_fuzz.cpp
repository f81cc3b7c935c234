// Compiles a schema and writes a random reply under it, which must be JSON if it ends.

#include <cstdlib>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/random.h"
#include "grammar/matcher.h"

namespace tonic {
namespace {

constexpr int32_t kEnd = 256;

std::shared_ptr<const Vocabulary> single_bytes() {
  std::vector<std::string> tokens(kEnd + 1);
  for (int byte = 0; byte < kEnd; ++byte) tokens[byte] = static_cast<char>(byte);
  return std::make_shared<const Vocabulary>(tokens);
}

void write_reply(std::string_view schema) {
  constexpr size_t kLongestReply = 60;
  static const auto vocabulary = single_bytes();
  Matcher matcher(grammar_of_schema(vocabulary, parse_json(schema, "schema")), {kEnd});
  std::string reply;
  while (reply.size() < kLongestReply && !matcher.is_complete()) {
    const uint64_t first = Random(schema.size()).below(reply.size(), kEnd);
    int tried = 0;
    while (tried < kEnd && !matcher.accept((first + tried) % kEnd)) ++tried;
    if (tried == kEnd) return;
    reply += static_cast<char>(first + tried);
  }
  if (matcher.is_complete() && !Json::accept(reply)) std::abort();
}

}  // namespace
}  // namespace tonic

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) try {
  tonic::write_reply({data, size});
  return 0;
} catch (const tonic::Error&) {
  return 0;
}
