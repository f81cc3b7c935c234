#pragma once

#include <vector>

#include "ops/pool.h"
#include "spec/model_spec.h"

namespace tonic {

// What attention looks up by position, as in QkvPrepare.
struct PositionTables {
  Tensor rotary;
  Tensor query_scales;
};

// For each layer. Layers that rotate alike share their tables, and those that do not attend have none.
std::vector<PositionTables> declare_position_tables(Pool& pool, const ModelSpec& spec, DType dtype,
                                                    int64_t context);

void upload_position_tables(Backend& backend, const ModelSpec& spec,
                            const std::vector<PositionTables>& tables);

}  // namespace tonic
