// The direct sum along the depth multiplies each input plane into all the output planes that it touches.
#pragma once
#include "../epilogue/fragment.cuh"
#include "main_loops.cuh"

namespace voxfuse {

// The rolling accumulators hold the output planes that are being summed, one for each depth tap.
template <class G>
struct RollingAccumulators {
  static constexpr int kAccumulatorFloats = G::kBlockChannels / 2;
  Accumulators<G> sums = {};

  template <class MainLoop>
  VF_DEVICE void add(const MainLoop& loop, unsigned tile, unsigned weights) {
    if constexpr (!G::Input::k3xTf32) {
      loop.template multiply<false>(sums, tile, weights);
    } else {
      // Tensor cores truncate as they accumulate, and over a long sum that bias would cost float32 accuracy. So each
      // stage starts from zero, and is added to the total with ordinary rounding.
      Accumulators<G> fresh = {};
      loop.template multiply<true>(fresh, tile, weights);
      sums.for_each([&](float& sum, int m_tile, int phase, int i) { sum += fresh.at[m_tile][phase][i]; });
    }
  }

  // Returns one of the planes that an iteration finishes. A plane that no tap reaches is zero.
  template <int Plane>
  VF_DEVICE typename Place<G>::Values finished() const {
    constexpr int kAccumulator = Plane / G::Depth::kAccumulatorGap, kDown = G::Rows::kPhases,
                  kAcross = G::Columns::kPhases;
    typename Place<G>::Values values = {};
    if constexpr (Plane % G::Depth::kAccumulatorGap == 0 && kAccumulator < G::Depth::kAccumulators)
      values.for_each([&](int line, int column, int channel) {
        const int half = line / Place<G>::kHalfLines, row = line % Place<G>::kHalfLines;
        const float* from =
            sums.at[row / kDown * G::kMTilesAcross + column / kAcross][row % kDown * kAcross + column % kAcross];
        values.at[line][column][channel] =
            from[kAccumulator * kAccumulatorFloats + channel / 2 * 4 + half * 2 + channel % 2];
      });
    return values;
  }

  // Drops the finished planes, and moves the others down to make room for new ones.
  VF_DEVICE void advance() {
    constexpr int kShift = G::Depth::kPlanes / G::Depth::kAccumulatorGap * kAccumulatorFloats;
    sums.for_each([&](float& sum, int m_tile, int phase, int i) {
      sum = i + kShift < G::kGemmN / 2 ? sums.at[m_tile][phase][(i + kShift) % (G::kGemmN / 2)] : 0;
    });
  }
};

// A sum along the depth says which stages a work tile has, and what the consumers do with them.
template <class G>
struct DirectSum {
  // Returns how many K tiles an iteration has. One that falls on a plane of zero padding loads and multiplies nothing.
  static VF_DEVICE int k_tiles_in(const Sizes& sizes, int iteration) {
    constexpr bool kPadsWithZeros = kSame<typename G::Input::Prologue::DepthEdge, Zeros>;
    return G::Depth::kIm2col || !kPadsWithZeros || within(iteration, sizes.input.depth) ? G::kKTiles : 0;
  }

  // Along a strided transposed depth, only every few taps meet an input plane. Under im2col the others would be K tiles
  // of zeros, so they are skipped wherever a K tile holds a single tap.
  static VF_DEVICE bool is_skipped(const Sizes& sizes, int iteration, int k_tile) {
    using Input = typename G::Input;
    using Planes = typename Input::Planes;
    if constexpr (Planes::kTransposed && Planes::kStride > 1 && Input::kMergedChannels % Input::kTileChannels == 0)
      return !within(Planes::source(iteration, Input::source_of(k_tile, 0).plane_tap), sizes.input.depth);
    return false;
  }

  // Calls stage(k_tile, fill) for each stage. fill(loader_of) is given a function that makes the loader of a tile.
  template <class Stage>
  static VF_DEVICE void produce(const Sizes& sizes, const WorkTile& work, const Stage& stage) {
#pragma unroll 1
    for (int iteration = G::Depth::first_iteration(work.first_plane);
         iteration <= G::Depth::last_iteration(work.end_plane - 1); ++iteration)
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles_in(sizes, iteration); ++k_tile)
        if (!is_skipped(sizes, iteration, k_tile))
          stage(k_tile, [&](const auto& loader_of) VF_INLINE {
            const auto input = loader_of(0, k_tile, iteration);
            input.fill();
            input.apply_exprs();
          });
  }

  // Calls add(accumulators, k_tile) for each stage, and finish(plane, values) for each output plane.
  template <class Add, class Finish>
  static VF_DEVICE void consume(const Sizes& sizes, const WorkTile& work, const Add& add, const Finish& finish) {
    RollingAccumulators<G> accumulators;
#pragma unroll 1
    for (int iteration = G::Depth::first_iteration(work.first_plane);
         iteration <= G::Depth::last_iteration(work.end_plane - 1); ++iteration) {
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles_in(sizes, iteration); ++k_tile)
        if (!is_skipped(sizes, iteration, k_tile)) add(accumulators, k_tile);
      unroll<G::Depth::kPlanes>([&](auto index) VF_INLINE {
        const int plane = iteration * G::Depth::kPlanes - G::Depth::kLag + index.value;
        if (plane < work.first_plane || plane >= work.end_plane) return;
        finish(plane, accumulators.template finished<index.value>());
      });
      accumulators.advance();
    }
  }

  // Returns one element of the packed weights, where tap(i) reads the filter at depth i.
  template <class Tap>
  static VF_DEVICE float weight(int, int depth_tap, const Tap& tap) { return tap(depth_tap); }
};

}  // namespace voxfuse
