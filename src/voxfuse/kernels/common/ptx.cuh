// This file holds every line of PTX. emulator/ptx_twin.h gives each function here a twin that runs on the CPU.
// Shared memory is addressed by 32-bit byte addresses, as the instructions do.
#pragma once
#include "base.cuh"

#ifdef __CUDACC__
namespace voxfuse {

// ---- Threads ----

VF_DEVICE int thread_index() { return threadIdx.x; }
VF_DEVICE int block_index() { return blockIdx.x; }
VF_DEVICE void sync_block() { __syncthreads(); }
VF_DEVICE void sync_warp() { __syncwarp(); }

VF_DEVICE void sync_named(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

VF_DEVICE void arrive_named(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

VF_DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// Tells the compiler that the warp agrees on a value, so that it can live in a uniform register.
VF_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

template <int Registers>
VF_DEVICE void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers)); }
template <int Registers>
VF_DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers)); }

// ---- Numbers ----

VF_DEVICE unsigned float_bits(float value) { return __float_as_uint(value); }
VF_DEVICE float bits_float(unsigned bits) { return __uint_as_float(bits); }

// Rounds to nearest even, as cuDNN does.
VF_DEVICE float round_tf32(float value) {
  unsigned bits = float_bits(value);
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  bits = value == value ? (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu : 0x7fffe000u;
#endif
  return bits_float(bits);
}

template <class T>
VF_DEVICE unsigned narrow_pair(float low, float high) {
  unsigned pair;
  if constexpr (kSame<T, Half>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Computes a * b + c on both 16-bit numbers of a word, with one rounding.
template <class T>
VF_DEVICE unsigned fma_pair(unsigned a, unsigned b, unsigned c) {
  if constexpr (kSame<T, Half>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

VF_DEVICE float widen_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// These two are templates so that only a kernel which uses them needs a GPU with FP8. A pair fills 16 bits.
template <class T>
VF_DEVICE unsigned narrow_to_bytes(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class T>
VF_DEVICE float widen_byte(unsigned short bits) {
  unsigned halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bits));
  return widen_half(halves);
}

#define VF_UNARY(name, instruction)                          \
  VF_DEVICE float name(float a) {                            \
    asm(instruction " %0, %1;" : "=f"(a) : "f"(a));          \
    return a;                                                \
  }
#define VF_BINARY(name, instruction)                             \
  VF_DEVICE float name(float a, float b) {                       \
    asm(instruction " %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));  \
    return a;                                                    \
  }
VF_UNARY(flushing_exp2, "ex2.approx.ftz.f32")  // Subnormals become zero, which saves three instructions.
VF_UNARY(flushing_reciprocal, "rcp.approx.ftz.f32")
VF_UNARY(approximate_reciprocal, "rcp.approx.f32")
VF_UNARY(approximate_rsqrt, "rsqrt.approx.f32")
VF_BINARY(max_keeping_nan, "max.NaN.f32")
VF_BINARY(min_keeping_nan, "min.NaN.f32")

// ---- Global memory. Accesses are predicated, so that tiles at an edge take no branches. ----

#define VF_IF(condition, instruction) "{ .reg .pred p; setp.ne.b32 p, " condition ", 0; @p " instruction "; }"

// Returns zeros where not `wanted`. With WholeLines a miss fetches its whole line into L2, since another warp will want
// the rest. Where the rest holds channels that the kernel skips, that would double the traffic.
template <int Bytes, bool WholeLines = true>
VF_DEVICE Packet<Bytes> load_global(const void* from, bool wanted) {
  Packet<Bytes> packet = {};
  unsigned* to = packet.at;
  const int p = wanted;
  constexpr int kFetched = WholeLines ? 128 : 64;
  if constexpr (Bytes == 1)
    asm(VF_IF("%2", "ld.global.nc.L2::%3B.u8 %0, [%1]") : "+r"(to[0]) : "l"(from), "r"(p), "n"(kFetched));
  else if constexpr (Bytes == 2)
    asm(VF_IF("%2", "ld.global.nc.L2::%3B.u16 %0, [%1]") : "+r"(to[0]) : "l"(from), "r"(p), "n"(kFetched));
  else if constexpr (Bytes == 4)
    asm(VF_IF("%2", "ld.global.nc.L2::%3B.b32 %0, [%1]") : "+r"(to[0]) : "l"(from), "r"(p), "n"(kFetched));
  else if constexpr (Bytes == 8)
    asm(VF_IF("%3", "ld.global.nc.L2::%4B.v2.b32 {%0, %1}, [%2]")
        : "+r"(to[0]), "+r"(to[1]) : "l"(from), "r"(p), "n"(kFetched));
  else
    asm(VF_IF("%5", "ld.global.nc.L2::%6B.v4.b32 {%0, %1, %2, %3}, [%4]")
        : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3]) : "l"(from), "r"(p), "n"(kFetched));
  return packet;
}

template <int Bytes>
VF_DEVICE void store_global(void* to, const Packet<Bytes>& packet, bool wanted) {
  const unsigned* from = packet.at;
  const int p = wanted;
  if constexpr (Bytes == 2)
    asm volatile(VF_IF("%0", "st.global.u16 [%1], %2") ::"r"(p), "l"(to), "r"(from[0]));
  else if constexpr (Bytes == 4)
    asm volatile(VF_IF("%0", "st.global.b32 [%1], %2") ::"r"(p), "l"(to), "r"(from[0]));
  else if constexpr (Bytes == 8)
    asm volatile(VF_IF("%0", "st.global.v2.b32 [%1], {%2, %3}") ::"r"(p), "l"(to), "r"(from[0]), "r"(from[1]));
  else
    asm volatile(VF_IF("%0", "st.global.v4.b32 [%1], {%2, %3, %4, %5}")
                 ::"r"(p), "l"(to), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]));
}

// ---- Shared memory ----

VF_DEVICE unsigned shared_base() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return __cvta_generic_to_shared(dynamic_shared);
}

VF_DEVICE void store_shared(unsigned to, const Cell& cell, bool wanted) {
  asm volatile(VF_IF("%0", "st.shared.v4.b32 [%1], {%2, %3, %4, %5}")
               ::"r"(int(wanted)), "r"(to), "r"(cell.at[0]), "r"(cell.at[1]), "r"(cell.at[2]), "r"(cell.at[3]));
}

VF_DEVICE void store_shared(unsigned to, float value, bool wanted) {
  asm volatile(VF_IF("%0", "st.shared.f32 [%1], %2") ::"r"(int(wanted)), "r"(to), "f"(value));
}

template <class T = float>
VF_DEVICE T load_shared(unsigned from) {
  T value;
  if constexpr (kSame<T, float>)
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(from));
  else
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.at[0]), "=r"(value.at[1]), "=r"(value.at[2]), "=r"(value.at[3]) : "r"(from));
  return value;
}

// Starts a cp.async from global memory, or of zeros where not `wanted`. It lands by this thread's next finish_copies.
template <int Bytes, bool WholeLines = true>
VF_DEVICE void start_copy(unsigned to, const char* from, bool wanted) {
  // The copy goes through L1, since neighbouring lanes would otherwise each ask L2 for the sector that they share.
  asm volatile("cp.async.ca.shared.global.L2::%4B [%0], [%1], %2, %3;"
               ::"r"(to), "l"(from), "n"(Bytes), "r"(wanted ? Bytes : 0), "n"(WholeLines ? 128 : 64));
}

VF_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Orders this thread's earlier loads and stores of shared memory (the generic proxy) before later wgmma instructions
// and bulk copies (the async proxy). CUTLASS calls it fence_view_async_shared.
VF_DEVICE void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// ---- Barriers in shared memory ----

VF_DEVICE void init_barrier(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

VF_DEVICE void arrive(unsigned barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
}

#if __CUDA_ARCH__ >= 900
#define VF_POLL "mbarrier.try_wait.parity.shared.b64"
#else
#define VF_POLL "mbarrier.test_wait.parity.shared.b64"
#endif

// Returns once the phase of this parity is over. A new barrier counts parity 1 as over.
VF_DEVICE void wait_phase(unsigned barrier, unsigned parity) {
  asm volatile("{ .reg .pred over; again: " VF_POLL " over, [%0], %1; @!over bra again; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

// On sm_120 the cluster form becomes a system call, for which the driver reserves gigabytes. Compilers before CUDA 12.8
// know only that form, but they know no GPU after sm_90 either.
#if __CUDA_ARCH__ >= 1000
#define VF_BULK_COPY "cp.async.bulk.shared::cta"
#else
#define VF_BULK_COPY "cp.async.bulk.shared::cluster"
#endif

// Copies a block of bytes, in bulk where the GPU can. All `Threads` threads call it before they arrive at `barrier`,
// whose phase then also waits for the data.
template <int Threads>
VF_DEVICE void copy_to_shared(unsigned to, const char* from, int bytes, unsigned barrier, int rank) {
#if __CUDA_ARCH__ >= 900
  if (rank == 0) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
    asm volatile(VF_BULK_COPY ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
  }
#else
  for (int at = rank * kCellBytes; at < bytes; at += Threads * kCellBytes)
    start_copy<kCellBytes>(to + at, from + at, true);
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(barrier) : "memory");
#endif
}

// ---- mma.sync. `T` is the operand type; float means TF32. ----

#define VF_LOAD_MATRICES(how)                                                                                     \
  if constexpr (Matrices == 2)                                                                                    \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" how ".shared.b16 {%0, %1}, [%2];"                                \
                 : "=r"(to[0]), "=r"(to[1]) : "r"(row));                                                          \
  else                                                                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];"                        \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row));

// This is ldmatrix. Lane 8i + r names row r of matrix i, which is one cell. Word i of the result is word lane % 4 of
// that matrix's row lane / 4, after the matrix is `Transposed` as 8 x 8 elements of 16 bits.
template <int Matrices, bool Transposed = false>
VF_DEVICE Words<Matrices> load_matrices(unsigned row) {
  Words<Matrices> words;
  unsigned* to = words.at;
  if constexpr (Transposed) {
    VF_LOAD_MATRICES(".trans")
  } else {
    VF_LOAD_MATRICES("")
  }
  return words;
}

#define VF_MMA(shape, types)                                                                                   \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." types ".f32 "                                         \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                               \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[0]), "r"(b.at[1]))

// Computes d (16 x 8, four floats in each thread) += a (16 rows x two cells) * b (8 columns x two cells).
template <class T>
VF_DEVICE void mma(float* d, const Words<4>& a, const Words<2>& b) {
  if constexpr (kSame<T, float>) VF_MMA("m16n8k8", "tf32.tf32");
  else if constexpr (kSame<T, Half>) VF_MMA("m16n8k16", "f16.f16");
  else if constexpr (kSame<T, Float8>) VF_MMA("m16n8k32", "e4m3.e4m3");
  else VF_MMA("m16n8k16", "bf16.bf16");
}

// ---- wgmma ----

// Keeps the compiler from moving uses of an accumulator across the asynchronous instructions.
VF_DEVICE void pin(float& accumulator) { asm volatile("" : "+f"(accumulator)::"memory"); }

VF_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
VF_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
VF_DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Inline PTX names each register, so each N needs its own text. Each macro below adds eight columns.
#define VF_COLUMNS_8(X) X(0, 3, 4, 5, 6)
#define VF_COLUMNS_16(X) VF_COLUMNS_8(X) VF_COMMA_##X X(1, 7, 8, 9, 10)
#define VF_COLUMNS_24(X) VF_COLUMNS_16(X) VF_COMMA_##X X(2, 11, 12, 13, 14)
#define VF_COLUMNS_32(X) VF_COLUMNS_24(X) VF_COMMA_##X X(3, 15, 16, 17, 18)
#define VF_COLUMNS_40(X) VF_COLUMNS_32(X) VF_COMMA_##X X(4, 19, 20, 21, 22)
#define VF_COLUMNS_48(X) VF_COLUMNS_40(X) VF_COMMA_##X X(5, 23, 24, 25, 26)
#define VF_COLUMNS_56(X) VF_COLUMNS_48(X) VF_COMMA_##X X(6, 27, 28, 29, 30)
#define VF_COLUMNS_64(X) VF_COLUMNS_56(X) VF_COMMA_##X X(7, 31, 32, 33, 34)
#define VF_COLUMNS_72(X) VF_COLUMNS_64(X) VF_COMMA_##X X(8, 35, 36, 37, 38)
#define VF_COLUMNS_80(X) VF_COLUMNS_72(X) VF_COMMA_##X X(9, 39, 40, 41, 42)
#define VF_COLUMNS_88(X) VF_COLUMNS_80(X) VF_COMMA_##X X(10, 43, 44, 45, 46)
#define VF_COLUMNS_96(X) VF_COLUMNS_88(X) VF_COMMA_##X X(11, 47, 48, 49, 50)
#define VF_COLUMNS_104(X) VF_COLUMNS_96(X) VF_COMMA_##X X(12, 51, 52, 53, 54)
#define VF_COLUMNS_112(X) VF_COLUMNS_104(X) VF_COMMA_##X X(13, 55, 56, 57, 58)
#define VF_COLUMNS_120(X) VF_COLUMNS_112(X) VF_COMMA_##X X(14, 59, 60, 61, 62)
#define VF_COLUMNS_128(X) VF_COLUMNS_120(X) VF_COMMA_##X X(15, 63, 64, 65, 66)
#define VF_COLUMNS_136(X) VF_COLUMNS_128(X) VF_COMMA_##X X(16, 67, 68, 69, 70)
#define VF_COLUMNS_144(X) VF_COLUMNS_136(X) VF_COMMA_##X X(17, 71, 72, 73, 74)
#define VF_COLUMNS_152(X) VF_COLUMNS_144(X) VF_COMMA_##X X(18, 75, 76, 77, 78)
#define VF_COLUMNS_160(X) VF_COLUMNS_152(X) VF_COMMA_##X X(19, 79, 80, 81, 82)
#define VF_COLUMNS_168(X) VF_COLUMNS_160(X) VF_COMMA_##X X(20, 83, 84, 85, 86)
#define VF_COLUMNS_176(X) VF_COLUMNS_168(X) VF_COMMA_##X X(21, 87, 88, 89, 90)
#define VF_COLUMNS_184(X) VF_COLUMNS_176(X) VF_COMMA_##X X(22, 91, 92, 93, 94)
#define VF_COLUMNS_192(X) VF_COLUMNS_184(X) VF_COMMA_##X X(23, 95, 96, 97, 98)
#define VF_COLUMNS_200(X) VF_COLUMNS_192(X) VF_COMMA_##X X(24, 99, 100, 101, 102)
#define VF_COLUMNS_208(X) VF_COLUMNS_200(X) VF_COMMA_##X X(25, 103, 104, 105, 106)
#define VF_COLUMNS_216(X) VF_COLUMNS_208(X) VF_COMMA_##X X(26, 107, 108, 109, 110)
#define VF_COLUMNS_224(X) VF_COLUMNS_216(X) VF_COMMA_##X X(27, 111, 112, 113, 114)
#define VF_COLUMNS_232(X) VF_COLUMNS_224(X) VF_COMMA_##X X(28, 115, 116, 117, 118)
#define VF_COLUMNS_240(X) VF_COLUMNS_232(X) VF_COMMA_##X X(29, 119, 120, 121, 122)
#define VF_COLUMNS_248(X) VF_COLUMNS_240(X) VF_COMMA_##X X(30, 123, 124, 125, 126)
#define VF_COLUMNS_256(X) VF_COLUMNS_248(X) VF_COMMA_##X X(31, 127, 128, 129, 130)
#define VF_NAMES(group, a, b, c, d) "%" #a ", %" #b ", %" #c ", %" #d
#define VF_COMMA_VF_NAMES ", "
#define VF_VALUES(group, ...) "+f"(d[4 * group]), "+f"(d[4 * group + 1]), "+f"(d[4 * group + 2]), "+f"(d[4 * group + 3])
#define VF_COMMA_VF_VALUES ,

// The inputs are declared as outputs so that they come first, and the accumulators always start at %3.
#define VF_WGMMA(n, types, transposes)                                                                  \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" #n types " {"  \
               VF_COLUMNS_##n(VF_NAMES) "}, %0, %1, p, 1, 1" transposes "; }"                           \
               : "+l"(a), "+l"(b), "+r"(accumulate), VF_COLUMNS_##n(VF_VALUES))
#define VF_FROM_SHARED(n)                                                            \
  if constexpr (N == n) {                                                            \
    if constexpr (kSame<T, float>) VF_WGMMA(n, "k8.f32.tf32.tf32", "");              \
    else if constexpr (kSame<T, Half>) VF_WGMMA(n, "k16.f32.f16.f16", ", 0, 0");     \
    else if constexpr (kSame<T, Float8>) VF_WGMMA(n, "k32.f32.e4m3.e4m3", "");       \
    else VF_WGMMA(n, "k16.f32.bf16.bf16", ", 0, 0");                                 \
  }
#define VF_WGMMA_TRANSPOSED(n, types)                                                                            \
  asm volatile("{ .reg .b32 a<4>; mov.b64 {a0, a1}, %0; mov.b64 {a2, a3}, %1; wgmma.mma_async.sync.aligned.m64n" \
               #n types " {" VF_COLUMNS_##n(VF_NAMES) "}, {a0, a1, a2, a3}, %2, 1, 1, 1, 1; }"                   \
               : "+l"(low), "+l"(high), "+l"(b), VF_COLUMNS_##n(VF_VALUES))
#define VF_FROM_REGISTERS(n)                                                    \
  if constexpr (N == n) {                                                       \
    if constexpr (kSame<T, Half>) VF_WGMMA_TRANSPOSED(n, "k16.f32.f16.f16");    \
    else VF_WGMMA_TRANSPOSED(n, "k16.f32.bf16.bf16");                           \
  }
#define VF_EACH_WIDTH(X) \
  X(8) X(16) X(24) X(32) X(40) X(48) X(56) X(64) X(72) X(80) X(88) X(96) X(104) X(112) X(120) X(128) \
  X(136) X(144) X(152) X(160) X(168) X(176) X(184) X(192) X(200) X(208) X(216) X(224) X(232) X(240) X(248) X(256)

// Computes d (64 x N) = (accumulate ? d : 0) + a (64 rows x two cells) * b (N columns x two cells). Both operands lie
// in shared memory, and are given by descriptors.
template <class T, int N>
VF_DEVICE void wgmma(float* d, unsigned long long a, unsigned long long b, int accumulate) {
  VF_EACH_WIDTH(VF_FROM_SHARED)
}

// Computes d (64 x N) += a * b. Each warp holds its 16 rows of a in registers, as for mma. b is read transposed, so
// each of its cells holds eight columns of 16 bits.
template <class T, int N>
VF_DEVICE void wgmma_transposed(float* d, const Words<4>& a, unsigned long long b) {
  unsigned long long low, high;
  asm("mov.b64 %0, {%2, %3}; mov.b64 %1, {%4, %5};" : "=l"(low), "=l"(high) : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]));
  VF_EACH_WIDTH(VF_FROM_REGISTERS)
}

}  // namespace voxfuse
#endif
