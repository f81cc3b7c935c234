#pragma once

// Parquet is read by Apache Arrow, which is tens of megabytes. So it is linked into a module,
// parquet_module.cpp, that is loaded for the first such file. This is all that the two sides share.

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "data/records/record_layout.h"

namespace tonic {

// The parts are the row groups, and each row is an item of the selected columns.
class ParquetSplitter : public Splitter {
 public:
  virtual std::vector<RecordField> columns() const = 0;
  virtual void select(const std::vector<std::string>& names) = 0;
};

using ReadBytes = std::function<void(int64_t offset, std::span<char> out)>;

// Throws BadData if it is not Parquet. The caller owns the result.
extern "C" ParquetSplitter* tonic_open_parquet(int64_t size, const ReadBytes& read);

}  // namespace tonic
