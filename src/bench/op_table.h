#pragma once

#include <optional>
#include <string>
#include <vector>

#include "program/executable.h"

namespace tonic {

// The most that a device was seen to do in a second.
struct Ceilings {
  double bytes;
  double flops;
  double fp8_flops;
};

// The work of some programs, with a line for each op, shape and kernel. `context` is as in cost_of(), and
// `runs` is how often the program runs in the step that the table describes.
class OpTable {
 public:
  // Counts a program's ops without running it.
  void count(const Executable& executable, int64_t context);

  // Also runs it a few times, op by op, and takes each op's median time.
  void profile(const Executable& executable, int64_t context, int64_t runs = 1);

  // Calls, bytes and FLOPs, in the order of the program.
  std::string costs() const;

  // Calls, milliseconds, GB/s and TFLOP/s, slowest first. With ceilings, also each op's floor, which is the
  // longer of the times that its bytes and its FLOPs would take at those, and its speed as a share of that.
  std::string timings(const std::optional<Ceilings>& ceilings = {}) const;

 private:
  struct Line {
    std::string op;
    std::string shape;
    std::string kernel;
    int64_t calls = 0;
    Cost cost;
    double seconds = 0;
    bool in_fp8 = false;
  };

  Line& add(const Executable::Step& step, int64_t context, int64_t runs);
  Line total() const;

  std::vector<Line> lines_;
};

}  // namespace tonic
