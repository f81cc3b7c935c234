#include "core/dtype.h"

#include <cstring>
#include <type_traits>

namespace tonic {

void convert(const void* source, DType from, void* target, DType to, int64_t count) {
  if (count == 0) return;
  if (from == to) {
    std::memcpy(target, source, count * size_of(from));
    return;
  }
  visit_dtype(from, [&]<class From>(From) {
    visit_dtype(to, [&]<class To>(To) {
      using Via = std::conditional_t<std::is_arithmetic_v<From> && std::is_arithmetic_v<To>, double, float>;
      for (int64_t i = 0; i < count; ++i) {
        From value;  // Tensors in a mapped file need not be aligned.
        std::memcpy(&value, static_cast<const std::byte*>(source) + i * sizeof(From), sizeof(From));
        static_cast<To*>(target)[i] = static_cast<To>(static_cast<Via>(value));
      }
    });
  });
}

}  // namespace tonic
