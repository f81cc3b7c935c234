#include "runtime/drafter_source.h"

#include <algorithm>

#include <fmt/format.h>

#include "checkpoint/presets.h"
#include "core/error.h"

namespace tonic {
namespace {

void require_suited(const ModelSource& drafter, const ModelSource& target) {
  const ModelSpec& own = drafter.spec();
  if (!own.drafter) return require_same_tokens(drafter, target, "--draft");
  const ModelSpec& spec = target.spec();
  const auto require_that = [&](bool holds, std::string_view what, int64_t wanted, int64_t found) {
    require(holds, "the drafter {} was made for another model: it needs {} {}, and {} has {}", drafter.name(),
            what, wanted, target.name(), found);
  };
  const bool shares_tables = !own.drafter->has_embedding || !own.drafter->has_head;
  for (const int64_t width : {own.drafter->state_width, shares_tables ? own.hidden : spec.hidden})
    require_that(width == spec.hidden, "a hidden size of", width, spec.hidden);
  require_that(own.vocabulary == spec.vocabulary, "a vocabulary of", own.vocabulary, spec.vocabulary);
  const int layers = static_cast<int>(spec.layers.size());
  const int least = own.drafter->taps.empty() ? 3 : std::ranges::max(own.drafter->taps);
  require_that(layers >= least, "a number of layers of at least", least, layers);
}

}  // namespace

DrafterSource::DrafterSource(const ModelSource& target, DraftOptions options, const std::string& target_dtype)
    : options_(std::move(options)) {
  const std::string& name = options_.drafter;
  require(name != "none" || options_.tokens == 0, "--draft-tokens has no use with --draft none");
  if (options_.dtype.empty()) options_.dtype = target_dtype;
  if (name == "none" || name == "ngram") return;
  if (is_automatic()) {
    try {
      source_ = target.mtp_head();
    } catch (const Error& error) {
      go_without(error);
    }
    return;
  }
  if (name == "block" && options_.allows_preset) {
    source_ = ModelSource::of_preset("a random DSpark drafter", block_drafter_config(target.spec(), {}));
    return;
  }
  require(options_.allows_preset || exists(Path(name)) || name.find('/') != std::string::npos,
          "--draft is auto, none, ngram or a model, but there is no model folder {}", name);
  source_ = options_.allows_preset && is_preset(name) ? ModelSource::open_or_preset(name, "")
                                                      : ModelSource::open_any(name);
  require_suited(*source_, target);
}

// Nobody asked for it by name, so the model runs without it.
void DrafterSource::go_without(const std::exception& error) {
  fmt::print(stderr, "The model's MTP head is not used: {}\n", error.what());
  source_.reset();
}

// A smaller model's vocabulary may be padded less than its target's. The rows that it lacks stay zero.
std::unique_ptr<Model> DrafterSource::load(const LoadedModel& target) try {
  if (!source_) return nullptr;
  ModelFormat format = source_->format(options_.dtype);
  format.activations = target.model->format().activations;
  format.context = target.model->format().context;
  ModelSpec spec = source_->spec();
  spec.vocabulary = std::max(spec.vocabulary, target.model->spec().vocabulary);
  require(!spec.learned_positions || spec.context >= format.context,
          "the drafter {} has a context of only {} tokens: lower --max-model-len", source_->name(),
          spec.context);

  auto model = std::make_unique<Model>(*target.backend, spec, format);
  constexpr int64_t kRoomForCache = 3;  // Times its own size, which an automatic drafter must leave.
  require_memory(*target.backend, model->bytes() * target.sharers * (is_automatic() ? 1 + kRoomForCache : 1),
                 source_->name(), [](int64_t) { return "--draft-dtype int4 makes it smaller"; });
  model->allocate();
  source_->load_into(*model);
  return model;
} catch (const Error& error) {
  if (!is_automatic() || target.communicator) throw;
  go_without(error);
  return nullptr;
}

EngineOptions DrafterSource::amend(EngineOptions engine) const {
  engine.drafts_on_host = options_.drafter != "none";
  engine.fixed_drafts = options_.tokens;
  return engine;
}

std::string DrafterSource::describe() const {
  if (options_.drafter == "none") return {};
  return source_ ? fmt::format("{} and lookup", source_->name()) : "lookup";
}

}  // namespace tonic
