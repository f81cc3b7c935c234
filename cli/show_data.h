#pragma once

#include <cstdint>
#include <string>

#include "data/data_spec.h"

namespace tonic {

struct ShowDataOptions {
  std::string model;
  DataSpec data;
  std::string chat_template;  // A file.
  int64_t limit = 5;
  bool all = false;
  int64_t rows = 0;     // Zero means documents.
  int64_t seq_len = 0;  // Zero means the model's context.
  uint64_t seed = 0;
  bool time = false;
  bool json = false;
};

void run_show_data(const ShowDataOptions& options);

}  // namespace tonic
