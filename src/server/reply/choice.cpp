#include "server/reply/choice.h"

#include <algorithm>

#include "text/utf8.h"

namespace tonic {

int64_t characters_in(std::string_view text) {
  return std::ssize(text) - std::ranges::count_if(text, is_continuation_byte);
}

Choice::Choice(const Completion& completion, int64_t index, const Tokenizer& tokenizer)
    : completion_(completion),
      tokenizer_(tokenizer),
      delta_{.message = {.content = completion.prompt_of(index).echo}},
      decoder_(tokenizer, {.skip_special = completion.skip_special,
                           .continuation = !completion.form || completion.form->continues}),
      parser_(completion.form ? make_parser(*completion.form) : nullptr),
      stop_filter_(completion.stops, completion.keep_stop),
      offset_(characters_in(delta_.message.content)) {}

void Choice::accept(Update update) {
  std::string& content = delta_.message.content;
  const size_t filtered = content.size();
  for (Token& token : update.tokens) add_generated(std::move(token), update.finish == Finish::stop);

  const Finish finish = parser_ && parser_->over() ? Finish::stop : update.finish;
  if (finish != Finish::none) add_text(decoder_.finish());
  if (finish != Finish::none && parser_) parser_->finish(delta_.message);
  content.replace(filtered, std::string::npos, stop_filter_.push(std::string_view(content).substr(filtered)));
  if (finish != Finish::none) content += stop_filter_.finish();
  Outcome& outcome = delta_.outcome;
  outcome.stop = stop_filter_.match();
  outcome.finish = stop_filter_.stopped() ? Finish::stop : finish;
  outcome.has_called |= !delta_.message.calls.empty();
}

void Choice::add_generated(Token token, bool ends_reply) {
  const int32_t id = token.id;
  const size_t reasoned = delta_.message.reasoning.size();
  const bool is_markup = parser_ && tokenizer_.is_special(id) &&
                         parser_->push_special(tokenizer_.token_bytes(id), delta_.message);
  const std::string text = is_markup || (ends_reply && !completion_.keep_stop) ? "" : decoder_.push(id);
  add_text(text);
  ++tokens_;
  if (delta_.message.reasoning.size() > reasoned) delta_.outcome.reasoning_tokens = tokens_;
  delta_.generated.push_back(id);
  if (completion_.logprobs) delta_.tokens.push_back({std::move(token), offset_});
  offset_ += characters_in(text);
}

void Choice::add_text(std::string_view text) {
  if (parser_) return parser_->push(text, delta_.message);
  delta_.message.content += text;
}

}  // namespace tonic
