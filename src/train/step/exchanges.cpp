#include "train/step/exchanges.h"

#include <deque>
#include <unordered_map>

namespace tonic {
namespace {

using Kind = Collective::Kind;

// The pass is built on stand-ins, which tell the gradients apart. They are replaced as its ops go by.
class GradientSummer {
 public:
  GradientSummer(const Model& model, std::span<const Tensor> accumulators, DType dtype)
      : model_(model), accumulators_(accumulators), wholes_(accumulators.size()) {
    for (const TrainedTensor& tensor : model.trained()) {
      stand_ins_.push_back(Tensor::unplaced(dtype, tensor.rows, tensor.cols));
      indices_[stand_ins_.back().storage.get()] = static_cast<int>(stand_ins_.size()) - 1;
    }
  }

  Program weave(const PassBuilder& build) {
    program_ = build(stand_ins_);
    std::vector<Op> ops = program_.take_ops();
    auto uses = uses_in(ops);
    for (size_t at = 0; at < ops.size(); ++at) {
      std::vector<int> completed;
      for_each_operand(ops[at], [&](Tensor& tensor) {
        const auto found = indices_.find(tensor.storage.get());
        if (found == indices_.end()) return;
        const int index = found->second;
        if (uses.contains(found->first) && uses[found->first].last == at) {
          completed.push_back(index);
          uses.erase(found->first);
        }
        if (!wholes_[index]) open(index);
        tensor.storage = wholes_[index].storage;
        tensor.offset += wholes_[index].offset;
      });
      program_.emit(ops[at]);
      for (const int index : completed) start(index);
    }
    while (!under_way_.empty()) finish_oldest();
    return std::move(program_);
  }

 private:
  // The sums of one layer have the whole of the next to finish in, which bounds the memory that they hold.
  void open(int index) {
    if (const int layer = model_.parameters()[model_.trained()[index].parameter].layer; layer != layer_) {
      layer_ = layer;
      for (; overdue_ > 0; --overdue_) finish_oldest();
      overdue_ = under_way_.size();
    }
    wholes_[index] = sharding_.stage < 2 ? accumulators_[index]
                                         : program_.emit(Clear{program_.temporary_like(stand_ins_[index])}).x;
  }

  void start(int index) {
    const RowShare& share = model_.share(index);
    const Tensor& whole = wholes_[index];
    const Collective sum = sharding_.stage == 0 ? Collective{sharding_.ranks, Kind::all_reduce, whole}
                                                : Collective{sharding_.ranks, Kind::reduce_scatter, whole,
                                                             share.of(whole), share.bounds};
    under_way_.emplace_back(index, emit_start(program_, sum));
  }

  void finish_oldest() {
    const auto [index, sum] = under_way_.front();
    under_way_.pop_front();
    program_.emit(sum);
    if (sharding_.stage >= 2) {
      if (sum.part) program_.emit(Add{accumulators_[index], sum.part, accumulators_[index]});
      return;
    }
    // The update will clear only this rank's rows, and its norm must count only those.
    const RowShare& share = model_.share(index);
    const int64_t end = share.first + share.rows;
    if (share.first > 0) program_.emit(Clear{sum.whole.slice(0, share.first)});
    if (end < sum.whole.rows) program_.emit(Clear{sum.whole.slice(end, sum.whole.rows - end)});
  }

  const Model& model_;
  const Sharding& sharding_ = model_.format().sharding;
  std::span<const Tensor> accumulators_;
  std::vector<Tensor> stand_ins_;
  std::unordered_map<const Storage*, int> indices_;  // Of the stand-ins.
  std::vector<Tensor> wholes_;                       // What replaces each, from its first use on.
  Program program_;

  std::deque<std::pair<int, Collective>> under_way_;
  size_t overdue_ = 0;  // How many of those started before the present layer.
  int layer_ = kNoLayer;
};

}  // namespace

Program summing_gradients(const Model& model, std::span<const Tensor> accumulators, DType dtype,
                          const PassBuilder& build) {
  if (model.format().sharding.ranks == nullptr) return build(accumulators);
  return GradientSummer(model, accumulators, dtype).weave(build);
}

Program sharing_updates(const Model& model, Program update) {
  const Sharding& sharding = model.format().sharding;
  if (sharding.stage == 0) return update;

  std::deque<Collective> waiting;
  for (int index = 0; const TrainedTensor& tensor : model.trained()) {
    if (tensor.kind != TrainedTensor::whole || sharding.stage < Sharding::kLastStage) {
      waiting.push_back({sharding.ranks, Kind::all_gather, model.values(tensor), model.owned_values(index),
                         model.share(index).bounds});
    }
    ++index;
  }

  // Ranks own different rows and so run different ops, but all must start their exchanges in one order.
  const std::vector<Op> ops = update.take_ops();
  auto uses = uses_in(ops);
  std::vector<Collective> finishes;
  const auto start_those_done_by = [&](size_t at) {
    for (; !waiting.empty() && uses[waiting.front().whole.storage.get()].last <= at; waiting.pop_front())
      finishes.push_back(emit_start(update, waiting.front()));
  };
  bool has_norm = false;
  for (size_t at = 0; at < ops.size(); ++at) {
    update.emit(ops[at]);
    if (const auto* norm = std::get_if<GradientNorm>(&ops[at])) {
      // The norm of the ranks' norms is that of the whole.
      update.emit(GradientNorm{emit_stacked(update, *sharding.ranks, norm->out), norm->out});
      has_norm = true;
    }
    if (has_norm) start_those_done_by(at);
  }
  start_those_done_by(ops.size());
  for (const Collective& finish : finishes) update.emit(finish);
  return update;
}

}  // namespace tonic
