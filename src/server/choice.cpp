#include "server/choice.h"

#include <algorithm>

#include "text/utf8.h"

namespace tonic {
namespace {

int64_t characters_in(std::string_view text) {
  return std::ssize(text) - std::ranges::count_if(text, is_continuation_byte);
}

// The engine reports as many alternatives as the prompt or the reply wants, whichever is more.
Token with_alternatives(Token token, size_t count) {
  token.alternatives.resize(std::min(token.alternatives.size(), count));
  return token;
}

}  // namespace

Choice::Choice(const Completion& completion, int64_t index, const Tokenizer& tokenizer)
    : completion_(completion),
      prompt_(completion.prompt_of(index)),
      tokenizer_(tokenizer),
      delta_{.message = {.content = prompt_.echo}},
      prompt_decoder_(tokenizer),
      unplaced_echo_(prompt_.echo),
      prompt_tokens_to_come_(completion.settings.score_prompt ? std::ssize(prompt_.ids) - 1 : 0),
      decoder_(tokenizer, {.skip_special = completion.skip_special,
                           .continuation = !completion.form || completion.form->continues}),
      parser_(completion.form ? make_parser(*completion.form) : nullptr),
      stop_filter_(completion.stops, completion.keep_stop),
      offset_(characters_in(prompt_.echo)) {
  if (completion.echo_logprobs) echo_prompt_token({.id = prompt_.ids.front()}, false);
}

void Choice::accept(Update update) {
  std::string& content = delta_.message.content;
  const size_t filtered = content.size();
  for (Token& token : update.tokens) {
    if (prompt_tokens_to_come_ > 0) {
      add_prompt_token(std::move(token));
    } else {
      add_generated(std::move(token), update.finish == Finish::stop);
    }
  }

  const Finish finish = parser_ && parser_->over() ? Finish::stop : update.finish;
  if (finish != Finish::none) add_text(decoder_.finish());
  if (finish != Finish::none && parser_) parser_->finish(delta_.message);
  content.replace(filtered, std::string::npos, stop_filter_.push(std::string_view(content).substr(filtered)));
  if (finish != Finish::none) content += stop_filter_.finish();
  delta_.finish = stop_filter_.stopped() ? Finish::stop : finish;
  delta_.has_called |= !delta_.message.calls.empty();
}

void Choice::add_prompt_token(Token token) {
  --prompt_tokens_to_come_;
  if (const auto count = completion_.prompt_alternatives)
    delta_.prompt_tokens.push_back(with_alternatives(token, *count));
  if (completion_.echo_logprobs) echo_prompt_token(std::move(token), true);
}

void Choice::echo_prompt_token(Token token, bool scored) {
  const std::string text = prompt_decoder_.push(token.id);
  const bool added_by_tokenizer = tokenizer_.is_special(token.id) && !unplaced_echo_.starts_with(text);
  const std::string_view covered = unplaced_echo_.substr(0, added_by_tokenizer ? 0 : text.size());
  delta_.tokens.push_back(
      {with_alternatives(std::move(token), completion_.alternatives), prompt_offset_, scored});
  prompt_offset_ += characters_in(covered);
  unplaced_echo_.remove_prefix(covered.size());
}

void Choice::add_generated(Token token, bool ends_reply) {
  const int32_t id = token.id;
  const bool is_markup = parser_ && tokenizer_.is_special(id) &&
                         parser_->push_special(tokenizer_.token_bytes(id), delta_.message);
  const std::string text = is_markup || (ends_reply && !completion_.keep_stop) ? "" : decoder_.push(id);
  add_text(text);
  delta_.generated.push_back(id);
  ++generated_tokens_;
  if (completion_.logprobs) {
    delta_.tokens.push_back({with_alternatives(std::move(token), completion_.alternatives), offset_});
  }
  offset_ += characters_in(text);
}

void Choice::add_text(std::string_view text) {
  if (parser_) return parser_->push(text, delta_.message);
  delta_.message.content += text;
}

}  // namespace tonic
