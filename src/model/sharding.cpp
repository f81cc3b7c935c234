#include "model/sharding.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>

#include "model/model.h"

namespace tonic {
namespace {

// The rows that stay together, which repeat down the tensor. Small tensors are not worth dividing.
std::vector<int64_t> pieces_of(const Parameter& parameter, const TrainedTensor& tensor, bool whole_matrices) {
  if (tensor.kind != TrainedTensor::whole || parameter.kind == ParameterKind::bias) return {tensor.rows};
  return whole_matrices && parameter.kind == ParameterKind::projection ? parameter.segments
                                                                       : std::vector<int64_t>{1};
}

// How many of the pieces each rank gets.
std::vector<int64_t> deal(int64_t pieces, const std::vector<int64_t>& loads) {
  std::vector<size_t> lightest(loads.size());
  std::iota(lightest.begin(), lightest.end(), 0);
  std::ranges::stable_sort(lightest, {}, [&](size_t rank) { return loads[rank]; });
  std::vector<int64_t> dealt(loads.size(), pieces / std::ssize(loads));
  for (int64_t extra = 0; extra < pieces % std::ssize(loads); ++extra) ++dealt[lightest[extra]];
  return dealt;
}

// A run of ops that use the weights of one layer, or those that belong to none.
struct Stretch {
  size_t first_op;
  int layer;
  std::map<int, Collective> gathers;  // By parameter.
};

class WeightGatherer {
 public:
  WeightGatherer(const Model& model, Program& program) : model_(model), program_(program) {
    for (int index = 0; index < model.parameters().size(); ++index)
      parameters_[model.weight(index).values.storage.get()] = index;
  }

  void rewrite() {
    std::vector<Op> ops = program_.take_ops();
    for (size_t index = 0; index < ops.size(); ++index) substitute(ops[index], index);

    std::unordered_map<const Storage*, Collective> under_way;
    const auto start = [&](size_t stretch) {
      if (stretch >= stretches_.size()) return;
      for (const auto& [parameter, gather] : stretches_[stretch].gathers)
        under_way.emplace(gather.whole.storage.get(), emit_start(program_, gather));
    };
    start(0);
    for (size_t index = 0, next = 0; index < ops.size(); ++index) {
      while (next < stretches_.size() && stretches_[next].first_op == index) start(++next);
      for_each_operand(ops[index], [&](const Tensor& tensor) {
        if (auto gather = under_way.extract(tensor.storage.get())) program_.emit(gather.mapped());
      });
      program_.emit(ops[index]);
    }
  }

 private:
  // Points the op at the temporaries of its stretch.
  void substitute(Op& op, size_t index) {
    for_each_operand(op, [&](Tensor& tensor) {
      const auto found = parameters_.find(tensor.storage.get());
      if (found == parameters_.end()) return;
      const int layer = model_.parameters()[found->second].layer;
      if (stretches_.empty() || stretches_.back().layer != layer) stretches_.push_back({index, layer});
      auto& gathers = stretches_.back().gathers;
      if (!gathers.contains(found->second))
        gathers.emplace(found->second, gather_of(model_.weight(found->second)));
      tensor.storage = gathers.at(found->second).whole.storage;
    });
  }

  Collective gather_of(const Weight& weight) {
    return {model_.format().sharding.ranks, Collective::Kind::all_gather,
            program_.temporary_like(weight.values), weight.shard->values, weight.shard->bounds};
  }

  const Model& model_;
  Program& program_;
  std::unordered_map<const Storage*, int> parameters_;
  std::vector<Stretch> stretches_;
};

}  // namespace

std::vector<RowShare> share_rows(const ParameterTable& table, std::span<const TrainedTensor> tensors,
                                 const Sharding& sharding) {
  std::vector<RowShare> shares;
  if (sharding.stage == 0) {
    for (const TrainedTensor& tensor : tensors) shares.push_back({{}, 0, tensor.rows});
    return shares;
  }
  std::vector<int64_t> loads(sharding.ranks->size());
  for (const TrainedTensor& tensor : tensors) {
    const std::vector<int64_t> pattern = pieces_of(table[tensor.parameter], tensor, sharding.whole_matrices);
    const int64_t period = std::ssize(pattern);
    const int64_t period_rows = std::reduce(pattern.begin(), pattern.end());
    std::vector<int64_t> bounds = {0};
    int64_t pieces = 0;
    for (const int64_t dealt : deal(tensor.rows / period_rows * period, loads)) {
      pieces += dealt;
      bounds.push_back(pieces / period * period_rows +
                       std::reduce(pattern.begin(), pattern.begin() + pieces % period));
    }
    for (size_t rank = 0; rank < loads.size(); ++rank)
      loads[rank] += (bounds[rank + 1] - bounds[rank]) * tensor.cols;
    const int rank = sharding.ranks->rank();
    shares.push_back({bounds, bounds[rank], bounds[rank + 1] - bounds[rank]});
  }
  return shares;
}

Collective emit_start(Program& program, Collective exchange) {
  exchange.phase = Collective::Phase::start;
  program.emit(exchange);
  exchange.phase = Collective::Phase::finish;
  return exchange;
}

Program all_gather_weights(const Model& model, Program program) {
  if (model.format().sharding.stage == Sharding::kLastStage) WeightGatherer(model, program).rewrite();
  return program;
}

}  // namespace tonic
