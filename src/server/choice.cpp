#include "server/choice.h"

#include <algorithm>

#include "text/utf8.h"

namespace tonic {
namespace {

int64_t characters_in(std::string_view text) {
  return std::ssize(text) - std::ranges::count_if(text, is_continuation_byte);
}

}  // namespace

Choice::Choice(const Completion& completion, int64_t index, const Tokenizer& tokenizer)
    : completion_(completion),
      prompt_(completion.prompt_of(index)),
      tokenizer_(tokenizer),
      delta_{.text = prompt_.echo},
      prompt_decoder_(tokenizer),
      unplaced_echo_(prompt_.echo),
      decoder_(tokenizer, {.skip_special = true, .continuation = completion.endpoint == Endpoint::text}),
      stop_filter_(completion.stops),
      offset_(characters_in(prompt_.echo)) {
  if (completion.settings.score_prompt) {
    prompt_tokens_to_come_ = std::ssize(prompt_.ids);
    echo_prompt_token({.id = prompt_.ids.front()}, false);
  }
}

void Choice::accept(Update update) {
  for (Token& token : update.tokens) {
    if (prompt_tokens_to_come_ > 0) {
      echo_prompt_token(std::move(token), true);
    } else {
      add_generated(std::move(token), update.finish == Finish::stop);
    }
  }
  if (update.finish != Finish::none) {
    delta_.text += stop_filter_.push(decoder_.finish());
    delta_.text += stop_filter_.finish();
  }
  delta_.finish = stop_filter_.stopped() ? Finish::stop : update.finish;
}

void Choice::echo_prompt_token(Token token, bool scored) {
  const std::string text = prompt_decoder_.push(token.id);
  const bool added_by_tokenizer = tokenizer_.is_special(token.id) && !unplaced_echo_.starts_with(text);
  const std::string_view covered = unplaced_echo_.substr(0, added_by_tokenizer ? 0 : text.size());
  delta_.tokens.push_back({std::move(token), prompt_offset_, scored});
  prompt_offset_ += characters_in(covered);
  unplaced_echo_.remove_prefix(covered.size());
  --prompt_tokens_to_come_;
}

void Choice::add_generated(Token token, bool ends_reply) {
  const std::string text = ends_reply ? "" : decoder_.push(token.id);
  delta_.text += stop_filter_.push(text);
  delta_.generated.push_back(token.id);
  if (completion_.logprobs) delta_.tokens.push_back({std::move(token), offset_});
  offset_ += characters_in(text);
}

}  // namespace tonic
