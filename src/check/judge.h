#pragma once

// Holds a case's results to its standard.

#include "check/cases.h"

namespace tonic {

struct Fault {
  std::string what;              // Empty if there is none.
  std::vector<Kernel> suspects;  // The likeliest first.

  explicit operator bool() const { return !what.empty(); }
};

using Results = std::vector<Rig::Result>;

// Each gives the first fault that it finds.
Fault fault_beside_reference(const Results& actual, const Results& reference);
Fault fault_in_bits(const Results& actual, const Results& wanted);
Fault fault_among_namesakes(const Results& results);

// Runs the case. After the kernels that wrote a wrong result, all the others that ran are suspects too.
Fault judge(Backend& backend, DType dtype, const OpCase& op_case);

}  // namespace tonic
