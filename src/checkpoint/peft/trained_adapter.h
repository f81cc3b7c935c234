#pragma once

// From a model and its adapter, if it has one, to what LoRA trains, and from that to peft's files.

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "model/adapter/lora.h"

namespace tonic {

// New pairs on the modules that `targets` names: peft's `target_modules` with commas between. Nothing, or
// "all-linear", is every projection as the family stores it. A model with experts has them on attention
// alone.
LoraSpec new_lora(const ModelConfig& config, int64_t rank, double alpha, std::string_view targets);

// Goes on with the model's adapter: with its pairs on projections, its token rows and its `modules_to_save`.
// Whatever else it holds stays as it is.
LoraSpec continued_lora(const Checkpoint& model);

// The pairs of an adapter that has nothing else, and only on dense projections. Otherwise it throws.
LoraSpec plain_lora(const Checkpoint& model);

// Trains these tokens' rows too, in each table where peft can say so beside what the model's adapter holds.
void add_token_rows(LoraSpec& lora, const Checkpoint& model, const std::vector<int32_t>& tokens);

// The tokens that have rows in an adapter that write_adapter() wrote.
std::vector<int32_t> tokens_with_rows(const Adapter& adapter, const ModelConfig& config);

// Reads the trained_tensors() from an adapter, which must outlive the reader.
RowReader adapter_rows(const Adapter& adapter, const ModelConfig& config, const LoraSpec& lora);

// Writes into an existing folder. `read_rows` gives the trained_tensors(). `earlier`, unless null, is the
// adapter that training went on from, whose options and untrained tensors are carried.
void write_adapter(const Path& folder, const ModelConfig& config, const LoraSpec& lora,
                   const AdapterBase& base, const Adapter* earlier, const RowReader& read_rows);

}  // namespace tonic
