#pragma once

// The table of cases that every back end must pass.

#include <functional>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "ops/rig.h"

namespace tonic {

constexpr float kEps = 1e-5F;

struct OpCase {
  std::string name;
  std::function<void(Rig&)> build;
};

struct OpCases : std::vector<OpCase> {
  void add(const char* name, const std::string& shape, auto build, const auto&... arguments) {
    push_back({fmt::format("{}_{}", name, shape), [=](Rig& rig) { build(rig, arguments...); }});
  }
};

void add_row_cases(OpCases& cases);
void add_product_cases(OpCases& cases);
void add_attention_cases(OpCases& cases);
void add_routing_cases(OpCases& cases);
void add_library_cases(OpCases& cases);

}  // namespace tonic
