#include <algorithm>
#include <csignal>
#include <iostream>

#include <nlohmann/json.hpp>
#include <unistd.h>

#include "commands.h"
#include "core/error.h"
#include "core/files.h"

namespace tonic {
namespace {

volatile std::sig_atomic_t interrupted = 0;

// While it lives, Ctrl-C sets `interrupted` instead of ending the program.
class InterruptGuard {
 public:
  InterruptGuard() {
    interrupted = 0;
    previous_ = std::signal(SIGINT, [](int) { interrupted = 1; });
  }
  InterruptGuard(const InterruptGuard&) = delete;
  ~InterruptGuard() { std::signal(SIGINT, previous_); }

 private:
  void (*previous_)(int);
};

class ChatHistory {
 public:
  ChatHistory(ChatTemplate chat_template, const ChatCommandOptions& options)
      : template_(std::move(chat_template)), allow_special_(options.allow_special_tokens) {
    if (!options.system.empty()) add("system", options.system);
    first_turn_ = messages_.size();
  }

  void add(const char* role, const std::string& content) {
    messages_.push_back({{"role", role}, {"content", content}});
  }

  void reset() { messages_.erase(messages_.begin() + first_turn_, messages_.end()); }

  // Forgets the oldest exchanges until the prompt has at most `most_tokens`, or only the question is left.
  ChatPrompt prompt(int64_t most_tokens) {
    while (true) {
      ChatPrompt rendered = template_.apply(messages_, {.allow_special = allow_special_});
      if (std::ssize(rendered.ids) <= most_tokens || messages_.size() == first_turn_ + 1) return rendered;
      messages_.erase(messages_.begin() + first_turn_, messages_.begin() + first_turn_ + 2);
      fmt::print(stderr, "(The context is full, so the oldest exchange is forgotten.)\n");
    }
  }

 private:
  ChatTemplate template_;
  bool allow_special_;
  Json messages_ = Json::array();
  size_t first_turn_;
};

// The next line that is not blank. One that ends in a backslash goes on.
std::optional<std::string> read_turn(bool on_terminal) {
  std::string turn;
  while (true) {
    if (on_terminal) fmt::print(stderr, "{}", turn.empty() ? "\n> " : "  ");
    std::string line;
    if (!std::getline(std::cin, line)) return turn.empty() ? std::nullopt : std::optional(turn);
    if (line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());  // A file may be piped in.
    if (line.ends_with('\r')) line.pop_back();
    turn += line;
    if (line.ends_with('\\')) {
      turn.back() = '\n';
    } else if (turn.find_first_not_of(" \t\n") != std::string::npos) {
      return turn;
    } else {
      turn.clear();
    }
  }
}

void converse(const ChatCommandOptions& options, const ServedModel& model, const Sampling& defaults,
              Generator& generator) {
  const Limits& limits = generator.runner().limits();
  const bool on_terminal = isatty(STDIN_FILENO) != 0;
  if (on_terminal) {
    fmt::print(stderr,
               "Chatting with {}. Ctrl-C stops a reply, /reset starts afresh and Ctrl-D leaves.\n"
               "End a line with \\ to go on writing.\n",
               model.name);
  }

  ChatHistory conversation(*model.chat_template, options);
  while (const std::optional<std::string> turn = read_turn(on_terminal)) {
    if (*turn == "/reset") {
      conversation.reset();
      continue;
    }
    ChatHistory next = conversation;
    next.add("user", *turn);
    Completion completion{.endpoint = Endpoint::chat,
                          .settings = {.max_tokens = options.max_tokens,
                                       .sampling = options.sampling.over(defaults),
                                       .stop_tokens = model.eos_ids}};
    try {
      ChatPrompt prompt = next.prompt(limits.context - std::min(options.max_tokens, limits.context / 4));
      completion.form = ReplyForm{.markup = model.traits.markup,
                                  .reasoning = model.traits.markup.reasoning.after(prompt.text)};
      completion.prompts.push_back({std::move(prompt.ids)});
      check(completion.request_for(0), limits);
    } catch (const Error& error) {
      if (!on_terminal) throw;
      fmt::print(stderr, "({})\n", error.what());
      continue;
    }
    const InterruptGuard guard;
    const PrintedReply reply =
        print_reply(generator, completion, model.tokenizer, [] { return interrupted != 0; });
    if (reply.finish == Finish::length && interrupted == 0) {
      fmt::print(stderr, "(The reply has reached --max-tokens or the end of the context.)\n");
    }
    next.add("assistant", reply.content);
    conversation = std::move(next);
  }
  if (on_terminal) fmt::print(stderr, "\n");
}

}  // namespace

void run_chat(const ChatCommandOptions& options) {
  const ModelSource source = ModelSource::open(options.model);
  const Tokenizer tokenizer = source.tokenizer();
  const ServedModel model(source.name(), tokenizer, source.eos_ids(tokenizer));
  require(model.chat_template.has_value(), "{} has no chat template: use 'tonic generate'", options.model);
  const Sampling defaults = source.sampling_defaults(options.generation_config);
  Generator::run(source, {options.device, options.context, {.max_sequences = 1}, options.draft}, Ranks(),
                 [&](Generator& generator) { converse(options, model, defaults, generator); });
}

}  // namespace tonic
