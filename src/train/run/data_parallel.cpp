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

// Ranks may have different room. This plan needs no more than any of theirs.
StepPlan leanest(const std::vector<StepPlan>& plans) {
  StepPlan lean = plans.front();
  for (const StepPlan& plan : plans) {
    lean.micro_batch = std::min(lean.micro_batch, plan.micro_batch);
    lean.recompute = std::max(lean.recompute, plan.recompute);
    lean.zero = std::max(lean.zero, plan.zero);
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

int64_t DataParallel::longest_sequence(int64_t batch_size, int64_t most, int64_t data_bytes) const {
  return longest_fitting_sequence(backend_, job_.model.spec, method_, own_share(batch_size, most),
                                  data_bytes);
}

void DataParallel::fit(int64_t batch_size, int64_t seq_len, int64_t micro_batch_hint, int64_t data_bytes) {
  require_step_size(batch_size, seq_len);
  broadcast(Command::fit, batch_size, seq_len, micro_batch_hint, job_.chat_tokens);
  const Method settled = job_.method();
  method_.lora = settled.lora;
  method_.frozen = settled.frozen;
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
  job_.base.reset();  // Its files need no longer be mapped.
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

// In each round, every rank scores one batch.
Score DataParallel::score(std::span<const Excerpt> excerpts) {
  Score total;
  while (!excerpts.empty()) {
    std::vector<std::vector<Row>> shards;
    for (int rank = 0; rank < size(); ++rank) {
      const std::span<const Excerpt> batch = first_batch(excerpts, trainer_->scorer().batch_rows());
      shards.push_back({Row(batch.begin(), batch.end())});
      excerpts = excerpts.subspan(batch.size());
    }
    total += score_shard(std::move(shards));
  }
  return total;
}

Score DataParallel::score_shard(std::vector<std::vector<Row>> shards) {
  broadcast(Command::score);
  OwnedRows received;
  Score total;
  const Score own = trainer_->scorer().score_batch(scatter_rows(std::move(shards), received).front());
  for (const Score& score : ranks_.gather(own)) total += score;
  return total;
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
      case Command::score:
        score_shard({});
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
