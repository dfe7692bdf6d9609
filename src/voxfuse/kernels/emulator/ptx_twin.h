// This file has a host twin of each function in common/ptx.cuh, and is included ahead of a kernel's source.
#pragma once
#include "../common/base.cuh"
#include "machine.h"

// These are the float functions of <math.h>. Parsing that header would take longer than building most kernels does.
extern "C" {
using OneFloat = float(float) noexcept;
using TwoFloats = float(float, float) noexcept;
OneFloat acosf, acoshf, asinf, asinhf, atanf, atanhf, cbrtf, ceilf, cosf, coshf, erfcf, erff, exp2f, expf, expm1f,
    fabsf;
OneFloat floorf, lgammaf, log10f, log1pf, log2f, logf, rintf, roundf, sinf, sinhf, sqrtf, tanf, tanhf, truncf;
TwoFloats atan2f, copysignf, fmaxf, fminf, fmodf, hypotf, powf;
}

namespace voxfuse {

using emulator::arrive, emulator::block_index, emulator::shared_base, emulator::sync_block, emulator::thread_index;
using emulator::finish_copies, emulator::init_barrier, emulator::fence_async_proxy, emulator::wait_phase,
    emulator::widen_half;
using emulator::wgmma_begin, emulator::wgmma_commit, emulator::wgmma_wait;

inline unsigned float_bits(float value) {
  unsigned bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float bits_float(unsigned bits) {
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

inline void sync_warp() { emulator::shuffle(0, 0); }
inline void sync_named(int barrier, int threads) { emulator::named_barrier(barrier, threads, true); }
inline void arrive_named(int barrier, int threads) { emulator::named_barrier(barrier, threads, false); }
inline int uniform(int value) { return emulator::shuffle(value, 0); }
inline float shuffle_xor(float value, int mask) {
  return bits_float(emulator::shuffle(float_bits(value), (thread_index() % kWarp) ^ mask));
}

template <int Registers>
void release_registers() {}
template <int Registers>
void claim_registers() {}

// Rounds to nearest even, clearing the `dropped` lowest bits.
inline unsigned round_bits(float value, int dropped) {
  const unsigned bits = float_bits(value), mask = (1u << dropped) - 1;
  return (value == value ? bits + mask / 2 + (bits >> dropped & 1) : 0x7fffffffu) & ~mask;
}

inline float round_tf32(float value) { return bits_float(round_bits(value, 13)); }

template <class T>
unsigned narrow_pair(float low, float high) {
  if (kSame<T, Half>) return emulator::narrow_half(low) | unsigned(emulator::narrow_half(high)) << 16;
  return round_bits(low, 16) >> 16 | round_bits(high, 16);
}

template <class T>
unsigned fma_pair(unsigned a, unsigned b, unsigned c) {
  const auto at = [](unsigned pair, int shift) {
    return kSame<T, Half> ? widen_half(pair >> shift) : bits_float(pair >> shift << 16);
  };
  return narrow_pair<T>(at(a, 0) * at(b, 0) + at(c, 0), at(a, 16) * at(b, 16) + at(c, 16));
}

template <class T>
float widen_byte(unsigned short bits) { return emulator::float8_value(bits); }

// Finds the nearest of the 127 finite magnitudes, and the even one of two.
template <class T>
unsigned narrow_to_bytes(float low, float high) {
  const auto nearest = [](float value) {
    unsigned bits = value == value ? 0 : 0x7f;
    for (; bits < 0x7e; ++bits) {
      const float middle = (emulator::float8_value(bits) + emulator::float8_value(bits + 1)) / 2;
      if (fabsf(value) < middle || (fabsf(value) == middle && bits % 2 == 0)) break;
    }
    return bits | (value == value ? float_bits(value) >> 31 << 7 : 0);
  };
  return nearest(low) | nearest(high) << 8;
}

inline float flushed(float a) { return fabsf(a) < 0x1p-126f ? copysignf(0, a) : a; }
inline float flushing_exp2(float a) { return flushed(exp2f(a)); }
inline float flushing_reciprocal(float a) { return flushed(1 / flushed(a)); }
inline float approximate_reciprocal(float a) { return 1 / a; }
inline float approximate_rsqrt(float a) { return 1 / sqrtf(a); }
inline float max_keeping_nan(float a, float b) { return a != a || b != b ? a + b : fmaxf(a, b); }
inline float min_keeping_nan(float a, float b) { return a != a || b != b ? a + b : fminf(a, b); }

template <int Bytes, bool WholeLines = true>
Packet<Bytes> load_global(const void* from, bool wanted) {
  Packet<Bytes> packet = {};
  if (wanted) emulator::read_global(&packet, from, Bytes);
  return packet;
}

template <int Bytes>
void store_global(void* to, const Packet<Bytes>& packet, bool wanted) {
  if (wanted) emulator::write_global(to, &packet, Bytes);
}

template <class T>
void store_shared(unsigned to, const T& value, bool wanted) {
  if (wanted) emulator::write_shared(to, &value, sizeof value);
}

template <class T = float>
T load_shared(unsigned from) {
  T value;
  emulator::read_shared(&value, from, sizeof value);
  return value;
}

template <int Bytes, bool WholeLines = true>
void start_copy(unsigned to, const char* from, bool wanted) {
  emulator::start_copy(to, wanted ? from : nullptr, Bytes);
}

template <int Threads>
void copy_to_shared(unsigned to, const char* from, int bytes, unsigned barrier, int rank) {
  if (rank == 0) emulator::bulk_copy(to, from, bytes, barrier);
}

template <int Matrices, bool Transposed = false>
Words<Matrices> load_matrices(unsigned row) {
  Words<Matrices> words;
  emulator::load_matrices(words.at, Matrices, Transposed, row);
  return words;
}

template <class T>
constexpr emulator::Operand kOperand = kSame<T, float>    ? emulator::Operand::kTf32
                                       : kSame<T, Half>   ? emulator::Operand::kHalf
                                       : kSame<T, Float8> ? emulator::Operand::kFloat8
                                                          : emulator::Operand::kBFloat16;

template <class T>
void mma(float* d, const Words<4>& a, const Words<2>& b) { emulator::mma(kOperand<T>, d, a.at, b.at); }

inline void pin(float&) {}

template <class T, int N>
void wgmma(float* d, unsigned long long a, unsigned long long b, int accumulate) {
  static_assert(N % 8 == 0 && N <= 256);
  emulator::wgmma(kOperand<T>, N, d, a, b, accumulate);
}

template <class T, int N>
void wgmma_transposed(float* d, const Words<4>& a, unsigned long long b) {
  static_assert(N % 8 == 0 && N <= 256 && sizeof(T) == 2);
  emulator::wgmma_transposed(kOperand<T>, N, d, a.at, b);
}

}  // namespace voxfuse
