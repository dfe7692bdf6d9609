// The arithmetic of one warp's matrix instruction: D (16 x N) += A (16 x K) * B (K x N), where K spans two cells.
#pragma once
#include <array>
#include <cstdint>
#include <cstring>

#include "machine.h"

namespace emulator {

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// The two cells that one row of A, or one column of B, holds.
using Cells = std::array<std::uint32_t, 8>;

inline float half_value(std::uint16_t bits) {
  const std::uint32_t sign = std::uint32_t(bits & 0x8000) << 16, rest = std::uint32_t(bits & 0x7fff) << 13;
  return (bits & 0x7c00) == 0x7c00 ? bit_cast<float>(sign | 0x7f800000 | rest)
                                   : bit_cast<float>(sign | rest) * 0x1p112f;
}

// Some rows of A or columns of B. They are doubles, in which the product of two elements is exact.
template <int Lines>
struct Matrix {
  int depth;  // The size of K.
  double at[32][Lines];

  template <class CellsOf>
  Matrix(Operand type, const CellsOf& cells_of) : depth(type == Operand::kTf32 ? 8 : type == Operand::kFloat8 ? 32 : 16) {
    for (int line = 0; line < Lines; ++line) {
      const Cells words = cells_of(line);
      for (int i = 0; i < 8; ++i) {
        const std::uint32_t word = words[i];
        if (type == Operand::kTf32) at[i][line] = bit_cast<float>(word & ~0x1fffu);
        else if (type == Operand::kHalf) at[i][line] = half_value(word), at[i + 8][line] = half_value(word >> 16);
        else if (type == Operand::kFloat8)
          for (int byte = 0; byte < 4; ++byte) at[i + 8 * byte][line] = float8_value(word >> 8 * byte);
        else at[i][line] = bit_cast<float>(word << 16), at[i + 8][line] = bit_cast<float>(word & 0xffff0000u);
      }
    }
  }
};

// Tensor cores round their sums toward zero, which drops the 29 bits that a double has more than a float.
inline float truncated(double sum) { return float(bit_cast<double>(bit_cast<std::uint64_t>(sum) >> 29 << 29)); }

// Multiplies 16 rows by 8 columns. Each lane holds four floats of the result, from `accumulators[lane] + first` on.
inline void multiply(float* const* accumulators, int first, const Matrix<16>& a, const Matrix<8>& b, bool accumulate) {
  for (int row = 0; row < 16; ++row) {
    const auto element = [&](int column) -> float& {
      return accumulators[row % 8 * 4 + column / 2][first + row / 8 * 2 + column % 2];
    };
    double sums[8];
#pragma GCC unroll 8
    for (int column = 0; column < 8; ++column) sums[column] = accumulate ? element(column) : 0;
    for (int k = 0; k < a.depth; ++k)
#pragma GCC unroll 8
      for (int column = 0; column < 8; ++column) sums[column] += a.at[k][row] * b.at[k][column];
#pragma GCC unroll 8
    for (int column = 0; column < 8; ++column) element(column) = truncated(sums[column]);
  }
}

}  // namespace emulator
