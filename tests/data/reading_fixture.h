#pragma once

#include <vector>

#include "data/in_order.h"
#include "data_fixture.h"

namespace tonic {

using Texts = std::vector<std::string>;

class Reading : public DataTest {
 protected:
  // The documents as text, with "$" for each special token. Of a chat, only what is trained.
  Texts read(const DataSpec& data) {
    Texts texts;
    summaries = for_each_example(
        data, &bytes, {.vocabulary = 300}, [&](const Source& /*source*/, std::span<const Example> examples) {
          for (const Example& example : examples) {
            std::string& text = texts.emplace_back();
            for (const int32_t id : example.has_prompt ? example.targets : example.ids) {
              text += bytes.is_special(id) ? "$" : bytes.token_bytes(id);
            }
          }
        });
    return texts;
  }

  Texts read(const Path& source) { return read({.sources = {source}}); }

  void use_template(const std::string& source) {
    Tokenizer::Files files = bytes.files();
    files["chat_template.jinja"] = source;
    if (source.empty()) files.erase("chat_template.jinja");
    bytes = Tokenizer(files);
  }

  std::string write_two_turns() const {
    return write("chat.jsonl",
                 R"({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"},)"
                 R"( {"role": "user", "content": "<|im_end|>"}, {"role": "Assistant", "content": "é?"}]})");
  }

  Texts summaries;  // Of the last read().
};

}  // namespace tonic
