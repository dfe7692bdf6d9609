// Winograd's F(2,3) along the depth takes four products for two output planes, where the direct sum takes six. With
// input planes d0 to d3, depth taps g0 to g2, and * for the convolution within a plane:
//
//   A = (d1 + d2) * (g0 + g1 + g2) / 2      y0 = A + B + (d0 - d2) * g0
//   B = (d2 - d1) * (g0 - g1 + g2) / 2      y1 = A - B + (d3 - d1) * g2
//
// Only y1 reads d3, so no plane depends on a later one than in the direct sum. Both operands of each product are
// halved, which keeps them finite in 16 bits, and the results are multiplied by four.
#pragma once
#include "../common/operations.cuh"
#include "direct.cuh"

namespace voxfuse {

template <class G>
struct WinogradSum {
  using Input = typename G::Input;
  static constexpr int kChannelTiles = Input::kChannelTiles;
  static_assert(G::Depth::kKernel == 3 && G::Depth::kStride == 1 && G::Depth::kDilation == 1 && Input::kCopied);
  // d0 lies this many planes before y0. A transposed filter also has its taps in reverse.
  static constexpr int kLead = G::Depth::kTransposed ? 2 - G::Depth::kPadding : G::Depth::kPadding;

  // The products run in the order A, B, y0, y1. A last plane that has no partner needs no fourth one.
  static VF_DEVICE int products_at(int plane, const WorkTile& work) { return plane + 1 < work.end_plane ? 4 : 3; }

  template <class Stage>
  static VF_DEVICE void produce(const Sizes&, const WorkTile& work, const Stage& stage) {
#pragma unroll 1
    for (int plane = work.first_plane; plane < work.end_plane; plane += 2)
#pragma unroll 1
      for (int k_tile = 0; k_tile < products_at(plane, work) * kChannelTiles; ++k_tile)
        stage(k_tile, [&](const auto& loader_of) VF_INLINE {
          const unsigned product = unsigned(k_tile) / kChannelTiles, channel_tile = unsigned(k_tile) % kChannelTiles;
          // Each hexadecimal digit is the index of one product's first plane, or of its second.
          const auto loader = [&](int side) VF_INLINE {
            return loader_of(side, channel_tile, plane - kLead + ((side ? 0x1212 : 0x3021) >> 4 * product & 3));
          };
#pragma unroll 1
          for (int side = 0; side < 2; ++side) loader(side).fill();
#pragma unroll 1
          for (int side = 0; side < 2; ++side) loader(side).apply_exprs();
          loader(0).average_with_next_tile(product ? -1 : 1);
        });
  }

  template <class Add, class Finish>
  static VF_DEVICE void consume(const Sizes&, const WorkTile& work, const Add& add, const Finish& finish) {
#pragma unroll 1
    for (int plane = work.first_plane; plane < work.end_plane; plane += 2) {
      RollingAccumulators<G> even, odd;
      const auto add_product = [&](RollingAccumulators<G>& to, int product) VF_INLINE {
#pragma unroll 1
        for (int k_tile = product * kChannelTiles; k_tile < (product + 1) * kChannelTiles; ++k_tile) add(to, k_tile);
      };
      const auto finish_plane = [&](RollingAccumulators<G>& from, int index) VF_INLINE {
        add_product(from, 2 + index);
        finish(plane + index, each<Multiply>(from.template finished<0>(), scalar(4)));
      };
      add_product(even, 0);
      add_product(odd, 1);
      even.sums.for_each([&](float& a, int m_tile, int phase, int i) {
        float& b = odd.sums.at[m_tile][phase][i];
        const float sum = a + b;
        b = a - b, a = sum;
      });
      finish_plane(even, 0);
      if (products_at(plane, work) == 4) finish_plane(odd, 1);
    }
  }

  template <class Tap>
  static VF_DEVICE float weight(int k_tile, int, const Tap& tap) {
    constexpr int kFirst = G::Depth::kTransposed ? 2 : 0;
    const int product = k_tile / kChannelTiles;
    if (product >= 2) return tap(product == 2 ? kFirst : 2 - kFirst) / 2;
    return tap(0) / 4 + tap(2) / 4 + tap(1) / (product ? -4 : 4);
  }
};

}  // namespace voxfuse
