// The emulated GPU, as ptx_twin.h sees it. machine.cpp implements it.
#pragma once
#include <cstdint>

namespace emulator {

enum class Operand { kTf32, kHalf, kBFloat16 };

int thread_index();
int block_index();
unsigned shared_base();

void sync_block();
void named_barrier(int barrier, int threads, bool wait);
// Every lane of the warp offers `count` words. Returns all offers, kOfferWords apart.
constexpr int kOfferWords = 8;
const std::uint32_t* exchange(const std::uint32_t* offer, int count);

void read_global(void* to, const void* from, int bytes);
void write_global(void* to, const void* from, int bytes);
void read_shared(void* to, unsigned from, int bytes);
void write_shared(unsigned to, const void* from, int bytes);
void start_copy(unsigned to, const char* from, int bytes);  // of zeros, if `from` is null
void finish_copies();
void publish_shared();

void init_barrier(unsigned barrier, int arrivals);
void arrive(unsigned barrier);
void wait_phase(unsigned barrier, unsigned parity);
void copy_async(unsigned to, const char* from, int bytes, unsigned barrier);

float widen_half(std::uint16_t bits);
std::uint16_t narrow_half(float value);
void mma(Operand type, float* d, const std::uint32_t* a, const std::uint32_t* b);
void wgmma(Operand type, int columns, float* d, std::uint64_t a, std::uint64_t b, bool keep);
void wgmma_transposed(Operand type, int columns, float* d, const std::uint32_t* a, std::uint64_t b);
void wgmma_begin();
void wgmma_commit();
void wgmma_wait();

}  // namespace emulator
