#include "data/example_set.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "core/host.h"
#include "data/files/fingerprint.h"
#include "data/in_order.h"
#include "data/permutation.h"
#include "data/wording.h"

namespace tonic {
namespace {

// Over all the sources, unless --eval-data names them.
constexpr int64_t kMostHeldOutItems = 256;

// Removes `count` items from all over the list, the same ones whatever the run's seed.
template <class Item>
std::vector<Item> take_sample(std::vector<Item>& items, int64_t count) {
  shuffle(items, Random(0));
  const auto first = items.end() - std::min(count, std::ssize(items));
  std::vector<Item> taken(std::make_move_iterator(first), std::make_move_iterator(items.end()));
  items.erase(first, items.end());
  return taken;
}

}  // namespace

template <class Item>
ExampleSet<Item>::ExampleSet(DataSpec data, const Tokenizer& tokenizer, const StreamOptions& options)
    : data_(std::move(data)), seed_(options.seed) {
  require(data_.weights.empty(), "--weights mixes documents, but an epoch takes each {} once", Item::kNoun);
  data_.form = Item::kForm;
  if (data_.date.empty()) data_.date = today();
  Encoder encoder(data_, &tokenizer, options.vocabulary);
  std::vector<Source> sources = encoder.open_sources(data_);

  const int64_t most_held_out = std::max<int64_t>(kMostHeldOutItems / std::ssize(sources), 1);
  for (const Source& source : sources) {
    SourceInfo& info = sources_.emplace_back();
    std::vector<Item> items = read(source, encoder, options.seq_len, info);
    std::vector<Item> held_out;
    const bool holds_out = options.held_out_share > 0 && data_.eval_sources.empty();
    if (holds_out && source.validation.empty()) {
      held_out = take_sample(items, std::min<int64_t>(options.held_out_share * items.size(), most_held_out));
    } else if (holds_out) {
      Source split = source;
      split.files = source.validation;
      SourceInfo unused;
      std::vector<Item> all = read(split, encoder, options.seq_len, unused);
      held_out = take_sample(all, most_held_out);
    }
    info.summary +=
        fmt::format("; {} held out{}", held_out.empty() ? "none" : std::to_string(held_out.size()),
                    held_out.empty() || source.validation.empty() ? "" : " from the validation split");
    info.weight = static_cast<double>(items.size());
    for (Item& item : items) item.source = std::ssize(sources_) - 1;
    std::ranges::move(items, std::back_inserter(trained_));
    std::ranges::move(held_out, std::back_inserter(held_out_));
  }
  for (SourceInfo& info : sources_) info.weight /= static_cast<double>(trained_.size());

  const size_t trained_sources = sources.size();
  if (!data_.eval_sources.empty())
    std::ranges::move(encoder.open_sources(data_.for_evaluation()), std::back_inserter(sources));
  for (const Source& source : std::span(sources).subspan(trained_sources))
    std::ranges::move(read(source, encoder, options.seq_len, eval_sources_.emplace_back()),
                      std::back_inserter(held_out_));
  fingerprint_ = fingerprint_of(sources, data_, &tokenizer);
}

template <class Item>
std::vector<Item> ExampleSet<Item>::read(const Source& source, Encoder& encoder, int64_t seq_len,
                                         SourceInfo& info) {
  constexpr size_t kRecordsAtOnce = 4096;
  ThreadPool workers(usable_cores());
  std::vector<Record> records;
  std::vector<Item> items;
  int64_t left_out = 0;
  const auto take_records = [&] {
    std::vector<std::optional<Item>> results(records.size());
    workers.for_each(std::ssize(records), [&](int64_t index, int /*worker*/) {
      Record& record = records[index];
      try {
        if (record.kind != Record::broken) results[index] = Item::read(encoder, source, record, seq_len);
      } catch (const Error& error) {
        record.kind = Record::broken;
        record.text = error.what();
      }
    });
    for (size_t index = 0; index < records.size(); ++index) {
      if (results[index]) {
        items.push_back(std::move(*results[index]));
      } else if (records[index].kind == Record::broken) {
        encoder.skip(source, records[index]);
      } else {
        ++left_out;
      }
    }
    records.clear();
  };
  for_each_record(source, [&](Record record) {
    records.push_back(std::move(record));
    if (records.size() == kRecordsAtOnce) take_records();
    return true;
  });
  take_records();

  require(!items.empty() || left_out == 0,
          "{} has no {} with room for an answer in {} tokens (see --seq-len)", source.name, Item::kNoun,
          seq_len);
  require(!items.empty(), "{} has no {}s", source.name, Item::kNoun);
  const int64_t longest = std::ranges::max_element(items, {}, &Item::length)->length();
  longest_ = std::max(longest_, longest);
  has_chats_ |= std::ranges::any_of(items, &Item::is_chat);
  info.name = source.name;
  info.summary =
      fmt::format("{}: {} of up to {} tokens", source.name, counted(std::ssize(items), Item::kNoun), longest);
  if (left_out > 0)
    info.summary += fmt::format("; {} left out, with no answer within {} tokens", left_out, seq_len);
  return items;
}

template <class Item>
double ExampleSet<Item>::mean_of(const std::function<int64_t(const Item&)>& count) const {
  double sum = 0;
  for (const Item& item : trained_) sum += static_cast<double>(count(item));
  return sum / static_cast<double>(trained_.size());
}

template <class Item>
const Item& ExampleSet<Item>::next() {
  const auto [epoch, place] = std::div(dealt_++, std::ssize(trained_));
  if (order_.empty() || place == 0) order_ = permutation(std::ssize(trained_), Random(seed_).fork(epoch));
  return trained_[order_[place]];
}

template <class Item>
Json ExampleSet<Item>::position() const {
  Json position = {{"version", data_.version}, {"date", data_.date}, {"dealt", dealt_}};
  for (const SourceInfo& source : sources_) position["tokens"].push_back(source.tokens_served);
  return position;
}

template <class Item>
void ExampleSet<Item>::seek(const Json& position) try {
  dealt_ = position.at("dealt");
  require(dealt_ >= 0, "the saved position in the data is damaged");
  order_.clear();
  for (size_t index = 0; index < sources_.size(); ++index)
    sources_[index].tokens_served = position.at("tokens").at(index);
} catch (const Json::exception& error) {
  fail("the saved position in the data is damaged: {}", error.what());
}

template class ExampleSet<Question>;
template class ExampleSet<Preference>;

bool begins_with_document(DataSpec data) {
  data.form = RecordForm::question;
  Record::Kind first = Record::broken;
  for_each_record(list_sources(data).front(),
                  [&](const Record& record) { return (first = record.kind) == Record::broken; });
  return first != Record::chat;
}

}  // namespace tonic
