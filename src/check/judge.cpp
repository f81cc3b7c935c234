#include "check/judge.h"

#include <algorithm>

#include "backend/ref/reference.h"
#include "check/values.h"

namespace tonic {
namespace {

Fault fault_between(const Rig::Result& actual, const Rig::Result& wanted) {
  const int64_t same = std::ranges::mismatch(actual.values, wanted.values).in1 - actual.values.begin();
  if (same == std::ssize(actual.values)) return {};
  return {fmt::format("'{}' has other bits from {} than from {}, at row {} and column {}", actual.name,
                      actual.writer.name, wanted.writer.name, same / actual.cols, same % actual.cols),
          {wanted.writer, actual.writer}};
}

// A row that happens to be short is held to the typical row's length instead of its own.
Fault fault_in_rows(const Rig::Result& actual, const Rig::Result& reference) {
  const int64_t rows = std::ssize(reference.values) / reference.cols;
  const double typical_length = length_of(reference.values) / std::sqrt(rows);
  for (int64_t row = 0; row < rows; ++row) {
    const auto got = std::span(actual.values).subspan(row * actual.cols, actual.cols);
    const auto wanted = std::span(reference.values).subspan(row * actual.cols, actual.cols);
    const double length = std::max(length_of(wanted), typical_length);
    if (std::ranges::equal(got, wanted) || distance(got, wanted) <= actual.tolerance * length) continue;
    return {fmt::format("'{}' from {} is off by {:.2g} in row {} of {}, where {:.2g} is allowed", actual.name,
                        actual.writer.name, distance(got, wanted) / length, row, rows, actual.tolerance),
            {actual.writer}};
  }
  return {};
}

Fault first_fault(const Results& results, const auto& fault_at) {
  for (size_t i = 0; i < results.size(); ++i) {
    if (Fault fault = fault_at(i)) return fault;
  }
  return {};
}

}  // namespace

Fault fault_beside_reference(const Results& actual, const Results& reference) {
  return first_fault(actual, [&](size_t i) { return fault_in_rows(actual[i], reference[i]); });
}

Fault fault_in_bits(const Results& actual, const Results& wanted) {
  return first_fault(actual, [&](size_t i) { return fault_between(actual[i], wanted[i]); });
}

Fault fault_among_namesakes(const Results& results) {
  return first_fault(results, [&](size_t i) {
    return fault_between(results[i], *std::ranges::find(results, results[i].name, &Rig::Result::name));
  });
}

Fault judge(Backend& backend, DType dtype, const OpCase& op_case) {
  const auto results_on = [&](Backend& runner, DType storage, Fusion fusion) {
    Rig other(runner, storage, dtype, backend.info());
    op_case.build(other);
    return other.run(fusion);
  };
  Rig rig(backend, dtype);
  op_case.build(rig);
  Fault fault;
  try {
    const Results actual = rig.run();
    switch (op_case.standard) {
      case Standard::reference:
        fault = fault_beside_reference(actual, results_on(*open_reference_backend(), DType::f64, Fusion::on));
        break;
      case Standard::namesakes:
        fault = fault_among_namesakes(actual);
        break;
      case Standard::unfused:
        fault = fault_in_bits(results_on(backend, dtype, Fusion::off), actual);
        break;
    }
  } catch (const StrayWrite& stray) {
    fault = {stray.what(), {stray.writer}};
  }
  if (fault) fault.suspects.insert(fault.suspects.end(), rig.kernels().begin(), rig.kernels().end());
  return fault;
}

}  // namespace tonic
