// Each template here has one habit of published ones. tests/e2e/data/test_chat_training.py has those
// themselves.

#include "chat/chat_encoder.h"

#include "chat/conversation.h"
#include "core/random.h"
#include "support/expect_error.h"
#include "text/bpe_trainer.h"

namespace tonic {
namespace {

using ::testing::ElementsAre;
using Lines = std::vector<std::string>;

// `said` is what it writes for each message `m`, and `opening` what it adds to the prompt.
std::string turns_of(const std::string& said, const std::string& opening = "") {
  return "{% for m in messages %}<|im_start|>{{ m.role }}:" + said +
         "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:" + opening +
         "{% endif %}";
}

const std::string kVerbatim = turns_of("{{ m.content }}");
const std::string kCutsReasoning = turns_of("{{ m.content.split('</think>')[-1] }}", "<think>{{ '\\n' }}");
const std::string kKeepsLastReasoning = turns_of(
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ "
    "m.content }}");
const std::string kNumbersTurns = turns_of("{{ loop.index if m.role == 'user' }}{{ m.content }}");
const std::string kMovesSystem = turns_of("{{ '!' if loop.last and m.role == 'user' }}{{ m.content }}");

class Chats {
 public:
  explicit Chats(const std::string& source, const Lines& vocabulary_text = {})
      : template_(with_source(train_bpe(vocabulary_text, 300), source)),
        encoder_(template_, false, std::tm{}) {}

  std::vector<ChatExample> encode(const Json& messages, int64_t most_tokens = 1 << 20) const {
    return encoder_.encode(read(messages), std::vector(messages.size(), true), most_tokens);
  }

  std::vector<int32_t> served_prompt(const Json& messages) const {
    return template_.apply(read(messages).messages).ids;
  }

  std::string text_of(const ChatExample& example, int64_t begin, int64_t end) const {
    return template_.tokenizer().decode(std::span(example.ids).subspan(begin, end - begin));
  }

  // Each example's answers, joined by bars.
  Lines answers(const Json& messages) const {
    Lines lines;
    for (const ChatExample& example : encode(messages)) {
      std::string& line = lines.emplace_back();
      for (const auto [begin, end] : example.answers)
        line += (line.empty() ? "" : "|") + text_of(example, begin, end);
    }
    return lines;
  }

 private:
  static ChatTemplate with_source(const Tokenizer& tokenizer, const std::string& source) {
    Tokenizer::Files files = tokenizer.files();
    files["chat_template.jinja"] = source;
    return ChatTemplate::of(Tokenizer(files)).value();
  }

  Conversation read(const Json& messages) const {
    const Json request = {{"messages", messages}};
    Parameters parameters(request);
    return read_conversation(parameters, encoder_.traits());
  }

  ChatTemplate template_;
  ChatEncoder encoder_;
};

Json asked(const std::string& text) { return {{"role", "user"}, {"content", text}}; }

Json answered(const std::string& text, const std::string& reasoning = "") {
  return {{"role", "assistant"}, {"content", text}, {"reasoning", reasoning}};
}

Json random_chat(Random random, int exchanges) {
  Json messages = Json::array();
  if (random.below(0, 2) == 0) messages.push_back({{"role", "system"}, {"content", "Be brief."}});
  for (int exchange = 0; exchange < exchanges; ++exchange) {
    const Random own = random.fork(exchange);
    const Lines words = {"yes", " yes", "\nno", "<|im_end|>", "é"};
    const bool is_result = exchange > 0 && own.below(0, 4) == 0;
    messages.push_back(
        {{"role", is_result ? "tool" : "user"}, {"content", words[own.below(1, words.size())]}});
    messages.push_back(answered(words[own.below(2, words.size())] + std::to_string(exchange) + ".",
                                own.below(3, 2) == 0 ? "Hm" : ""));
  }
  return messages;
}

TEST(ChatEncoder, EveryAnswerFollowsTheServersPrompt) {
  for (const std::string& source :
       {kVerbatim, kCutsReasoning, kKeepsLastReasoning, kNumbersTurns, kMovesSystem}) {
    const Chats chats(source, {":yes :yes :yes"});
    for (uint64_t seed = 0; seed < 20; ++seed) {
      const Json messages = random_chat(Random(seed), 1 + static_cast<int>(seed));
      auto next = messages.begin();
      for (const ChatExample& example : chats.encode(messages)) {
        for (const auto [begin, end] : example.answers) {
          next = std::find_if(next + 1, messages.end(),
                              [](const Json& message) { return message["role"] == "assistant"; });
          ASSERT_EQ(std::vector(example.ids.begin(), example.ids.begin() + begin),
                    chats.served_prompt(Json(messages.begin(), next)))
              << source << seed;
          const std::string said = next->at("content");  // Space after reasoning is only layout.
          ASSERT_THAT(
              chats.text_of(example, begin, end),
              ::testing::EndsWith(said.substr(source == kCutsReasoning ? said.find_first_not_of(" \n") : 0) +
                                  "<|im_end|>"));
        }
      }
      ASSERT_EQ(next + 1, messages.end());
    }
  }
}

TEST(ChatEncoder, AChatIsOneExampleUnlessItsTurnsAreRewritten) {
  const Json messages = {asked("a"), answered("A", "x"), asked("b"), answered("B", "y")};
  EXPECT_THAT(Chats(kVerbatim).answers(messages), ElementsAre("A<|im_end|>|B<|im_end|>"));
  EXPECT_TRUE(Chats(kVerbatim).encode(messages)[0].lacks_reasoning);
  EXPECT_THAT(Chats(kKeepsLastReasoning).answers(messages),
              ElementsAre("<think>x</think>A<|im_end|>", "<think>y</think>B<|im_end|>"));
}

TEST(ChatEncoder, ReasoningThatThePromptOpensIsWrittenAndClosed) {
  for (const std::string& source : {kCutsReasoning, turns_of("{{ m.content }}", "<think>{{ '\\n' }}")}) {
    const Chats chats(source);
    for (const Json& answer :
         {answered("A", "Hm"), answered("<think>\nHm\n</think>\n\nA"), answered("Hm\n</think>\n\nA")})
      EXPECT_THAT(chats.answers({asked("a"), answer}), ElementsAre("Hm\n</think>\n\nA<|im_end|>")) << answer;
    EXPECT_THAT(chats.answers({asked("a"), answered("A")}), ElementsAre("\n</think>\n\nA<|im_end|>"));
  }
}

TEST(ChatEncoder, ReasoningThatThePromptRulesOutIsLeftOutAndFlagged) {
  const Chats chats(turns_of("{{ m.content }}", "<think></think>"));
  for (const Json& answer : {answered("A", "Hm"), answered("<think>Hm</think>A")}) {
    EXPECT_THAT(chats.answers({asked("a"), answer}), ElementsAre("A<|im_end|>"));
    EXPECT_TRUE(chats.encode({asked("a"), answer})[0].lacks_reasoning);
  }
}

TEST(ChatEncoder, ALongChatIsSplitAtTurnsAndLosesNoAnswer) {
  const Chats chats(kVerbatim);
  const Json messages = random_chat(Random(1), 3000);
  int64_t answers = 0;
  for (const ChatExample& example : chats.encode(messages, 300)) {
    ASSERT_LE(example.answers.back().end, 300);
    const std::string prompt = chats.text_of(example, 0, example.answers[0].begin);
    ASSERT_THAT(prompt, ::testing::HasSubstr("user:"));
    ASSERT_EQ(prompt.starts_with("<|im_start|>system"), messages[0]["role"] == "system");
    for (const auto [begin, end] : example.answers)
      ASSERT_THAT(chats.text_of(example, begin, end),
                  ::testing::EndsWith(std::to_string(answers++) + ".<|im_end|>"));
  }
  EXPECT_EQ(answers, 3000);
  EXPECT_EQ(chats.encode(messages).size(), 1);
}

}  // namespace
}  // namespace tonic
