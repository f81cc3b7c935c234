#include "model/passes.h"

#include <algorithm>
#include <bit>
#include <map>

#include "model/adapter/token_rows.h"
#include "model/decoder.h"

namespace tonic {
namespace {

// `loss` is the chunk's cross entropy, for which the divergence from the teacher stands in.
void emit_divergence(Program& program, const CrossEntropy& loss, const TeacherHead& teacher,
                     int64_t first_row) {
  const auto log_sums = [&](const Tensor& logits) {
    const CrossEntropy op{.logits = logits,
                          .targets = loss.targets,
                          .logprobs = program.temporary_like(loss.logprobs),
                          .log_sums = program.temporary_like(loss.logprobs),
                          .temperature = loss.temperature};
    return program.emit(op).log_sums;
  };
  const Tensor teacher_logits =
      emit_logits(program, *teacher.model, teacher.hidden.slice(first_row, loss.logits.rows)).values;
  program.emit(Divergence{loss.logits, log_sums(loss.logits), teacher_logits, log_sums(teacher_logits),
                          loss.targets, loss.gradient_scale, loss.logprobs, teacher.beta, loss.temperature});
}

Trunk emit_trunk(Program& program, const Model& model, const BatchInputs& batch, const LossHead& head) {
  if (model.spec().drafter) return emit_blocks(program, model, *head.teacher.model, batch, head.blocks);
  return {emit_decoder(program, model, batch, nullptr)};
}

// Emits the head and its loss a chunk at a time, calling after_chunk(first_row, x, logits) on each.
template <class AfterChunk>
void emit_loss(Program& program, const Model& model, const Trunk& trunk, const LossHead& head,
               const Tensor& gradient_scale, const AfterChunk& after_chunk) {
  const Tensor& hidden = trunk.hidden;
  const auto logits_of = [&](const Tensor& x) -> Logits {
    if (!trunk.head) return emit_logits(program, model, x);
    return {program.emit(Linear{x, trunk.head, program.temporary(x.dtype, x.rows, trunk.head.rows)}).out};
  };
  const auto fitting =
      static_cast<uint64_t>(std::max<int64_t>(head.chunk_logits / model.spec().vocabulary, 1));
  const auto chunk_rows = static_cast<int64_t>(std::bit_floor(fitting));
  for (int64_t first = 0; first < hidden.rows; first += chunk_rows) {
    const int64_t rows = std::min(chunk_rows, hidden.rows - first);
    const Tensor x = hidden.slice(first, rows);
    const auto [logits, cap_grad] = logits_of(x);
    const CrossEntropy loss{
        .logits = logits,
        .targets = head.targets.slice(first, rows),
        .gradient_scale = gradient_scale.rows > 1 ? gradient_scale.slice(first, rows) : gradient_scale,
        .logprobs = head.logprobs.slice(first, rows),
        .z_loss = head.z_loss,
        .temperature = head.temperature};
    if (head.own_logprobs)
      program.emit(CrossEntropy{
          .logits = logits, .targets = loss.targets, .logprobs = head.own_logprobs.slice(first, rows)});
    if (head.teacher.model != nullptr) {
      emit_divergence(program, loss, head.teacher, first);
    } else {
      program.emit(loss);
    }
    if (cap_grad && gradient_scale) program.emit(*cap_grad);
    after_chunk(first, x, logits);
  }
}

std::vector<Route> routers_of(const Program& program) {
  std::vector<Route> routers;
  for (const Op& op : program.ops()) {
    if (const auto* route = std::get_if<Route>(&op)) routers.push_back(*route);
  }
  return routers;
}

// The routes to each expert from tokens with a target, over all layers. They are added to `total`, if given.
Tensor count_routes(Program& program, const Tensor& targets, const Tensor& total = {}) {
  Tensor counts = total;
  for (const Route& route : routers_of(program)) {
    const Tensor sum = total ? total : program.temporary(DType::i32, 1, route.logits.cols);
    counts = program.emit(CountRoutes{route.experts, targets, counts, sum}).counts;
  }
  return counts;
}

// Gives each router's logits the gradient of the balancing loss. Which experts are busy is known only once
// every layer has run.
void seed_balancing(Program& program, const Model& model, const LossHead& head, const Tensor& scale,
                    Gradients& gradients) {
  const std::vector<Route> routers = routers_of(program);
  const Tensor counts = head.route_counts ? head.route_counts : count_routes(program, head.targets);
  if (!head.route_counts) emit_route_sum(program, model, counts);
  for (const Route& route : routers) {
    const auto weight =
        static_cast<float>(model.spec().balancing_weight * counts.cols * route.experts.cols / routers.size());
    const Tensor d_logits = program.temporary_like(route.logits);
    program.emit(BalanceGrad{route.logits, counts, head.targets, scale, d_logits, weight});
    gradients[route.logits.storage.get()] = d_logits;
  }
}

// The rewrites that every pass of training goes through.
Program finished(const Model& model, Program program, const Fp8Training* fp8) {
  if (fp8 != nullptr) fp8->rewrite(program);
  drop_unused_ops(program);
  return all_gather_weights(model, std::move(program));
}

}  // namespace

Program scoring_program(const Model& model, const BatchInputs& batch, const LossHead& head) {
  Program program;
  emit_loss(program, model, emit_trunk(program, model, batch, head), head, {},
            [](int64_t, const Tensor&, const Tensor&) {});
  return all_gather_weights(model, std::move(program));
}

Program hidden_state_program(const Model& model, const BatchInputs& batch, const Tensor& hidden) {
  Program program;
  program.emit(Convert{emit_decoder(program, model, batch, nullptr), hidden});
  return all_gather_weights(model, std::move(program));
}

bool balances_experts(const Model& model) {
  return model.spec().balancing_weight > 0 && !model.format().lora &&
         std::ranges::any_of(model.parameters(), &Parameter::routed);
}

void emit_route_sum(Program& program, const Model& model, const Tensor& counts) {
  if (Communicator* ranks = model.format().sharding.ranks)
    program.emit(Collective{ranks, Collective::Kind::all_reduce, counts});
}

Program route_counting_program(const Model& model, const BatchInputs& batch, const LossHead& head,
                               const Fp8Training* fp8) {
  Program program;
  emit_decoder(program, model, batch, nullptr);
  count_routes(program, head.targets, head.route_counts);
  return finished(model, std::move(program), fp8);
}

Program gradient_program(const Model& model, const BatchInputs& batch, const LossHead& head,
                         const Tensor& scale, std::span<const Tensor> gradients, Recompute recompute,
                         const Fp8Training* fp8) {
  Program program;
  const Trunk trunk = emit_trunk(program, model, batch, head);
  const Tensor& hidden = trunk.hidden;

  const Tensor d_hidden = program.temporary_like(hidden);
  Gradients known = {{hidden.storage.get(), d_hidden}};
  std::map<size_t, Tensor> stand_ins;  // For the gradients of tables that have token rows.
  for (size_t i = 0; i < gradients.size(); ++i) {
    const TrainedTensor& tensor = model.trained()[i];
    if (tensor.kind == TrainedTensor::token_rows) {
      const Tensor& table = model.weight(tensor.parameter).values;
      known[table.storage.get()] = stand_ins[i] =
          Tensor::unplaced(wide_type(table.dtype), table.rows, table.cols);
    } else if (model.parameters()[tensor.parameter].role != Role::result_scale) {
      known[model.values(tensor).storage.get()] = gradients[i];
    }
  }

  // The head is differentiated on the spot, while each chunk's logits exist.
  const Tensor weight =
      trunk.head ? trunk.head : widened(program, model.weight(Role::head).values, hidden.cols, hidden.dtype);
  const Tensor trained = trunk.head ? model.values(Role::markov_head) : weight;
  const Tensor& its_inputs = trunk.head ? trunk.markov_embeddings : hidden;
  const DeviceInfo& device = model.backend().info();
  const auto differentiate_chunk = [&](int64_t first, const Tensor& x, const Tensor& d_logits) {
    const auto d_weight = known.find(trained.storage.get());
    if (d_weight != known.end())
      program.emit(LinearWeightGrad{d_logits, its_inputs.slice(first, x.rows), d_weight->second});
    program.emit(LinearInputGrad{.d_out = d_logits, .weight = weight, .d_x = d_hidden.slice(first, x.rows)});
  };
  with_wide_gradients(program, known,
                      device.bf16_weight_gradients ? std::vector<Tensor>{} : std::vector{trained},
                      [&] { emit_loss(program, model, trunk, head, scale, differentiate_chunk); });

  if (head.balances && balances_experts(model)) seed_balancing(program, model, head, scale, known);
  append_backward(program, std::move(known), recompute, device);
  for (const auto& [i, stand_in] : stand_ins)
    narrow_to_token_rows(program, *model.weight(model.trained()[i].parameter).tokens, stand_in, gradients[i]);
  return finished(model, std::move(program), fp8);
}

}  // namespace tonic
