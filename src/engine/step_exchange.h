#pragma once

#include <array>
#include <functional>
#include <vector>

#include "engine/runner.h"
#include "model/serving.h"

namespace tonic {

// Carries steps to the device and their tokens back, with one copy each way. Each of two steps has a mirror
// of the device's side in pinned memory, so the host waits for nothing but the tokens.
//
//   the batch's header  tokens, logprobs, top tokens, top logprobs | unused | controls, output rows
//   the batch           ...
class StepExchange {
 public:
  StepExchange(Backend& backend, Pool& pool, const Limits& limits, Batch::Extras extras = {});

  const Batch& batch() const { return batch_; }
  SamplingHead head(int64_t outputs) const;

  // Where a drafter's step leaves its tokens, which is where the model's leaves its own.
  Tensor drafts(int64_t count) const { return batch_.words().view(0, count, 1); }

  // For such a step, in place of send(). Only the first of its tokens are wanted.
  void expect_drafts(int64_t count);

  // These go before and after the run of a program with that many rows and outputs.
  void send(const Step& step, int64_t rows, int64_t outputs);
  void request_tokens();

  // Of the older step.
  std::vector<Token> receive();

 private:
  struct Mirror {
    DeviceMemory memory;
    int64_t outputs = 0;
    std::vector<int32_t> alternatives;  // For each output that is wanted.
    std::function<void()> await;

    int32_t* words() const { return reinterpret_cast<int32_t*>(memory.get()); }
  };

  Mirror& next_mirror(bool is_ahead, int64_t outputs);
  int64_t first_control(int64_t outputs) const;

  Backend& backend_;
  int64_t header_;
  Batch batch_;
  std::array<Mirror, 2> mirrors_;
  int64_t sent_ = 0;
  int64_t received_ = 0;
};

// Copies some of a batch's words from their mirror in pinned memory.
void enqueue_ranges(Backend& backend, const Batch& batch, const DeviceMemory& mirror,
                    std::span<const Batch::Range> ranges);

}  // namespace tonic
