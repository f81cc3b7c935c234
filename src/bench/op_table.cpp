#include "bench/op_table.h"

#include <algorithm>
#include <array>

#include <fmt/core.h>

#include "bench/timing.h"
#include "core/sizes.h"

namespace tonic {
namespace {

std::string matrix(const Tensor& tensor) { return fmt::format("{}x{}", tensor.rows, tensor.cols); }

// The extents that decide an op's cost. For a product they are tokens x outputs x inputs.
struct ShapeOf {
  template <class TypedOp>
  std::string operator()(TypedOp op) const {
    if constexpr (FusedOp<TypedOp>) {
      return (*this)(std::get<0>(op.parts()));
    } else {
      return matrix(std::get<0>(op.operands()));
    }
  }
  std::string operator()(const ResidualNorm& op) const { return (*this)(op.norm); }
  std::string operator()(const GluCast& op) const { return (*this)(op.cast); }
  std::string operator()(const Gather& op) const { return matrix(op.out); }
  std::string operator()(const Linear& op) const { return product(op.x.rows, op.out.cols, op.x); }
  std::string operator()(const FusedLinear& op) const { return (*this)(op.linear); }
  std::string operator()(const LinearInputGrad& op) const {
    return product(op.d_out.rows, op.d_out.cols, op.weight);
  }
  std::string operator()(const LinearWeightGrad& op) const {
    return product(op.d_out.rows, op.d_out.cols, op.x);
  }
  std::string operator()(const Fp8Gemm& op) const { return product(op.a.rows, op.b.rows, op.a); }
  std::string operator()(const Cast& op) const {
    return matrix(op.x) + (op.out && op.transposed ? " both ways" : "");
  }
  std::string operator()(const AdamW& op) const { return matrix(op.master); }

  static std::string product(int64_t tokens, int64_t outputs, const Tensor& inputs) {
    return fmt::format("{}x{}x{}", tokens, outputs, inputs.cols);
  }
};

using Cells = std::vector<std::string>;

// The three columns of names go to the left, and figures to the right.
std::string align(const std::vector<Cells>& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const Cells& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Cells& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      text += i < 3 ? fmt::format("{:<{}}", row[i], widths[i]) : fmt::format("{:>{}}", row[i], widths[i]);
      text += i + 1 < row.size() ? "  " : "\n";
    }
  }
  return text;
}

}  // namespace

OpTable::Line& OpTable::add(const Executable::Step& step, int64_t context, int64_t runs) {
  const Line key{std::string(name_of(step.op)), std::visit(ShapeOf{}, step.op), step.kernel.name};
  const auto found = std::ranges::find_if(lines_, [&](const Line& line) {
    return line.op == key.op && line.shape == key.shape && line.kernel == key.kernel;
  });
  Line& line = found != lines_.end() ? *found : lines_.emplace_back(key);
  const Cost cost = cost_of(step.op, context);
  line.in_fp8 = std::holds_alternative<Fp8Gemm>(step.op);
  line.calls += runs;
  line.cost.bytes += cost.bytes * runs;
  line.cost.flops += cost.flops * runs;
  return line;
}

void OpTable::count(const Executable& executable, int64_t context) {
  for (const Executable::Step& step : executable.steps()) add(step, context, 1);
}

void OpTable::profile(const Executable& executable, int64_t context, int64_t runs) {
  const std::array trials = {executable.time_steps(), executable.time_steps(), executable.time_steps()};
  for (size_t i = 0; i < executable.steps().size(); ++i) {
    const double seconds = median({trials[0][i], trials[1][i], trials[2][i]});
    add(executable.steps()[i], context, runs).seconds += seconds * runs;
  }
}

OpTable::Line OpTable::total() const {
  Line total{.op = "total"};
  for (const Line& line : lines_) {
    total.calls += line.calls;
    total.cost.bytes += line.cost.bytes;
    total.cost.flops += line.cost.flops;
    total.seconds += line.seconds;
  }
  return total;
}

std::string OpTable::costs() const {
  std::vector<Line> lines = lines_;
  lines.push_back(total());
  std::vector<Cells> rows = {{"op", "shape", "kernel", "calls", "bytes", "GFLOP"}};
  for (const Line& line : lines) {
    rows.push_back({line.op, line.shape, line.kernel, std::to_string(line.calls),
                    format_bytes(static_cast<int64_t>(line.cost.bytes)),
                    line.cost.flops > 0 ? fmt::format("{:.3f}", line.cost.flops / 1e9) : "-"});
  }
  return align(rows);
}

std::string OpTable::timings(const std::optional<Ceilings>& ceilings) const {
  std::vector<Line> lines = lines_;
  std::ranges::stable_sort(lines, std::greater{}, &Line::seconds);
  lines.push_back(total());
  std::vector<Cells> rows = {{"op", "shape", "kernel", "calls", "ms", "share", "GB/s", "TFLOP/s"}};
  if (ceilings) rows[0].insert(rows[0].end(), {"floor ms", "of ceiling"});
  for (double floors = 0; const Line& line : lines) {
    Cells& row = rows.emplace_back(
        Cells{line.op, line.shape, line.kernel, std::to_string(line.calls),
              fmt::format("{:.3f}", line.seconds * 1e3),
              fmt::format("{:.1f}%", line.seconds / lines.back().seconds * 100),
              fmt::format("{:.1f}", line.cost.bytes / line.seconds / 1e9),
              line.cost.flops > 0 ? fmt::format("{:.3f}", line.cost.flops / line.seconds / 1e12) : "-"});
    if (!ceilings) continue;
    const double flops = line.in_fp8 ? ceilings->fp8_flops : ceilings->flops;
    const double floor = &line == &lines.back()
                             ? floors
                             : std::max(line.cost.bytes / ceilings->bytes, line.cost.flops / flops);
    floors += floor;
    row.insert(row.end(),
               {fmt::format("{:.3f}", floor * 1e3), fmt::format("{:.0f}%", floor / line.seconds * 100)});
  }
  return align(rows);
}

}  // namespace tonic
