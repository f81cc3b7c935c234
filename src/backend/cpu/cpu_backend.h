#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "ops/backend.h"

namespace tonic {

// The numerics contract holds within one instruction set. Two of them may differ in the last bits.
enum class CpuIsa : uint8_t { portable, avx2, avx512, avx512_bf16 };

std::string_view name_of(CpuIsa isa);

// Those that this machine can run, best first.
std::vector<CpuIsa> supported_cpu_isas();

// Zero `threads` means one for each usable core.
std::unique_ptr<Backend> open_cpu_backend(int threads, CpuIsa isa);

}  // namespace tonic
