#pragma once

// Choosing how a step goes through the device, before anything is allocated.

#include <memory>

#include "train/run/settings.h"
#include "train/step/trainer.h"

namespace tonic {

// Refuses a step so large that even planning it would take long.
void require_step_size(int64_t sequences, int64_t seq_len);

// The trainer that takes the fewest passes a step and fits the device's free memory, not yet allocated. Only
// settings that are automatic are chosen, and the micro-batch no larger than `micro_batch_hint`, if positive.
// On the host, --max-memory covers `data_bytes` too. If nothing fits, the error says what would.
std::unique_ptr<Trainer> fit_trainer(Backend& backend, const ModelSpec& spec, const Method& method,
                                     const Settings& settings, int64_t micro_batch_hint = 0,
                                     int64_t data_bytes = 0);

// `settings.seq_len` if a step of such sequences can be made to fit, else the longest power of two that can,
// else a short one.
int64_t longest_fitting_sequence(Backend& backend, const ModelSpec& spec, const Method& method,
                                 const Settings& settings, int64_t data_bytes);

// The host memory that training a tokenizer may take. The result depends on it, so it moves in large steps.
int64_t tokenizer_memory(const Settings& settings);

// The most of the device's memory that will be in use, asked before allocating. On the host, that includes
// what the process holds already.
int64_t expected_peak_bytes(const Trainer& trainer);

}  // namespace tonic
