#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/files.h"

namespace tonic {

// A new event file, in the form that TensorBoard reads: length-prefixed, checksummed `Event` messages.
class TensorBoardLog {
 public:
  // Tells TensorBoard to forget what earlier files say of `first_step` and later steps.
  TensorBoardLog(const Path& folder, int64_t first_step);

  void add_scalar(std::string_view tag, double value);
  void add_text(std::string_view tag, std::string_view text);

  // Writes what was added since the last call, as one event.
  void commit(int64_t step);

 private:
  void write_event(int64_t step, const std::string& body);

  OutputFile file_;
  std::string summary_;
};

}  // namespace tonic
