// This file describes tensors as kernels receive them, and converts their elements to and from float.
#pragma once
#include "ptx.cuh"

namespace voxfuse {

// Strides count elements. A broadcast axis has stride 0.
struct Tensor {
  char* data;
  long long sample, channel, depth, row, column;
};

struct Extent {
  long long depth, rows, columns;
};

// `Index` is int when every tensor of the launch spans under 2^31 elements.
template <class T, class Index>
VF_DEVICE char* element_at(const Tensor& tensor, Index offset) {
  return reinterpret_cast<char*>(reinterpret_cast<T*>(tensor.data) + offset);
}

template <class Index>
VF_DEVICE Index offset_of(const Tensor& tensor, int sample, int channel, int depth, int row, int column) {
  // The sum is unsigned, since the coordinates of a masked access may lie so far outside the tensor that it overflows.
  using Unsigned64 = unsigned long long;
  return Index(Unsigned64(sample) * tensor.sample + Unsigned64(channel) * tensor.channel +
               Unsigned64(depth) * tensor.depth + Unsigned64(row) * tensor.row + Unsigned64(column) * tensor.column);
}

template <class T, int Count>
VF_DEVICE float unpack(const Words<Count>& packet, int index) {
  if constexpr (kSame<T, float>) return bits_float(packet.at[index]);
  if constexpr (kSame<T, Float8>) return widen_byte<T>(packet.at[index / 4] >> index % 4 * 8);
  const unsigned word = packet.at[index / 2];
  if constexpr (kSame<T, Half>) return widen_half(index % 2 ? word >> 16 : word);
  return bits_float(index % 2 ? word & 0xffff0000u : word << 16);
}

template <class T, int Count>
VF_DEVICE Packet<Count * sizeof(T)> pack(const float (&values)[Count]) {
  Packet<Count * sizeof(T)> packet;
  if constexpr (kSame<T, float>) {
#pragma unroll
    for (int i = 0; i < Count; ++i) packet.at[i] = float_bits(values[i]);
  } else if constexpr (kSame<T, Float8>) {
    static_assert(Count % 2 == 0, "FP8 is converted and stored in pairs");
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      const unsigned pair = narrow_to_bytes<T>(values[i], values[i + 1]);
      packet.at[i / 4] = i % 4 ? packet.at[i / 4] | pair << 16 : pair;
    }
  } else {
#pragma unroll
    for (int i = 0; i < Count; i += 2) packet.at[i / 2] = narrow_pair<T>(values[i], values[smaller(i + 1, Count - 1)]);
  }
  return packet;
}

template <class T>
VF_DEVICE float load_one(const char* from, bool wanted) {
  return unpack<T>(load_global<sizeof(T)>(from, wanted), 0);
}

template <class T>
VF_DEVICE void store_one(char* to, float value, bool wanted) {
  const float values[] = {value};
  store_global<sizeof(T)>(to, pack<T>(values), wanted);
}

// 3xTF32 splits a float into a big and a small TF32 part, which hold 22 bits together. Part 0 is the big one, and is
// also what plain TF32 rounding gives.
VF_DEVICE float tf32_part(float value, int part) {
  const float leading = round_tf32(value);
  return part == 0 ? leading : round_tf32(value - leading);
}

}  // namespace voxfuse
