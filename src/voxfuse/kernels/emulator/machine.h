// This is the emulated GPU as ptx_twin.h sees it, and machine.cpp implements it.
// Every kernel's build parses this file, so it includes no header of the standard library.
#pragma once

namespace emulator {

enum class Operand { kTf32, kHalf, kBFloat16, kFloat8 };

inline float float8_value(unsigned char bits) {
  const int exponent = bits >> 3 & 15, mantissa = bits & 7;
  const float size = exponent ? ((8 + mantissa) << exponent) * 0x1p-10f : mantissa * 0x1p-9f;
  return (bits & 0x7f) == 0x7f ? __builtin_nanf("") : bits & 0x80 ? -size : size;
}

int thread_index();
int block_index();
unsigned shared_base();

void sync_block();
void named_barrier(int barrier, int threads, bool wait);
// Every lane of the warp offers a word, and gets the one that `lane` offered.
unsigned shuffle(unsigned word, int lane);

void read_global(void* to, const void* from, int bytes);
void write_global(void* to, const void* from, int bytes);
void read_shared(void* to, unsigned from, int bytes);
void write_shared(unsigned to, const void* from, int bytes);
void start_copy(unsigned to, const char* from, int bytes);  // It copies zeros if `from` is null.
void finish_copies();
void fence_async_proxy();

void init_barrier(unsigned barrier, int arrivals);
void arrive(unsigned barrier);
void wait_phase(unsigned barrier, unsigned parity);
void bulk_copy(unsigned to, const char* from, int bytes, unsigned barrier);

float widen_half(unsigned short bits);
unsigned short narrow_half(float value);
void load_matrices(unsigned* to, int matrices, bool transposed, unsigned row);
void mma(Operand type, float* d, const unsigned* a, const unsigned* b);
void wgmma(Operand type, int columns, float* d, unsigned long long a, unsigned long long b, bool accumulate);
void wgmma_transposed(Operand type, int columns, float* d, const unsigned* a, unsigned long long b);
void wgmma_begin();
void wgmma_commit();
void wgmma_wait();

}  // namespace emulator
