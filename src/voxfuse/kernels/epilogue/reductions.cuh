// This file defines the four reductions, and applies them across lanes and over channels. Nothing uses atomics, so
// every run gives the same bits.
#pragma once
#include "fragment.cuh"
#include "../common/operations.cuh"

namespace voxfuse {

struct Sum : Add {
  static VF_DEVICE float identity() { return 0; }
  static VF_DEVICE float finish(float total, float) { return total; }
};

struct Mean : Sum {
  static VF_DEVICE float finish(float total, float count) { return total * (1 / count); }
};

struct Max : Maximum {
  static VF_DEVICE float identity() { return -infinity(); }
  static VF_DEVICE float finish(float total, float) { return total; }
};

struct Min : Minimum {
  static VF_DEVICE float identity() { return infinity(); }
  static VF_DEVICE float finish(float total, float) { return total; }
};

// Reduces over the lanes whose indices differ only in the bits from FirstMask up to EndMask.
template <class Reduction, int FirstMask, int EndMask>
VF_DEVICE float across_lanes(float value) {
#pragma unroll
  for (int mask = FirstMask; mask < EndMask; mask *= 2) value = Reduction::apply(value, shuffle_xor(value, mask));
  return value;
}

template <class Reduction, class G, int Lines, int Columns>
VF_DEVICE auto over_channels(const Place<G>& place, const Fragment<Lines, Columns, G::kThreadChannels>& values) {
  static_assert(G::kNTiles == 1, "a quad must hold every channel");
  Fragment<Lines, Columns, 1> result;
  result.for_each([&](int line, int column, int) {
    float total;
#pragma unroll
    for (int i = 0; i < G::kThreadChannels; ++i) {
      const bool exists = place.template owns_channel<G::kThreadChannels>(i);
      const float value = exists ? values(line, column, i) : Reduction::identity();
      total = i == 0 ? value : Reduction::apply(total, value);
    }
    result.at[line][column][0] = Reduction::finish(across_lanes<Reduction, 1, 4>(total), G::kGroups * G::kGroupOutputs);
  });
  return result;
}

}  // namespace voxfuse
