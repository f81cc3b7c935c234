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
  if (tensor.kind != TrainedTensor::whole || parameter.kind == ParameterKind::bias ||
      parameter.kind == ParameterKind::coefficients)
    return {tensor.rows};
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

// Points each op at temporaries of its stretch, in place of the weights.
std::vector<Stretch> substitute_weights(const Model& model, Program& program, std::vector<Op>& ops) {
  std::unordered_map<const Storage*, int> parameters;
  for (int index = 0; index < model.parameters().size(); ++index)
    parameters[model.weight(index).values.storage.get()] = index;
  const auto gather_of = [&](const Weight& weight) {
    return Collective{model.format().sharding.ranks, Collective::Kind::all_gather,
                      program.temporary_like(weight.values), weight.shard->values, weight.shard->bounds};
  };

  std::vector<Stretch> stretches;
  for (size_t index = 0; index < ops.size(); ++index) {
    for_each_operand(ops[index], [&](Tensor& tensor) {
      const auto found = parameters.find(tensor.storage.get());
      if (found == parameters.end()) return;
      const int parameter = found->second;
      const int layer = model.parameters()[parameter].layer;
      if (stretches.empty() || stretches.back().layer != layer) stretches.push_back({index, layer});
      auto& gathers = stretches.back().gathers;
      if (!gathers.contains(parameter)) gathers.emplace(parameter, gather_of(model.weight(parameter)));
      tensor.storage = gathers.at(parameter).whole.storage;
    });
  }
  return stretches;
}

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

Tensor emit_stacked(Program& program, Communicator& ranks, const Tensor& x) {
  std::vector<int64_t> bounds(ranks.size() + 1);
  for (int rank = 0; rank <= ranks.size(); ++rank) bounds[rank] = rank * x.rows;
  const Tensor stacked = program.temporary(x.dtype, bounds.back(), x.cols);
  return program.emit(Collective{&ranks, Collective::Kind::all_gather, stacked, x, bounds}).whole;
}

Program all_gather_weights(const Model& model, Program program) {
  if (model.format().sharding.stage != Sharding::kLastStage) return program;
  std::vector<Op> ops = program.take_ops();
  const std::vector<Stretch> stretches = substitute_weights(model, program, ops);

  std::unordered_map<const Storage*, Collective> under_way;
  const auto start = [&](size_t stretch) {
    if (stretch >= stretches.size()) return;
    for (const auto& [parameter, gather] : stretches[stretch].gathers)
      under_way.emplace(gather.whole.storage.get(), emit_start(program, gather));
  };
  start(0);
  for (size_t index = 0, next = 0; index < ops.size(); ++index) {
    while (next < stretches.size() && stretches[next].first_op == index) start(++next);
    for_each_operand(ops[index], [&](const Tensor& tensor) {
      if (auto gather = under_way.extract(tensor.storage.get())) program.emit(gather.mapped());
    });
    program.emit(ops[index]);
  }
  return program;
}

}  // namespace tonic
