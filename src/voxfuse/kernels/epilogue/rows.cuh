// This file reduces over the positions of a row, for a LayerNorm or a softmax. The planner sees to it that a block's
// tile spans the whole row. The eight quads of a warp share a row, and so do warpgroups that lie side by side.
#pragma once
#include "../pipeline/pipeline.cuh"
#include "reductions.cuh"

namespace voxfuse {

// `Offset` is where its shared memory starts within the epilogue's scratch.
template <class G, int Offset>
struct RowReducer {
  static_assert(!G::kFlatTiles, "a flat m-tile would spread a row over four warps");
  static constexpr int kAcross = G::kConsumersAcross, kFirstBarrier = 5;
  // A warpgroup has a float for each line and channel of the 16 lanes that are the first quads of its warps.
  static constexpr int kScratchBytes = (kAcross > 1) * 16 * Place<G>::kLines * G::kThreadChannels * 4;

  // Replaces this warpgroup's totals with those of the whole rows. All warpgroups add them up in the same order.
  template <class Reduction, int Count>
  static VF_DEVICE void exchange(const Place<G>& place, float (&totals)[Count]) {
    const int band = place.consumer / kAcross;
    const auto cell_of = [&](int consumer, int index) {
      const int cell = (index / 4 * 4 + place.warp()) * 4 + place.quad_lane();
      return Pipeline<G>::scratch() + Offset + consumer * kScratchBytes + cell * kCellBytes;
    };
    sync_named(kFirstBarrier + band, kAcross * kWarpgroup);  // The others have then read the previous totals.
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const float four[] = {totals[i], totals[i + 1], totals[i + 2], totals[i + 3]};
      store_shared(cell_of(place.consumer, i), pack<float>(four), place.lane() < 4);
    }
    sync_named(kFirstBarrier + band, kAcross * kWarpgroup);
#pragma unroll
    for (int i = 0; i < Count; i += 4)
#pragma unroll
      for (int other = 0; other < kAcross; ++other) {
        const Cell cell = load_shared<Cell>(cell_of(band * kAcross + other, i));
#pragma unroll
        for (int j = 0; j < 4; ++j)
          totals[i + j] = other ? Reduction::apply(totals[i + j], unpack<float>(cell, j)) : unpack<float>(cell, j);
      }
  }

  // Every column gets a copy of its row's result, and the compiler computes what follows from that only once.
  template <class Reduction, int Lines, int Columns, int Channels>
  static VF_DEVICE auto reduce(const Place<G>& place, const Fragment<Lines, Columns, Channels>& values) {
    const int width = place.sizes.output.columns;
    float totals[round_up(Lines * Channels, 4)] = {};
    Fragment<Lines, 1, Channels>::for_each([&](int line, int, int channel) {
      float total;
#pragma unroll
      for (int i = 0; i < Columns; ++i) {
        const float value = place.column(line, i) < width ? values(line, i, channel) : Reduction::identity();
        total = i == 0 ? value : Reduction::apply(total, value);
      }
      totals[line * Channels + channel] = across_lanes<Reduction, 4, kWarp>(total);
    });
    if constexpr (kAcross > 1) exchange<Reduction>(place, totals);
    Fragment<Lines, Columns, Channels> result;
    result.for_each([&](int line, int column, int channel) {
      result.at[line][column][channel] = Reduction::finish(totals[line * Channels + channel], width);
    });
    return result;
  }
};

}  // namespace voxfuse
