#include "train/run/data_parallel.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "engine/shared_steps.h"
#include "train/run/state.h"
#include "train/step/fitting.h"

namespace tonic {
namespace {

// Each excerpt's tokens and then its targets, after a list of each row's lengths.
Parcel parcel_of(const std::vector<Row>& rows) {
  std::vector<int32_t> ids;
  for (const Row& row : rows) {
    for (const Excerpt& excerpt : row) {
      ids.insert(ids.end(), excerpt.tokens.begin(), excerpt.tokens.end());
      ids.insert(ids.end(), excerpt.targets.begin(), excerpt.targets.end());
    }
  }
  Parcel parcel = Parcel::of(ids, rows.size());
  for (const Row& row : rows) {
    parcel.write(row.size());
    for (const Excerpt& excerpt : row) parcel.write(excerpt.tokens.size());
  }
  return parcel;
}

OwnedRows rows_of(Parcel parcel) {
  OwnedRows owned{.tokens =
                      std::make_shared<const std::vector<int32_t>>(parcel.next<std::vector<int32_t>>())};
  std::span<const int32_t> rest = *owned.tokens;
  owned.rows.resize(parcel.next<size_t>());
  for (Row& row : owned.rows) {
    row.resize(parcel.next<size_t>());
    for (Excerpt& excerpt : row) {
      const auto length = parcel.next<size_t>();
      excerpt = {rest.first(length), rest.subspan(length, length)};
      rest = rest.subspan(2 * length);
    }
  }
  return owned;
}

void write_requests(std::span<const Request> requests, Parcel& parcel) {
  parcel.write(requests.size());
  for (const Request& request : requests)
    [&](const auto&... fields) { (parcel.write(fields), ...); }(request.prompt, request.max_tokens,
                                                                request.sampling, request.stop_tokens);
}

std::vector<Request> read_requests(Parcel& parcel) {
  std::vector<Request> requests(parcel.next<size_t>());
  for (Request& request : requests)
    [&](auto&... fields) { (parcel.read(fields), ...); }(request.prompt, request.max_tokens, request.sampling,
                                                         request.stop_tokens);
  return requests;
}

// Ranks may have different room. This plan needs no more than any of theirs.
StepPlan leanest(const std::vector<StepPlan>& plans) {
  StepPlan lean = plans.front();
  for (const StepPlan& plan : plans) {
    lean.micro_batch = std::min(lean.micro_batch, plan.micro_batch);
    lean.recompute = std::max(lean.recompute, plan.recompute);
    lean.zero = std::max(lean.zero, plan.zero);
    lean.cache_bytes = std::min(lean.cache_bytes, plan.cache_bytes);
  }
  return lean;
}

}  // namespace

DataParallel::DataParallel(const RankContext& rank, TrainingJob& job)
    : backend_(rank.backend), ranks_(rank.ranks), job_(job), method_(job.method()) {
  method_.ranks = rank.communicator;
  method_.sharers = rank.sharers;
}

Settings DataParallel::own_share(int64_t batch_size, int64_t seq_len) const {
  Settings settings = job_.settings;
  settings.batch_size = ceil_div(batch_size, size());
  settings.seq_len = seq_len;
  return settings;
}

int64_t DataParallel::fitting_length(int64_t wanted, int64_t data_bytes) const {
  const int64_t batch_size =
      job_.settings.batch_size != Settings::kAutomatic ? job_.settings.batch_size : 2 * size();
  return longest_fitting_sequence(backend_, job_.model.spec, method_,
                                  own_share(batch_size, std::min(wanted, job_.usual_context())), data_bytes);
}

void DataParallel::fit(int64_t batch_size, int64_t seq_len, int64_t micro_batch_hint, int64_t data_bytes) {
  require_step_size(batch_size, seq_len);
  broadcast(Command::fit, batch_size, seq_len, micro_batch_hint, job_.sharing, job_.chat_tokens);
  const Method settled = job_.method();
  method_.lora = settled.lora;
  method_.frozen = settled.frozen;
  method_.sharing = settled.sharing;
  trainer_ = fit_trainer(backend_, job_.model.spec, method_, own_share(batch_size, seq_len), micro_batch_hint,
                         data_bytes);
  const StepPlan agreed = leanest(ranks_.gather(trainer_->plan()));
  if (agreed != trainer_->plan())
    trainer_ = std::make_unique<Trainer>(backend_, job_.model.spec, method_, agreed);
}

void DataParallel::start(const std::optional<Path>& checkpoint) {
  const std::string name = checkpoint ? absolute(*checkpoint).string() : "";
  broadcast(Command::start, std::span(name));
  trainer_->allocate();
  load_training(checkpoint, job_, *trainer_);
  trainer_->share_weights();
  job_.base.reset();  // Their files need no longer be mapped.
  job_.teacher_weights.reset();
}

// The leader gives a list of rows for each rank, and the others give none. Returns this rank's.
std::vector<Row> DataParallel::scatter_rows(std::vector<std::vector<Row>> shards, OwnedRows& received) const {
  if (!ranks_.leads()) {
    received = rows_of(ranks_.scatter());
    return received.rows;
  }
  std::vector<Parcel> parcels(size());
  for (int rank = 1; rank < size(); ++rank) parcels[rank] = parcel_of(shards[rank]);
  ranks_.scatter(std::move(parcels));
  return std::move(shards.front());
}

// A shard that comes out short is filled with empty rows, since every rank must take as many passes.
void DataParallel::stage(const std::vector<Row>& rows) {
  std::vector<std::vector<Row>> shards(size(), std::vector<Row>(ceil_div(std::ssize(rows), size())));
  for (size_t row = 0; row < rows.size(); ++row) shards[row % size()][row / size()] = rows[row];
  stage_shard(std::move(shards), trained_targets(rows));
}

void DataParallel::stage_shard(std::vector<std::vector<Row>> shards, int64_t targets) {
  broadcast(Command::stage, targets);
  trainer_->stage(scatter_rows(std::move(shards), staged_), targets);
}

void DataParallel::launch(const AdamControls& controls) {
  broadcast(Command::launch, controls);
  trainer_->launch(controls);
}

StepResult DataParallel::collect() {
  broadcast(Command::collect);
  StepResult result = trainer_->collect();
  const std::vector<double> losses = ranks_.gather(result.loss);
  result.loss = std::accumulate(losses.begin(), losses.end(), 0.0);
  return result;
}

template <class Value>
std::vector<Value> DataParallel::concatenated(const std::vector<Value>& own) const {
  const std::vector<size_t> counts = ranks_.gather(own.size());
  std::vector<Value> all(ranks_.leads() ? std::reduce(counts.begin(), counts.end()) : 0);
  ranks_.concatenate(std::as_bytes(std::span(own)), all.data());
  return all;
}

// In each round, every rank takes the next batch, which may be empty. Without weights, the passes only score.
PerTarget<TargetScore> DataParallel::run_passes(std::span<const Excerpt> excerpts,
                                                const PerTarget<float>* weights) {
  const LossBatch& room = weights != nullptr ? trainer_->batch() : trainer_->scorer().batch();
  PerTarget<TargetScore> scores;
  for (size_t dealt = 0; dealt < excerpts.size();) {
    std::vector<std::vector<Row>> shards;
    std::vector<Parcel> shard_weights;
    for (int rank = 0; rank < size(); ++rank) {
      const std::span<const Excerpt> batch = room.first_batch(excerpts.subspan(dealt));
      shards.push_back({Row(batch.begin(), batch.end())});
      std::vector<float> joined;
      for (size_t index = dealt; weights != nullptr && index < dealt + batch.size(); ++index)
        std::ranges::copy((*weights)[index], std::back_inserter(joined));
      shard_weights.push_back(Parcel::of(joined));
      dealt += batch.size();
    }
    const Pass pass = weights == nullptr        ? Pass::scoring
                      : dealt < excerpts.size() ? Pass::gradient
                                                : Pass::last_gradient;
    const std::vector<TargetScore> found = run_pass(pass, std::move(shards), std::move(shard_weights));
    append_by_excerpt(found, excerpts.first(dealt).subspan(scores.size()), scores);
  }
  return scores;
}

std::vector<TargetScore> DataParallel::run_pass(Pass pass, std::vector<std::vector<Row>> shards,
                                                std::vector<Parcel> weights) {
  broadcast(Command::pass, pass);
  OwnedRows received;
  const Row batch = scatter_rows(std::move(shards), received).front();
  if (pass == Pass::scoring) return concatenated(trainer_->scorer().score_targets(batch));
  const auto own_weights = ranks_.scatter(std::move(weights)).next<std::vector<float>>();
  return concatenated(trainer_->accumulate(batch, own_weights, pass == Pass::last_gradient));
}

PerTarget<TargetScore> DataParallel::accumulate(std::span<const Excerpt> excerpts,
                                                const PerTarget<float>& weights) {
  return run_passes(excerpts, &weights);
}

float DataParallel::update(const AdamControls& controls) {
  broadcast(Command::update, controls);
  return trainer_->update(controls);
}

PerTarget<TargetScore> DataParallel::score_targets(std::span<const Excerpt> excerpts) {
  return run_passes(excerpts, nullptr);
}

PerTarget<TargetScore> DataParallel::score_reference(std::span<const Excerpt> excerpts) {
  swap_reference();
  PerTarget<TargetScore> scores = score_targets(excerpts);
  swap_reference();
  return scores;
}

void DataParallel::swap_reference() {
  broadcast(Command::swap);
  trainer_->swap_reference();
}

// Each rank takes a run of the requests, unless the weights are divided: then all take every step together.
std::vector<Rollout> DataParallel::sample(std::span<const Request> requests, const RolloutSink& on_end) {
  if (ranks_.leads()) {
    Parcel order = Parcel::of(Command::sample);
    write_requests(requests, order);
    ranks_.broadcast(std::move(order));
  }
  std::vector<Rollout> rollouts;
  if (trainer_->plan().zero == Sharding::kLastStage) {
    share_steps(ranks_, trainer_->engine(),
                [&](Runner& runner) { rollouts = roll_out(runner, requests, on_end); });
    return rollouts;
  }
  const size_t first = requests.size() * ranks_.rank() / size();
  const size_t end = requests.size() * (ranks_.rank() + 1) / size();
  rollouts = roll_out(trainer_->engine(), requests.subspan(first, end - first), on_end);

  Parcel replies;
  for (size_t index = 0; !ranks_.leads() && index < rollouts.size(); ++index) {
    replies.write(rollouts[index].reply());
    replies.write(rollouts[index].logprobs);
    replies.write(rollouts[index].is_truncated);
  }
  replies.bytes() = concatenated(replies.bytes());
  for (size_t index = end; ranks_.leads() && index < requests.size(); ++index) {
    const auto [ids, logprobs, is_truncated] = replies.next<std::vector<int32_t>, std::vector<float>, bool>();
    Rollout& rollout = rollouts.emplace_back(requests[index].prompt);
    for (size_t at = 0; at < ids.size(); ++at) rollout.add(ids[at], logprobs[at]);
    rollout.is_truncated = is_truncated;
    if (on_end) on_end(static_cast<int64_t>(index), rollout);
  }
  return rollouts;
}

// The leader can do without the others unless it has to all-gather their weights.
void DataParallel::with_runner(const EngineOptions& options, const std::function<void(Runner&)>& use) {
  if (trainer_->plan().zero < Sharding::kLastStage) {
    ModelRunner runner(trainer_->model(), options);
    use(runner);
    return;
  }
  broadcast(Command::generate, options);
  std::optional<ModelRunner> runner;
  std::string trouble = "another rank has no memory left for it";
  try {
    runner.emplace(trainer_->model(), options);
  } catch (const Error& error) {
    trouble = error.what();
  }
  if (std::ranges::min(ranks_.gather(int{runner.has_value()})) != 0) {
    share_steps(ranks_, *runner, use);
  } else if (ranks_.leads()) {
    fail("{}", trouble);
  }
}

void DataParallel::read(Slot slot, int index, int64_t first_row, int64_t rows, float* values) {
  const Optimizer& optimizer = trainer_->optimizer();
  if (trainer_->plan().zero == 0) {
    optimizer.read_owned(slot, index, first_row, rows, values);
    return;
  }
  broadcast(Command::read, slot, index, first_row, rows);
  std::vector<float> own(rows * trainer_->model().trained()[index].cols);
  own.resize(optimizer.read_owned(slot, index, first_row, rows, own.data()));
  ranks_.concatenate(std::as_bytes(std::span(own)), values);
}

void DataParallel::follow() {
  while (true) {
    Parcel parcel = ranks_.broadcast();
    switch (parcel.next<Command>()) {
      case Command::fit: {
        const auto [batch_size, seq_len, hint] = parcel.next<int64_t, int64_t, int64_t>();
        job_.sharing = parcel.next<PromptSharing>();
        job_.chat_tokens = parcel.next<std::vector<int32_t>>();
        fit(batch_size, seq_len, hint);
        break;
      }
      case Command::start: {
        const auto name = parcel.next<std::vector<char>>();
        start(name.empty() ? std::nullopt : std::optional(Path(name.begin(), name.end())));
        break;
      }
      case Command::stage:
        stage_shard({}, parcel.next<int64_t>());
        break;
      case Command::launch:
        launch(parcel.next<AdamControls>());
        break;
      case Command::collect:
        collect();
        break;
      case Command::pass:
        run_pass(parcel.next<Pass>(), {}, {});
        break;
      case Command::update:
        update(parcel.next<AdamControls>());
        break;
      case Command::swap:
        swap_reference();
        break;
      case Command::sample:
        sample(read_requests(parcel));
        break;
      case Command::generate:
        with_runner(parcel.next<EngineOptions>(), {});
        break;
      case Command::read: {
        const auto [slot, index, first_row, rows] = parcel.next<Slot, int, int64_t, int64_t>();
        read(slot, index, first_row, rows, nullptr);
        break;
      }
      case Command::dismiss:
        return;
    }
  }
}

void DataParallel::dismiss() { broadcast(Command::dismiss); }

}  // namespace tonic
