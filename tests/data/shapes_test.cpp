// What a record's fields mean. tests/e2e/data/test_shapes.py compares the tokens with TRL's.

#include "reading_fixture.h"

namespace tonic {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Shapes : public Reading {
 protected:
  // The record's one document, with brackets around what is trained.
  std::string marked(const std::string& record, DataSpec data = {}) {
    data.sources = {write("record.jsonl", record)};
    std::string text;
    summaries = for_each_example(
        data, &bytes, {.vocabulary = 300}, [&](const Source&, std::span<const Example> examples) {
          const std::vector<int> trained = examples[0].trained_flags();
          for (size_t at = 0; at < trained.size(); ++at) {
            if (at > 0 && trained[at] > trained[at - 1]) text += '[';
            const int32_t id = examples[0].ids[at];
            text += bytes.is_special(id) ? "$" : bytes.token_bytes(id);
            if (trained[at] == 1 && (at + 1 == trained.size() || trained[at + 1] == 0)) text += ']';
          }
        });
    return text;
  }
};

TEST_F(Shapes, EveryShapeOfAChatGivesTheSameTokens) {
  for (
      const char* record : {
          R"({"messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}, {"role": "assistant", "content": "42"}]})",
          R"({"system": "S", "messages": [{"Role": "User", "Content": "Q", "name": null}, {"role": "assistant", "content": 42}]})",
          R"({"system": "S", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "42"}]})",
          R"({"system": "S", "messages": "[{\"role\": \"user\", \"content\": \"Q\"}, {\"role\": \"assistant\", \"content\": \"42\"}]"})",
          R"({"system": "S", "messages": "[{'content': 'Q', 'role': 'user'}\n {'content': \"42\", 'role': 'assistant'}]"})",
          R"([{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}, {"role": "assistant", "content": "42"}])",
          R"({"system": "S", "instruction": "Q", "input": "", "output": "42", "text": "Q 42"})",
          R"({"system_prompt": "S", "Question": "Q", "Answer": 42})",
          R"({"system": "S", "prompt": "Q", "response": "42"})",
          R"({"system": "S", "conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "42"}})",
          R"({"system": "S", "problem": "Q", "answer": "7", "solution": "42"})",
          R"({"system": "S", "prompt": [{"role": "user", "content": "Q"}], "completion": [{"role": "assistant", "content": "42"}]})",
      }) {
    EXPECT_EQ(marked(record), "$system\nS$\n$user\nQ$\n$assistant\n[42$]\n") << record;
  }
  EXPECT_EQ(marked(R"({"instruction": "Q", "context": "C", "response": "A", "history": [["q", "a"]]})"),
            "$user\nq$\n$assistant\n[a$]\n$user\nQ\n\nC$\n$assistant\n[A$]\n");
}

TEST_F(Shapes, TwoPlainStringsAreJoinedAsTheyAre) {
  EXPECT_EQ(marked(R"({"prompt": "2+2=", "completion": " 4"})"), "2+2=[ 4$]");
  EXPECT_EQ(marked(R"({"q": "2+2=", "a": 4})", {.columns = {"prompt=q", "completion=A"}}), "2+2=[4$]");
}

TEST_F(Shapes, OnlyWhatIsMarkedAsGoodIsTrained) {
  const std::string turns = R"([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"})";
  const std::string more = R"(, {"role": "user", "content": "R"}, {"role": "assistant", "content": "B")";
  EXPECT_EQ(marked(R"({"messages": )" + turns + more + R"(, "train": false}]})"),
            "$user\nQ$\n$assistant\n[A$]\n$user\nR$\n$assistant\nB$\n");
  EXPECT_EQ(marked(R"({"completion": [{"role": "assistant", "content": "B"}], "prompt": )" + turns +
                   R"(, {"role": "user", "content": "R"}]})"),
            "$user\nQ$\n$assistant\nA$\n$user\nR$\n$assistant\n[B$]\n");
  for (const std::string& record : {R"({"label": false, "messages": )" + turns + "]}",
                                    std::string(R"({"label": "FALSE", "prompt": "Q", "completion": "A"})"),
                                    std::string(R"({"instruction": "Q", "output": ""})")}) {
    EXPECT_EQ(marked(record).find('['), std::string::npos) << record;
    EXPECT_THAT(summaries[0], HasSubstr("with no answer to train"));
  }
}

TEST_F(Shapes, MasksAndLabelsSayWhatIsTrainedOfIds) {
  const std::string ids = R"({"input_ids": [97, 98, 99, 100], )";
  EXPECT_EQ(marked(ids + R"("labels": [-100, -100, 99, 100]})"), "ab[cd]");
  EXPECT_EQ(marked(ids + R"("labels": [-100, 99, 100, -100]})"), "ab[cd]") << "shifted already";
  EXPECT_EQ(marked(ids + R"("completion_mask": [0, 0, 1, 1], "assistant_masks": "[1 1 1 0]"})"), "ab[c]d");
  EXPECT_EQ(marked(ids + R"("attention_mask": [0, 1, 1, 0], "labels": 3})"), "b[c]");
  EXPECT_THAT(summaries[0], HasSubstr(R"(fields left out: "labels")"));
  EXPECT_ERROR(marked(ids + R"("labels": [1, 2]})"), R"("labels" has 2 items, but "input_ids" has 4)");
}

TEST_F(Shapes, ATextIsMarkupOnlyIfATemplateHasWrittenIt) {
  const std::string chat = R"({"text": "<|im_start|>a<|im_end|>\n"})";
  EXPECT_EQ(marked(chat), "$[a$\n$]");
  EXPECT_EQ(marked(chat, {.special_tokens = SpecialTokens::plain}), "<[|im_start|>a<|im_end|>\n$]");
  EXPECT_EQ(marked(R"({"text": "ab<|endoftext|>"})"), "a[b$]");
  const std::string mention = R"({"text": "a<|im_end|>b"})";
  EXPECT_EQ(marked(mention), "a[<|im_end|>b$]");
  EXPECT_THAT(summaries[0], HasSubstr("--allow-special-tokens"));
  EXPECT_EQ(marked(mention, {.special_tokens = SpecialTokens::allowed}), "a[$b$]");
}

TEST_F(Shapes, FieldsThatAreNotReadAreNamed) {
  marked(R"({"text": "a", "summary": "b", "none": null})"
         "\n"
         R"({"text": "a", "label": 1})");
  EXPECT_THAT(
      summaries[0],
      ::testing::EndsWith(
          R"(read as text from "text"; 100% of the tokens trained; fields left out: "label", "summary")"));
  marked(R"({"messages": [{"role": "user", "content": "Q", "lang": "en"}]})");
  EXPECT_THAT(summaries[0], HasSubstr(R"(fields left out: "messages[].lang")"));
  EXPECT_ERROR(marked(R"({"messages": [{"role": "assistant", "text": "A"}]})"), R"(its "text" is not read)");
}

TEST_F(Shapes, AdviceOnAmbiguousFieldsGivesTheRightChat) {
  const std::tuple<const char*, const char*, Texts> kCases[] = {
      {R"({"q": "Q", "a": "A"})", "--columns question=q,answer=a", {"question=q", "answer=a"}},
      {R"({"prompt": "Q", "chosen": "A", "rejected": "B"})", "--columns answer=chosen", {"answer=chosen"}},
      {R"({"prompt": "Q", "chosen": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}], "rejected": "B"})",
       "--columns answer=chosen",
       {"answer=chosen"}},
      {R"({"question": "Q", "choices": [], "answer": "A"})", "--columns input=choices", {"input=choices"}},
  };
  for (const auto& [record, advice, columns] : kCases) {
    const std::string text = record;
    EXPECT_ERROR(marked(text), advice);
    EXPECT_EQ(marked(record, {.columns = columns}), "$user\nQ$\n$assistant\n[A$]\n") << record;
  }
  EXPECT_ERROR(marked(R"({"q": "Q", "a": "A"})", {.columns = {"question=q", "answer=b"}}),
               R"(--columns names "b")");
  EXPECT_ERROR(marked(R"({"q": "Q", "a": "A"})", {.columns = {"answer=a"}}),
               "both a question and its answer");
  EXPECT_ERROR(marked("", {.columns = {"q=question"}}), R"("q" is not a role)");
}

TEST_F(Shapes, NullsThatATableHasAddedToToolsAndCallsAreDropped) {
  use_template(
      "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function | tojson if "
      "m.tool_calls }}<|im_end|>{% endfor %}");
  const auto chat = [&](const std::string& more_properties, const std::string& more_arguments) {
    return marked(
        R"({"tools": [{"name": "moor", "parameters": {"properties": {"at": {"type": ["integer", "null"], "default": null})" +
        more_properties +
        R"(}}}], "messages": [{"role": "user", "content": "Q", "tool_calls": null}, {"role": "assistant", )"
        R"("tool_calls": [{"name": "moor", "arguments": {"at": null)" +
        more_arguments + "}}]}]}");
  };
  EXPECT_EQ(chat(R"(, "berth": null)", R"(, "berth": null)"), chat("", ""));
  EXPECT_THAT(chat("", ""), ::testing::AllOf(HasSubstr(R"("default": null)"), HasSubstr(R"({"at": null})")));
}

}  // namespace
}  // namespace tonic
