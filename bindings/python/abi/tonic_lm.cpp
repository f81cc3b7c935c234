#include "tonic_lm.h"

#include <cfloat>
#include <mutex>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "chat/parameters.h"
#include "core/random.h"
#include "runtime/session.h"

struct tonic_lm_model {
  std::unique_ptr<tonic::Session> session;
  std::mutex turn;
};

namespace tonic {
namespace {

thread_local std::string last_error;
thread_local std::string last_result;

// Returns work(the request's members), or null if it throws. No exception may reach C.
template <class Work>
auto guarded(const char* request, const Work& work) noexcept -> decltype(work(std::declval<Parameters&>())) {
  try {
    require(request != nullptr, "the request is NULL");
    const Json json = parse_json(request, "the request");
    Parameters fields(json);
    return work(fields);
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";
  } catch (const std::exception& error) {
    last_error = error.what();
  }
  return nullptr;
}

const char* kept(const Json& result) { return (last_result = result.dump()).c_str(); }

const char* call(tonic_lm_model* model, const char* request, Json (*method)(Session&, Parameters&)) {
  return guarded(request, [&](Parameters& fields) {
    require(model != nullptr, "the model is closed");
    const std::scoped_lock lock(model->turn);
    return kept(method(*model->session, fields));
  });
}

TrainingSession& trainable(Session& session) {
  auto* training = dynamic_cast<TrainingSession*>(&session);
  require(training != nullptr, "the model was not opened for training");
  return *training;
}

std::vector<std::string> texts_in(Parameters& fields, std::string_view name) {
  std::vector<std::string> texts;
  for (const Json& item : fields.list(name)) {
    if (!item.is_string()) fields.refuse(name, "must be a list of strings");
    texts.push_back(item);
  }
  return texts;
}

// The session holds the ids to its own vocabulary.
TokenIds ids_in(Parameters& fields, std::string_view name) {
  return read_token_ids(fields.list(name), name, kMaxCount);
}

std::vector<TokenIds> sequences_in(Parameters& fields, std::string_view name) {
  std::vector<TokenIds> sequences;
  for (const Json& ids : fields.list(name)) {
    if (!ids.is_array()) fields.refuse(name, "must be lists of token ids");
    sequences.push_back(read_token_ids(ids.get_ref<const Json::array_t&>(), name, kMaxCount));
  }
  return sequences;
}

Json logprobs_of(const PerTarget<TargetScore>& scores) {
  Json lists = Json::array();
  for (const std::vector<TargetScore>& sequence : scores) {
    Json& list = lists.emplace_back(Json::array());
    for (const TargetScore& target : sequence) list.push_back(target.logprob);
  }
  return lists;
}

// What opening a model and training one have in common.
TrainOptions model_options(Parameters& fields) {
  TrainOptions options{.model = fields.text("model").value_or(""),
                       .device = {.device = fields.text("device").value_or("auto"),
                                  .dtype = fields.text("dtype").value_or("auto"),
                                  .threads = static_cast<int>(fields.integer("threads", 1, 1024).value_or(0)),
                                  .announces = false}};
  const std::string& dtype = options.device.dtype;
  if (dtype != "auto" && dtype != "f32" && dtype != "bf16" && !encoding_named(dtype))
    fields.refuse("dtype", "is none that Tonic knows");
  if (const Json* settings = fields.find("settings")) settings->get_to(options.settings);
  return options;
}

tonic_lm_model* open_model(Parameters& fields) {
  const TrainOptions options = model_options(fields);
  const int64_t seq_len = fields.integer("seq_len", 2, kMaxCount).value_or(0);
  const std::optional<Path> checkpoint = fields.text("checkpoint");
  fields.refuse_the_rest();
  const ModelSource source = ModelSource::open(options.model);
  if (fields.find("settings") != nullptr)
    return new tonic_lm_model{std::make_unique<TrainingSession>(source, options, seq_len, checkpoint)};
  return new tonic_lm_model{std::make_unique<FrozenSession>(source, options.device, seq_len)};
}

Json encode_request(Session& session, Parameters& fields) {
  if (const Json* chat = fields.find("chat")) return session.encode_chat(*chat);
  return session.text().tokenizer.encode_plain(fields.required_text("text"),
                                               fields.flag("add_special_tokens", true));
}

Json decode_request(Session& session, Parameters& fields) {
  return session.text().tokenizer.decode(ids_in(fields, "ids"),
                                         {.skip_special = fields.flag("skip_special_tokens")});
}

Json generate_request(Session& session, Parameters& fields) {
  const Random seeds(fields.integer("seed", 0, INT64_MAX).value_or(fresh_seed()));
  Request request{
      .max_tokens = fields.integer("max_tokens", 1, kMaxCount).value_or(kMaxCount),
      .sampling = {.temperature = static_cast<float>(fields.number("temperature", 0, FLT_MAX).value_or(1)),
                   .top_p = static_cast<float>(fields.number("top_p", 0, 1).value_or(1)),
                   .top_k = static_cast<int32_t>(fields.integer("top_k", 0, kMaxCount).value_or(0))},
      .stop_tokens =
          fields.find("stop_ids") != nullptr ? ids_in(fields, "stop_ids") : session.text().eos_ids};
  std::vector<Request> requests;
  for (TokenIds& prompt : sequences_in(fields, "prompts")) {
    request.prompt = std::move(prompt);
    request.sampling.seed = seeds.bits(requests.size());
    requests.push_back(request);
  }
  Json replies = Json::array();
  for (const Rollout& rollout : session.generate(std::move(requests))) {
    replies.push_back({{"ids", TokenIds(rollout.reply().begin(), rollout.reply().end())},
                       {"logprobs", rollout.logprobs},
                       {"text", rollout.text(session.text().tokenizer)},
                       {"truncated", rollout.is_truncated}});
  }
  return replies;
}

Json score_request(Session& session, Parameters& fields) {
  return logprobs_of(session.score(sequences_in(fields, "sequences")));
}

Json accumulate_request(Session& session, Parameters& fields) {
  PerTarget<float> weights;
  for (const Json& list : fields.list("weights")) list.get_to(weights.emplace_back());
  return logprobs_of(trainable(session).accumulate(sequences_in(fields, "sequences"), weights));
}

Json step_request(Session& session, Parameters& fields) {
  return trainable(session).step(fields.number("lr", 0, 100));
}

Json save_request(Session& session, Parameters& fields) {
  trainable(session).save(fields.required_text("folder"));
  return nullptr;
}

class CallersStops final : public StopRequests {
 public:
  explicit CallersStops(const tonic_lm_callbacks& callbacks) : callbacks_(callbacks) {}

  void start_listening() override {}
  int received() const override {
    return callbacks_.should_stop != nullptr ? callbacks_.should_stop(callbacks_.context) : 0;
  }

 private:
  tonic_lm_callbacks callbacks_;
};

RewardFunction callers_reward(const tonic_lm_callbacks& callbacks, int function) {
  require(callbacks.reward != nullptr, "reward functions need a callback");
  return [=](std::span<const std::string> replies) {
    std::vector<double> values(replies.size());
    const std::string array = fmt::format("[{}]", fmt::join(replies, ","));
    require(callbacks.reward(callbacks.context, function, array.c_str(), values.data()) == 0,
            "a reward function failed");
    return values;
  };
}

Json train_request(Parameters& fields, const tonic_lm_callbacks& callbacks) {
  TrainOptions options = model_options(fields);
  for (const auto& [name, text] : {std::pair{"config", &options.config},
                                   {"teacher", &options.teacher},
                                   {"chat_template", &options.chat_template},
                                   {"chat_template_kwargs", &options.data.template_variables},
                                   {"output_dir", &options.output_dir}})
    *text = fields.text(name).value_or("");
  for (const auto& [name, list] : {std::pair{"data", &options.data.sources},
                                   {"eval_data", &options.data.eval_sources},
                                   {"columns", &options.data.columns},
                                   {"reward", &options.rewards.built_in},
                                   {"reward_command", &options.rewards.commands}})
    *list = texts_in(fields, name);
  const int64_t functions = fields.integer("reward_functions", 0, 1024).value_or(0);
  for (int function = 0; function < functions; ++function)
    options.rewards.functions.push_back(callers_reward(callbacks, function));
  fields.refuse_the_rest();

  CallersStops stops(callbacks);
  const TrainingOutcome outcome = *train(options, Ranks(), stops);
  Json result = {{"steps", outcome.state.step}, {"stopped", outcome.stop_signal != 0}};
  if (outcome.state.held_out_loss) result["held_out_loss"] = *outcome.state.held_out_loss;
  if (outcome.state.held_out_reward) result["held_out_reward"] = *outcome.state.held_out_reward;
  return result;
}

}  // namespace
}  // namespace tonic

int tonic_lm_abi_version() { return TONIC_LM_ABI_VERSION; }
const char* tonic_lm_last_error() { return tonic::last_error.c_str(); }

tonic_lm_model* tonic_lm_open(const char* options) { return tonic::guarded(options, tonic::open_model); }
void tonic_lm_close(tonic_lm_model* model) { delete model; }

const char* tonic_lm_encode(tonic_lm_model* model, const char* request) {
  return tonic::call(model, request, tonic::encode_request);
}

const char* tonic_lm_decode(tonic_lm_model* model, const char* request) {
  return tonic::call(model, request, tonic::decode_request);
}

const char* tonic_lm_generate(tonic_lm_model* model, const char* request) {
  return tonic::call(model, request, tonic::generate_request);
}

const char* tonic_lm_score(tonic_lm_model* model, const char* request) {
  return tonic::call(model, request, tonic::score_request);
}

const char* tonic_lm_accumulate(tonic_lm_model* model, const char* request) {
  return tonic::call(model, request, tonic::accumulate_request);
}

const char* tonic_lm_step(tonic_lm_model* model, const char* request) {
  return tonic::call(model, request, tonic::step_request);
}

const char* tonic_lm_save(tonic_lm_model* model, const char* request) {
  return tonic::call(model, request, tonic::save_request);
}

const char* tonic_lm_train(const char* options, const tonic_lm_callbacks* callbacks) {
  return tonic::guarded(options, [&](tonic::Parameters& fields) {
    return tonic::kept(
        tonic::train_request(fields, callbacks != nullptr ? *callbacks : tonic_lm_callbacks{}));
  });
}
