#include "backend/gpu/hip/emulation/instructions.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "backend/gpu/hip/emulation/lanes.h"
#include "core/error.h"
#include "core/floats.h"

namespace tonic::emulation {
namespace {

// The operands of the one wave that is running.
struct Registers {
  uint64_t a[kLanes];
  uint64_t b[kLanes];
  EmulatedFloats sums[kLanes];
  uint64_t result[kLanes];
} registers;

// e4m3fnuz: a sign, four exponent bits with bias 8 and three mantissa bits. 0x80 is NaN.
const std::array<float, 256> kFnuzValues = [] {
  std::array<float, 256> values{};
  for (int code = 0; code < 128; ++code) {
    values[code] = code < 8 ? std::ldexp(code, -10) : std::ldexp(8 + code % 8, code / 8 - 11);
    values[128 + code] = code == 0 ? NAN : -values[code];
  }
  return values;
}();

struct Fnuz {
  uint8_t bits;

  explicit operator float() const { return kFnuzValues[bits]; }
};

// To nearest, ties to even. What would round to more than 240 becomes NaN.
int fnuz_code(float value) {
  const float magnitude = std::abs(value);
  if (!(magnitude < 248)) return 0x80;
  int code = std::upper_bound(&kFnuzValues[0], &kFnuzValues[128], magnitude) - &kFnuzValues[1];
  if (code < 127) {
    const float middle = (kFnuzValues[code] + kFnuzValues[code + 1]) / 2;
    code += magnitude > middle || (magnitude == middle && code % 2 == 1) ? 1 : 0;
  }
  return value < 0 && code != 0 ? code | 0x80 : code;
}

// With n elements in a lane's eight bytes:
//   A[i][k] is element k % n of lane 16 (k / n) + i
//   B[k][j] is element k % n of lane 16 (k / n) + j
//   C[i][j] and D[i][j] are register i % 4 of lane 16 (i / 4) + j
// AMD does not document the order or the precision of the additions. Here they are floats', in order of k.
template <class T>
void multiply_matrices(uint64_t lanes) {
  constexpr int n = 8 / sizeof(T);
  require(lanes == ~uint64_t{0}, "a matrix instruction needs all {} lanes", kLanes);
  float a[4 * n][16];
  float b[4 * n][16];
  float d[16][16];
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto of_a = std::bit_cast<std::array<T, n>>(registers.a[lane]);
    const auto of_b = std::bit_cast<std::array<T, n>>(registers.b[lane]);
    for (int element = 0; element < n; ++element) {
      a[lane / 16 * n + element][lane % 16] = static_cast<float>(of_a[element]);
      b[lane / 16 * n + element][lane % 16] = static_cast<float>(of_b[element]);
    }
    for (int i = 0; i < 4; ++i) d[lane / 16 * 4 + i][lane % 16] = registers.sums[lane][i];
  }
  for (int k = 0; k < 4 * n; ++k) {
    for (int i = 0; i < 16; ++i) {
      for (int j = 0; j < 16; ++j) d[i][j] += a[k][i] * b[k][j];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) registers.sums[lane][i] = d[lane / 16 * 4 + i][lane % 16];
  }
}

template <class T, class Operand>
EmulatedFloats issue_mfma(Operand a, Operand b, EmulatedFloats c) {
  const int me = lane();
  registers.a[me] = std::bit_cast<uint64_t>(a);
  registers.b[me] = std::bit_cast<uint64_t>(b);
  registers.sums[me] = c;
  issue(multiply_matrices<T>);
  return registers.sums[me];
}

// A lane that has left gives zero.
void permute_backwards(uint64_t lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint64_t source = registers.b[lane] / 4 % kLanes;
    registers.result[lane] = (lanes >> source & 1) != 0 ? registers.a[source] : 0;
  }
}

void read_first_lane(uint64_t lanes) {
  std::ranges::fill(registers.result, registers.a[std::countr_zero(lanes)]);
}

void count_votes(uint64_t lanes) {
  uint64_t votes = 0;
  for (int lane = 0; lane < kLanes; ++lane) votes |= (registers.a[lane] & 1) << lane;
  std::ranges::fill(registers.result, votes & lanes);
}

uint64_t exchange(WaveInstruction instruction, uint32_t a, uint32_t b = 0) {
  const int me = lane();
  registers.a[me] = a;
  registers.b[me] = b;
  issue(instruction);
  return registers.result[me];
}

}  // namespace
}  // namespace tonic::emulation

using namespace tonic::emulation;

EmulatedFloats __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(EmulatedBf16s a, EmulatedBf16s b, EmulatedFloats c,
                                                         int, int, int) {
  return issue_mfma<tonic::Bf16>(a, b, c);
}

EmulatedFloats __builtin_amdgcn_mfma_f32_16x16x16f16(EmulatedF16s a, EmulatedF16s b, EmulatedFloats c, int,
                                                     int, int) {
  return issue_mfma<_Float16>(a, b, c);
}

EmulatedFloats __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(int64_t a, int64_t b, EmulatedFloats c, int, int,
                                                          int) {
  return issue_mfma<Fnuz>(a, b, c);
}

int __builtin_amdgcn_ds_bpermute(int address, int word) { return exchange(permute_backwards, word, address); }
int __builtin_amdgcn_readfirstlane(int word) { return exchange(read_first_lane, word); }
uint64_t __builtin_amdgcn_ballot_w64(bool vote) { return exchange(count_votes, vote ? 1 : 0); }
void __builtin_amdgcn_wave_barrier() {
  issue([](uint64_t) {});
}

int __builtin_amdgcn_cvt_pk_fp8_f32(float low, float high, int old, bool into_high_half) {
  const uint32_t pair = fnuz_code(low) | fnuz_code(high) << 8;
  return into_high_half ? (old & 0xffffU) | pair << 16 : (old & 0xffff0000U) | pair;
}

float __builtin_amdgcn_cvt_f32_fp8(int word, int byte) { return kFnuzValues[word >> 8 * byte & 0xff]; }
