#include "server/api/dispatcher.h"

#include <algorithm>
#include <new>

#include "core/sizes.h"
#include "grammar/grammar.h"
#include "server/dialect/api_error.h"

namespace tonic {

Dispatcher::Dispatcher(HttpServer& server, Runner& runner, const QueueLimits& limits, Metrics& metrics)
    : server_(server),
      limits_(limits),
      metrics_(metrics),
      grammars_(limits.grammar_bytes),
      engine_(runner, {.on_updates = std::bind_front(&Dispatcher::on_updates, this),
                       .on_restart = std::bind_front(&Dispatcher::on_restart, this),
                       .on_failure = std::bind_front(&Dispatcher::on_failure, this)}) {}

// What could never fit is the client's fault.
void Dispatcher::admit(const Completion& completion) {
  const int64_t choices = completion.choices();
  if (choices_ + choices > limits_.choices) {
    throw ApiError(choices > limits_.choices ? 400 : 503,
                   fmt::format("the queue holds {} of at most {} choices, and cannot take {} more", choices_,
                               limits_.choices, choices));
  }
  const int64_t bytes = Job::initial_bytes(completion);
  if (token_bytes_ + bytes > limits_.token_bytes) {
    throw ApiError(
        bytes > limits_.token_bytes ? 400 : 503,
        fmt::format("the queue holds {} of at most {} of tokens, and cannot take {} more",
                    format_bytes(token_bytes_), format_bytes(limits_.token_bytes), format_bytes(bytes)));
  }
  const std::shared_ptr<const Grammar>& grammar = completion.settings.grammar;
  if (grammar && !grammars_.admit(grammar, grammar->bytes()))
    throw ApiError(503, "the schemas of the requests in the queue take up too much memory");
}

void Dispatcher::start(JobSpec&& spec, const std::shared_ptr<const ServedModel>& model,
                       const Recipient& recipient) {
  admit(spec.completion);
  const GroupId id = std::exchange(next_id_, next_id_ + spec.completion.choices());
  const Job& added = jobs_.try_emplace(id, std::move(spec), model, recipient, metrics_).first->second;
  choices_ += added.unfinished_choices();
  token_bytes_ += added.held_bytes();
  attend(id, [&](Job& job) {
    recipient.reply->on_drained([this, id] { attend(id, &Job::on_drained); });
    recipient.reply->on_abandoned([this, id] { drop(id); });
    std::vector<Request> requests;
    requests.reserve(job.completion().choices());
    for (int64_t index = 0; index < job.completion().choices(); ++index)
      requests.push_back(job.completion().request_for(index));
    engine_.add(id, std::move(requests));
  });
}

void Dispatcher::on_updates() {
  server_.post([this] {
    for (Update& update : engine_.take_updates()) deliver(std::move(update));
    while (token_bytes_ > limits_.token_bytes) {
      const auto largest =
          std::ranges::max_element(jobs_, {}, [](const auto& entry) { return entry.second.held_bytes(); });
      fail(largest->first, std::make_exception_ptr(ApiError(
                               503, fmt::format("the replies under way hold more than {} of tokens, and this "
                                                "is the largest: stream it, or ask for less",
                                                format_bytes(limits_.token_bytes)))));
    }
  });
}

void Dispatcher::on_restart() {
  server_.post([this] {
    engine_.take_updates();
    while (!jobs_.empty()) fail(jobs_.begin()->first, std::make_exception_ptr(std::bad_alloc()));
  });
}

void Dispatcher::on_failure(std::exception_ptr failure) {
  server_.post([failure = std::move(failure)] {
    try {
      std::rethrow_exception(failure);
    } catch (const std::bad_alloc&) {  // Which the server would take for one connection's.
      tonic::fail("the engine has run out of memory");
    }
  });
}

void Dispatcher::deliver(Update update) {
  const auto after = jobs_.upper_bound(update.request);
  if (after == jobs_.begin()) return;
  const auto& [id, known] = *std::prev(after);
  const auto index = static_cast<int64_t>(update.request - id);
  if (index >= known.completion().choices() || known.has_finished(index)) return;
  if (update.failure) return fail(id, update.failure);

  const GroupId group = id;
  attend(group, [&](Job& job) {
    const bool engine_goes_on = update.finish == Finish::none;
    job.accept(index, std::move(update));
    if (engine_goes_on && job.has_finished(index)) engine_.cancel(group + index);  // As after a stop string.
  });
}

// Every change to a job passes through here, which keeps the totals and the engine up to date.
void Dispatcher::attend(GroupId id, const std::function<void(Job&)>& action) {
  Job& job = jobs_.at(id);
  const bool was_backed_up = job.is_backed_up();
  choices_ -= job.unfinished_choices();
  token_bytes_ -= job.held_bytes();
  std::exception_ptr failure;
  try {
    action(job);
    if (job.is_backed_up() != was_backed_up) engine_.pause(id, job.is_backed_up());
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  choices_ += job.unfinished_choices();
  token_bytes_ += job.held_bytes();
  if (job.is_over()) return drop(id);
  if (failure) fail(id, failure);
}

void Dispatcher::fail(GroupId id, const std::exception_ptr& failure) {
  jobs_.at(id).fail(failure);
  drop(id);
}

void Dispatcher::drop(GroupId id) {
  const Jobs::node_type entry = jobs_.extract(id);
  const Job& job = entry.mapped();
  choices_ -= job.unfinished_choices();
  token_bytes_ -= job.held_bytes();
  metrics_.cancelled_choices += job.unfinished_choices();
  if (job.unfinished_choices() > 0) engine_.cancel_group(id);
}

}  // namespace tonic
