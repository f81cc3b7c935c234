#pragma once

// The cases that every back end must pass. The tests run them all, and `tonic check` the quick ones.

#include <functional>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "check/rig.h"

namespace tonic {

constexpr float kEps = 1e-5F;

// What a case's results are held to.
enum class Standard : uint8_t {
  reference,  // Those of the float64 back end, within their tolerances.
  namesakes,  // The bits of the first result that has the same name.
  unfused,    // The bits that they have without fusion.
};

struct OpCase {
  std::string name;
  std::function<void(Rig&)> build;
  Standard standard = Standard::reference;
};

struct OpCases : std::vector<OpCase> {
  OpCase& add(const char* name, const std::string& shape, auto build, const auto&... arguments) {
    push_back({fmt::format("{}_{}", name, shape), [=](Rig& rig) { build(rig, arguments...); }});
    return back();
  }
};

void add_row_cases(OpCases& cases);
void add_product_cases(OpCases& cases);
void add_attention_cases(OpCases& cases);
void add_delta_net_cases(OpCases& cases);
void add_routing_cases(OpCases& cases);
void add_library_cases(OpCases& cases);

// Those that hold a DeltaNet's bits to its own, in any pieces.
OpCases delta_net_equalities();

// All of those, which are held to the reference.
OpCases reference_cases();

// Only for a GPU, in bf16.
OpCase fp8_training_case();

}  // namespace tonic
