#pragma once

// The text on which a quantizer sees a model at work.

#include <vector>

#include "data/data_spec.h"
#include "data/excerpt.h"
#include "runtime/model_source.h"

namespace tonic {

class CalibrationText {
 public:
  static constexpr int64_t kLongest = 512;  // Tokens of a sequence.

  // From `data`, or if that has no sources written by the model. It has the same tokens each time. Unless
  // `calibrates`, there are only those that are held out.
  CalibrationText(const ModelSource& source, const DataSpec& data, const DeviceOptions& device,
                  bool calibrates);

  // How many tokens it will have for this model, if the data has so many.
  static int64_t tokens_for(const ModelSpec& spec);

  std::vector<Excerpt> fitted() const { return excerpts(held_out_, std::ssize(sequences_)); }
  std::vector<Excerpt> held_out() const { return excerpts(0, held_out_); }

 private:
  using Sequence = std::vector<int32_t>;

  void read(const ModelSource& source, const DataSpec& data, int64_t tokens);
  void generate(const ModelSource& source, const DeviceOptions& device, int64_t tokens);
  std::vector<Excerpt> excerpts(int64_t first, int64_t end) const;

  int64_t length_;
  std::vector<Sequence> sequences_;
  int64_t held_out_ = 0;
};

}  // namespace tonic
