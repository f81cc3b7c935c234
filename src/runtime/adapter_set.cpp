#include "runtime/adapter_set.h"

#include <algorithm>

#include <boost/algorithm/string/replace.hpp>

#include "checkpoint/nan_check.h"
#include "checkpoint/peft/trained_adapter.h"
#include "core/error.h"
#include "train/run/checksums.h"

namespace tonic {
namespace {

// Of a path that is canonical, as is the folder's.
bool lies_within(const Path& path, const Path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

}  // namespace

NamedAdapter::NamedAdapter(std::string own_name, const ModelSource& base, const Path& folder)
    : name(std::move(own_name)), source(base.with_adapter(folder)), lora(plain_lora(*source.checkpoint())) {
  verify_weights(folder);
  begin_nan_check(source.checkpoint()->adapter()->files()).get();
}

AdapterBank::Contents NamedAdapter::contents_for(const AdapterBank& bank) const {
  require(bank.has_room_for(lora), "the adapter {} has a higher rank than --max-lora-rank allows", name);
  return bank.contents_of(lora, adapter_rows(*source.checkpoint()->adapter(), source.config(), lora));
}

AdapterSet::AdapterSet(const ModelSource& base, AdapterSetOptions options)
    : base_(base), options_(std::move(options)) {
  for (const std::string& module : options_.modules) {
    const size_t sign = module.find('=');
    require(sign > 0 && sign < module.size() - 1, "--lora-modules takes NAME=PATH, not {}", module);
    const std::string name = module.substr(0, sign);
    require(std::ranges::count(listed_, name, &NamedAdapter::name) == 0,
            "--lora-modules: the name {} is given twice", name);
    listed_.emplace_back(name, base, model_folder(module.substr(sign + 1), Needs::everything));
  }
  require(options_.folder.empty() || is_directory(Path(options_.folder)), "--lora-dir: there is no folder {}",
          options_.folder);
}

std::unique_ptr<AdapterBank> AdapterSet::load(const LoadedModel& base) const {
  std::vector<LoraSpec> shapes;
  std::ranges::transform(listed_, std::back_inserter(shapes), &NamedAdapter::lora);
  const bool loads_later = !options_.folder.empty();
  require(!loads_later || !base.communicator, "--lora-dir does not go with --tensor-parallel-size");
  if (loads_later) shapes.push_back({.rank = options_.most_rank, .alpha = 1});
  if (shapes.empty()) return nullptr;

  const int slots = static_cast<int>(listed_.size()) + (loads_later ? options_.spare_slots : 0);
  auto bank = std::make_unique<AdapterBank>(*base.model, slots, shapes);
  require_memory(*base.backend, bank->bytes() * base.sharers, fmt::format("room for {} adapters", slots));
  bank->allocate();
  for (int slot = 0; const NamedAdapter& adapter : listed_) bank->upload(++slot, adapter.contents_for(*bank));
  return bank;
}

// A path that leads outside gets the same answer as one that leads nowhere. Nothing is downloaded.
NamedAdapter AdapterSet::open_within_folder(std::string name, const std::string& path) const {
  const Path folder = canonical(Path(options_.folder));
  std::error_code failure;
  const Path asked = canonical(folder / path, failure);
  require(!failure && lies_within(asked, folder) && is_directory(asked),
          "the server's --lora-dir has no folder {}", path);
  const Path chosen = canonical(model_folder(asked, Needs::everything));
  require(lies_within(chosen, folder), "the server's --lora-dir has no folder {}", path);
  return {std::move(name), base_, chosen};
}

std::string AdapterSet::without_local_paths(std::string message) const {
  boost::replace_all(message, canonical(Path(options_.folder)).string(), "--lora-dir");
  if (base_.checkpoint() != nullptr)
    boost::replace_all(message, base_.checkpoint()->path().string(), base_.name());
  return message;
}

}  // namespace tonic
