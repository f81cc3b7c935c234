#include "checkpoint/nan_check.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/error.h"
#include "core/host.h"
#include "core/thread_pool.h"

namespace tonic {
namespace {

// Without its sign, a NaN has larger bits than infinity.
template <class Bits>
bool any_above(std::string_view bytes, Bits infinity) {
  Bits largest = 0;
  for (size_t at = 0; at < bytes.size(); at += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, bytes.data() + at, sizeof bits);
    largest = std::max<Bits>(largest, bits & std::numeric_limits<Bits>::max());
  }
  return largest > infinity;
}

bool holds_nan(StoredType type, std::string_view bytes) {
  if (type == StoredType::f32) return any_above<int32_t>(bytes, 0x7f800000);
  if (type == StoredType::bf16) return any_above<int16_t>(bytes, 0x7f80);
  return type == StoredType::f16 && any_above<int16_t>(bytes, 0x7c00);
}

}  // namespace

std::future<void> begin_nan_check(const TensorFiles& files) {
  return std::async(std::launch::async, [&files] {
    constexpr size_t kStretchBytes = 4 << 20;
    std::vector<std::pair<const StoredTensor*, size_t>> stretches;
    for (const auto& [name, tensor] : files.tensors()) {
      for (size_t at = 0; at < tensor.bytes.size(); at += kStretchBytes) stretches.emplace_back(&tensor, at);
    }
    ThreadPool(std::max(usable_cores() / 2, 1))
        .for_each(std::ssize(stretches), [&](int64_t index, int /*worker*/) {
          const auto [tensor, at] = stretches[index];
          require(!holds_nan(tensor->type, tensor->bytes.substr(at, kStretchBytes)), "{} holds NaN",
                  tensor->origin);
        });
  });
}

void require_finite(std::span<const float> values, const std::string& tensor, int64_t first) {
  const auto found = std::ranges::find_if_not(values, [](float value) { return std::isfinite(value); });
  if (found != values.end())
    fail("tensor {} holds {} at element {}", tensor, *found, first + (found - values.begin()));
}

}  // namespace tonic
