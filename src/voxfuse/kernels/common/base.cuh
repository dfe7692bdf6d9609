// These types and compile-time helpers mean the same under NVRTC, nvcc and a host compiler.
#pragma once

#ifdef __CUDACC__
#define VF_DEVICE __device__ __forceinline__
// Lambdas need this, because a call between two wgmma instructions serialises them.
#define VF_INLINE __attribute__((always_inline))
#define VF_CONSTEXPR __host__ __device__ constexpr
#define VF_KERNEL(name, threads, Arguments) \
  extern "C" __global__ void __launch_bounds__(threads, 1) name(const __grid_constant__ Arguments arguments)
#else
#define VF_DEVICE inline
#define VF_INLINE
#define VF_CONSTEXPR constexpr
#define VF_KERNEL(name, threads, Arguments) extern "C" void name(const Arguments& arguments)
#endif

namespace voxfuse {

constexpr int kWarp = 32;
constexpr int kWarpgroup = 128;
constexpr int kCellBytes = 16;

struct Half {
  unsigned short bits;
};

struct BFloat16 {
  unsigned short bits;
};

// This is FP8 with four bits of exponent and three of mantissa (e4m3).
struct Float8 {
  unsigned char bits;
};

template <int Count>
struct Words {
  unsigned at[Count];
};

// A packet is what one memory access of `Bytes` moves. Fewer than four travel in the low bytes of a word.
template <int Bytes>
using Packet = Words<(Bytes + 3) / 4>;

// A cell is the 16-byte unit of shared memory. It holds adjacent channels of one position, or of one filter tap.
using Cell = Packet<kCellBytes>;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool First, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool First, class A, class B>
using Either = typename Choice<First, A, B>::Type;

template <int Value>
struct Constant {
  static constexpr int value = Value;
};

// Calls body(Constant<i>) for each i, for loops whose index must be a constant expression.
template <int End, int Begin = 0, class Body>
VF_DEVICE void unroll(const Body& body) {
  if constexpr (End - Begin == 1) {
    body(Constant<Begin>{});
  } else if constexpr (End - Begin > 1) {
    unroll<(Begin + End) / 2, Begin>(body);
    unroll<End, (Begin + End) / 2>(body);
  }
}

template <class T>
VF_CONSTEXPR T smaller(T a, T b) { return a < b ? a : b; }
template <class T>
VF_CONSTEXPR T larger(T a, T b) { return a < b ? b : a; }

VF_CONSTEXPR int floor_div(int a, int b) { return (a >= 0 ? a : a - b + 1) / b; }
VF_CONSTEXPR int ceil_div(int a, int b) { return floor_div(a + b - 1, b); }
VF_CONSTEXPR int round_up(int a, int b) { return ceil_div(a, b) * b; }
VF_CONSTEXPR bool within(int index, int size) { return unsigned(index) < unsigned(size); }

}  // namespace voxfuse
