// The input is a tokenizer.json, and also the text that it encodes.

#include <cstdlib>

#include "core/error.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) try {
  const std::string input(data, size);
  const tonic::Tokenizer tokenizer(tonic::Tokenizer::Files{{"tokenizer.json", input}});
  const std::string text = input + " e\u0301\u0323  日本 😀\n<s> 12";
  for (const auto& ids : {tokenizer.encode(text), tokenizer.encode_plain(text)}) {
    if (tonic::find_invalid_utf8(tokenizer.decode(ids)) != std::string::npos) std::abort();
    for (const int32_t id : ids) {
      if (id < 0 || id >= tokenizer.vocab_size()) std::abort();
    }
  }
  return 0;
} catch (const tonic::Error&) {
  return 0;
}
