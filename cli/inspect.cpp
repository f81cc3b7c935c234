#include <algorithm>

#include "bench/op_table.h"
#include "commands.h"
#include "core/console.h"
#include "core/error.h"
#include "model/serving.h"
#include "train/run/recipe.h"
#include "train/step/fitting.h"

namespace tonic {
namespace {

void print_field(std::string_view name, const std::string& value) {
  print_line(fmt::format("{:<22}{}", name, value));
}

std::string describe(const RotarySpec& rotary) {
  constexpr const char* kScalings[] = {"", " with linear scaling", " with llama3 scaling", " with YaRN",
                                       " with LongRoPE"};
  const double share = rotary.head_share * rotary.turning_share;
  return fmt::format("rotary base {}{}{}", rotary.theta, kScalings[rotary.scaling.index()],
                     share < 1 ? fmt::format(" on {}% of a head", 100 * share) : "");
}

std::string describe(const AttentionSpec& attention) {
  std::string text =
      fmt::format("{} heads of {} on {} KV heads", attention.heads, attention.head_dim, attention.kv_heads);
  if (attention.kv_source) text += fmt::format(" of layer {}", *attention.kv_source);
  if (attention.rotary != no_rotation()) text += ", " + describe(attention.rotary);
  if (attention.window > 0) text += fmt::format(", window {}", attention.window);
  if (attention.qk_norm != QkNorm::none) text += ", QK norm";
  if (attention.clip != kUnlimited) text += fmt::format(", clip {}", attention.clip);
  if (attention.sinks) text += ", sinks";
  if (attention.output_gate) text += ", output gates";
  if (attention.qkv_bias) text += ", biases";
  return text;
}

std::string describe(const DeltaNetSpec& net) {
  return fmt::format("Gated DeltaNet, {} value heads of {} on {} key heads of {}", net.value_heads,
                     net.value_dim, net.key_heads, net.key_dim);
}

std::string describe(const FeedForwardSpec& feed_forward) {
  const auto& router = feed_forward.router;
  const char* gated = feed_forward.glu == kGeGlu ? "GeGLU" : "SwiGLU";
  return fmt::format(
      "{}{} of {}{}{}", router ? fmt::format("{} of {} experts, each ", router->active, router->experts) : "",
      feed_forward.activation == Activation::glu ? gated : "GELU", feed_forward.intermediate,
      feed_forward.shared ? fmt::format(", and a shared one of {}", feed_forward.shared->intermediate) : "",
      feed_forward.bias ? ", biases" : "");
}

// One line for each kind of layer.
void print_layers(const ModelSpec& spec) {
  constexpr const char* kPlacements[] = {"pre-norm", "post-norm", "pre- and post-norm"};
  for (auto layer = spec.layers.begin(); layer != spec.layers.end(); ++layer) {
    if (std::find(spec.layers.begin(), layer, *layer) != layer) continue;
    print_field(fmt::format("layers x {}", std::ranges::count(spec.layers, *layer)),
                fmt::format("{}; {}; {}", kPlacements[static_cast<int>(layer->norm_placement)],
                            std::visit([](const auto& mixer) { return describe(mixer); }, layer->mixer),
                            describe(layer->feed_forward)));
  }
}

void print_spec(const ModelSource& source) {
  const ModelSpec& spec = source.spec();
  const ParameterTable table(spec);
  int64_t active = 0;
  for (const Parameter& parameter : table) active += parameter.active_count();
  print_field("model", fmt::format("{} ({})", source.name(), source.config().family->name()));
  if (const std::string note = text_only_note(source.config()); !note.empty()) print_field("", note);
  print_field("parameters", fmt::format("{} ({})", table.count(), format_count(table.count())));
  if (active < table.count()) print_field("active for a token", format_count(active));
  print_field("vocabulary", fmt::format("{}, {} head", spec.vocabulary, spec.tied_head ? "tied" : "untied"));
  print_field("hidden", fmt::format("{}, {} norms with epsilon {}", spec.hidden,
                                    spec.is_centered() ? "layer" : "RMS", spec.norm_eps));
  print_field("context",
              fmt::format("{}{}", spec.context, spec.learned_positions ? ", learned positions" : ""));
  print_layers(spec);
}

Executable serving_step(Pool& pool, const Model& model, int64_t sequences, int64_t length, bool decoding) {
  const int64_t rows = sequences * (decoding ? 1 : length);
  const CacheLayout layout(model);
  const KvCache cache(pool, layout, sequences * layout.groups.most_pages(length, rows), sequences);
  const Batch batch(pool, rows, sequences, length, layout.groups);
  const SamplingHead head = SamplingHead::in(pool, model, sequences);
  return {model.backend(), serving_program(model, batch.inputs(rows, sequences), cache, head)};
}

// What `tonic train` would do. Beside a serving pass, --dtype fp8 is about the weights alone.
Method method_of_train(const InspectOptions& options, const ModelSource& source, const DeviceInfo& device) {
  const bool is_pretraining = source.checkpoint() == nullptr;
  const std::string_view asked = options.device.dtype.starts_with("fp8") && options.pass != "train"
                                     ? "auto"
                                     : options.device.dtype.c_str();
  return method_for(training_dtype(asked, device, source.spec(), is_pretraining),
                    is_pretraining ? read_recipe(options.model, options.arch).settings : Settings());
}

// The first of some ranks that do not exist. Programs can be planned for it, but not run.
class PlannedRanks final : public Communicator {
 public:
  explicit PlannedRanks(int count) : Communicator(0, count) {}
  Kernel prepare(const Collective& /*op*/) override { return {"planned"}; }
};

// By each rank, on a ring. It receives as much.
int64_t sent_bytes(const Op& op) {
  const auto* exchange = std::get_if<Collective>(&op);
  if (exchange == nullptr || exchange->phase == Collective::Phase::finish) return 0;
  const int size = exchange->ranks->size();
  return (exchange->kind == Collective::Kind::all_reduce ? 2 : 1) * exchange->whole.bytes() * (size - 1) /
         size;
}

int64_t sent_bytes(const Executable& executable) {
  int64_t bytes = 0;
  for (const Executable::Step& step : executable.steps()) bytes += sent_bytes(step.op);
  return bytes;
}

std::string describe_training(const Model& whole, const Method& method, StepPlan plan) {
  constexpr const char* kRow = "{:<12}{:>12}{:>12}{:>20}{:>16}{:>24}\n";
  std::string text =
      fmt::format("Training on {} devices, each with {} x {} tokens at a time. On each device:\n",
                  method.ranks->size(), plan.micro_batch, plan.seq_len);
  text += fmt::format(kRow, "ZeRO stage", "state", "memory", "with recomputation", "sent in a step",
                      "per extra micro-batch");
  for (plan.zero = 0; plan.zero <= Sharding::kLastStage; ++plan.zero) {
    plan.recompute = Recompute::none;
    const Trainer keeping(whole.backend(), whole.spec(), method, plan);
    plan.recompute = Recompute::full;
    const Trainer recomputing(whole.backend(), whole.spec(), method, plan);
    const int64_t in_pass = sent_bytes(keeping.gradient_pass());
    text += fmt::format(kRow, plan.zero, format_bytes(keeping.bytes() - keeping.activation_bytes()),
                        format_bytes(keeping.bytes()), format_bytes(recomputing.bytes()),
                        format_bytes(in_pass + sent_bytes(keeping.update_pass())),
                        plan.zero < 2 ? "nothing" : format_bytes(in_pass));
  }
  return text;
}

std::string describe_serving(const Model& whole, Communicator& ranks, int64_t sequences) {
  ModelFormat format = whole.format();
  format.tensor_parallel = &ranks;
  const Model model(whole.backend(), whole.spec(), format);
  Pool pool(model.backend());
  const Executable step = serving_step(pool, model, sequences, 1, /*decoding=*/true);
  return fmt::format(
      "Serving with --tensor-parallel-size {}. On each device: {} of weights, {} of KV cache a token, "
      "and {} sent in a decode step of {}\n",
      ranks.size(), format_bytes(model.bytes()), format_bytes(CacheLayout(model).token_bytes()),
      format_bytes(sent_bytes(step)), sequences);
}

// What each of several devices would hold and send: in training by `method` and `plan` at each of ZeRO's
// stages, and in serving `whole` by tensor parallelism.
std::string describe_ranks(int count, const Model& whole, Method method, StepPlan plan) {
  PlannedRanks ranks(count);
  method.ranks = &ranks;
  const std::string training = describe_training(whole, method, plan);
  try {
    return training + "\n" + describe_serving(whole, ranks, plan.micro_batch);
  } catch (const Error& error) {
    return fmt::format("{}\nIt cannot be served so: {}\n", training, error.what());
  }
}

}  // namespace

void run_inspect(const InspectOptions& options) {
  const ModelSource source = ModelSource::open_or_preset(options.model, options.arch);
  const ModelSpec& spec = source.spec();
  const int64_t length = options.seq > 0 ? options.seq : std::min<int64_t>(spec.context, 1024);
  require(length <= spec.context, "--seq {} is past the model's context of {}", length, spec.context);
  require_step_size(options.batch, length);
  const ModelFormat format = source.format(options.device.dtype);

  const std::unique_ptr<Backend> backend = open_device(options.device);
  const Method method = method_of_train(options, source, backend->info());
  const Model model(*backend, spec, format);
  const Trainer keeping(*backend, spec, method, {options.batch, length, options.batch, Recompute::none});
  const Trainer recomputing(*backend, spec, method, {options.batch, length, options.batch, Recompute::full});
  OpTable ops;
  if (options.pass == "train") {
    ops.count(keeping.gradient_pass(), keeping.plan().seq_len);
    ops.count(keeping.update_pass(), keeping.plan().seq_len);
  } else {
    Pool pool(*backend);
    ops.count(serving_step(pool, model, options.batch, length, options.pass == "decode"), length);
  }

  print_spec(source);
  print_field("weights in memory",
              fmt::format("{} in {}", format_bytes(model.bytes()), describe(model.format())));
  print_field("KV cache", format_bytes(CacheLayout(model).token_bytes()) + " a token");
  if (spec.is_recurrent())
    print_field("recurrent state", format_bytes(CacheLayout(model).slot_bytes()) + " a sequence");
  print_field("training", fmt::format("in {} by {}, with state in {}", name_of(method.dtype),
                                      method.muon_momentum ? "Muon" : "AdamW", name_of(method.state)));
  print_field("training memory", fmt::format("{} for {} x {} tokens at a time, or {} with recomputation",
                                             format_bytes(keeping.bytes()), options.batch, length,
                                             format_bytes(recomputing.bytes())));
  print_field("free memory", format_bytes(backend->free_bytes()));
  if (options.devices > 1) fmt::print("\n{}", describe_ranks(options.devices, model, method, keeping.plan()));
  print_line(fmt::format("\nOne {} step of {} x {} tokens:", options.pass, options.batch, length));
  fmt::print("{}", ops.costs());
}

}  // namespace tonic
