#include "check/checklist.h"

#include <algorithm>
#include <set>

#include "check/equalities.h"
#include "check/judge.h"
#include "ops/avoided_kernel.h"

namespace tonic {
namespace {

// Cases by a part of their names. The first are slow in the reference, and reach no kernel that others miss.
constexpr std::string_view kSlowCases[] = {"300x768",    "2x20011",   "2500x40", "many_rows",   "4x192x64",
                                           "600x144",    "4x72x2880", "8x4x32",  "20x1x8",      "2x1x258",
                                           "window_130", "3000x32",   "33x5x5",  "sample_5003", "x136x2064",
                                           "100x6000",   "4x2x176",   "1x1x320", "attend_330",  "attend_70"};
constexpr std::string_view kF32Cases[] = {"5x64",  "37x101",   "19x67x129", "37x21x19",
                                          "3x1x6", "3x3x7x10", "5x3x1x21"};

bool mentions(const OpCase& op_case, const auto& parts) {
  return std::ranges::any_of(
      parts, [&](std::string_view part) { return op_case.name.find(part) != std::string::npos; });
}

struct Item {
  OpCase op_case;
  DType dtype;
};

std::vector<Item> checklist(const DeviceInfo& device) {
  OpCases cases = reference_cases();
  std::erase_if(cases, [&](const OpCase& op_case) {
    const bool is_sliding = op_case.name.starts_with("attend") && op_case.name.ends_with("_window");
    return is_sliding || mentions(op_case, kSlowCases) ||
           (device.is_host && op_case.name.starts_with("strided"));
  });
  if (!device.is_host) cases.push_back(fp8_training_case());
  add_equality_cases(cases);

  std::vector<Item> items;
  for (const OpCase& op_case : cases) {
    items.push_back({op_case, DType::bf16});
    if (mentions(op_case, kF32Cases)) items.push_back({op_case, DType::f32});
  }
  return items;
}

// Against the reference, the kernel that wrote a wrong result is to blame. Two that disagree have each passed
// that test, so one gives way if it can.
Finding blame(const Item& item, const Fault& fault) {
  const auto end =
      item.op_case.standard == Standard::reference ? fault.suspects.begin() + 1 : fault.suspects.end();
  const auto found =
      std::find_if(fault.suspects.begin(), end, [](const Kernel& one) { return !one.family.empty(); });
  return {.fault = fmt::format("{} in {}: {}", item.op_case.name, name_of(item.dtype), fault.what),
          .avoided = found != end ? std::string(found->family) : fault.suspects.front().name,
          .has_substitute = found != end};
}

}  // namespace

OpCases reference_cases() {
  OpCases cases;
  for (const auto add : {add_row_cases, add_product_cases, add_attention_cases, add_delta_net_cases,
                         add_routing_cases, add_library_cases})
    add(cases);
  return cases;
}

CheckReport check_kernels(Backend& backend) {
  const std::vector<Item> items = checklist(backend.info());
  CheckReport report{.cases = std::ssize(items)};
  std::set<std::string> blamed;
  for (size_t next = 0; next < items.size();) {
    const Item& item = items[next++];
    Fault fault;
    try {
      fault = judge(backend, item.dtype, item.op_case);
    } catch (const AvoidedKernel&) {
      continue;  // Jobs that need it are refused likewise.
    } catch (const Error& error) {
      fail("the check of {} failed in {}: {}", backend.info().description, item.op_case.name, error.what());
    }
    if (!fault) continue;
    const Finding finding = blame(item, fault);
    if (!blamed.insert(finding.avoided).second) continue;
    report.findings.push_back(finding);
    backend.avoid(finding.avoided);
    if (finding.has_substitute) next = 0;  // Other kernels now take cases that have passed.
  }
  return report;
}

}  // namespace tonic
