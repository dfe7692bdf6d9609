// This file derives from a generated `Config` how a convolution becomes a GEMM. M is the output positions, N the output
// channels under each depth tap, and K the input channels under the other taps.
#pragma once
#include "../pipeline/tile.cuh"

namespace voxfuse {

// The main loop goes through the depth one input plane at a time. Unless im2col takes them, the depth taps lie side by
// side in N, and each adds to its own *rolling accumulator*. Iteration z reads input plane z, and accumulator s then
// holds output plane z * kPlanes - kLag + s * kAccumulatorGap.
template <class Spec>
struct DepthAxis : Spec {
  using Spec::kDilation, Spec::kIm2col, Spec::kKernel, Spec::kPadding, Spec::kStride, Spec::kTransposed;

  static constexpr int kAccumulators = kIm2col ? 1 : kKernel;
  static constexpr int kPlanes = kIm2col ? 1 : kStride;  // Each iteration finishes this many output planes.
  static constexpr int kAccumulatorGap = kAccumulators == 1 ? 1 : kDilation;
  static constexpr int kLag = kIm2col ? 0 : kTransposed ? kPadding : (kKernel - 1) * kDilation - kPadding;
  static_assert(kIm2col || ((kTransposed || kStride == 1) && kPlanes % kAccumulatorGap == 0));

  static VF_CONSTEXPR int tap_in(int accumulator) { return kTransposed ? accumulator : kAccumulators - 1 - accumulator; }
  static VF_CONSTEXPR int last_iteration(int plane) { return floor_div(plane + kLag, kPlanes); }
  static VF_CONSTEXPR int first_iteration(int plane) {
    return smaller(last_iteration(plane), ceil_div(plane + kLag - (kAccumulators - 1) * kAccumulatorGap, kPlanes));
  }
};

template <class G>
struct DirectSum;
template <class G>
struct WinogradSum;

template <class Config>
struct Geometry : Config {
  using C = Config;
  using Input = Tile<typename C::InputSpec>;
  using Element = typename Input::Element;
  using Index = typename Input::Index;
  using Depth = DepthAxis<typename C::DepthSpec>;
  using Rows = typename Input::Rows;
  using Columns = typename Input::Columns;
  using DepthSum = Either<C::kWinograd, WinogradSum<Geometry>, DirectSum<Geometry>>;

  // ---- N and K. A block computes one N tile, which is kBlockChannels outputs of one merged group. ----
  static constexpr int kMergedOutputs = C::kMergedGroups * C::kGroupOutputs;
  static constexpr int kNTilesPerGroup = ceil_div(kMergedOutputs, C::kBlockChannels);
  static constexpr int kNTiles = ceil_div(C::kGroups, C::kMergedGroups) * kNTilesPerGroup;
  static constexpr int kWeightTiles = kNTiles;
  static constexpr int kKTiles = (C::kWinograd ? 4 : 1) * Input::kChannelTiles;
  static constexpr bool kWholeNTiles = C::kGroups % C::kMergedGroups == 0 && kMergedOutputs % C::kBlockChannels == 0;
  static constexpr int kThreadChannels = C::kBlockChannels / 4;
  // The four lanes of a quad hold alternating runs of channels, so that a channels-last store fills whole sectors.
  static constexpr int kChannelRun = smaller(kThreadChannels & -kThreadChannels, smaller(Input::kCellChannels, 8));
  static VF_CONSTEXPR int channel_of(int quad_lane, int index) {
    return (index / kChannelRun * 4 + quad_lane) * kChannelRun + index % kChannelRun;
  }

  // ---- M. An m-tile is the 64 GEMM rows of one instruction, as 8 x 8 or 1 x 64 positions. A warpgroup's m-tiles are
  // interleaved position by position, which gives each thread a solid block of outputs to pool or to store as vectors.
  // With a `kPitch`, m-tiles instead *wrap* from row to row, halo and all, which wastes less on sizes just past a
  // multiple of 8. ----
  static constexpr bool kWraps = C::kPitch > 0;
  static_assert(!kWraps ||
                (C::kPitch == Input::kRowCells && C::kFlatTiles && Rows::kEntryStride * Input::kStrands == 1));
  // The m-tile below lies this many cells further on.
  static constexpr int kDownCells = kWraps ? 64 : Rows::kEntryStride * Input::kRowCells;
  static constexpr int kMTiles = C::kMTilesDown * C::kMTilesAcross;
  static constexpr int kGroupRows = (C::kFlatTiles ? 1 : 8) * C::kMTilesDown;
  static constexpr int kGroupColumns = (C::kFlatTiles ? 64 : 8) * C::kMTilesAcross;
  static constexpr int kConsumers = C::kConsumersDown * C::kConsumersAcross;
  static constexpr int kPhases = Rows::kPhases * Columns::kPhases;
  static constexpr int kGemmN = Depth::kAccumulators * C::kBlockChannels;
  static constexpr int kOctetCells = C::kFlatTiles ? 8 : C::kMTilesDown * kDownCells;

  // ---- Instructions. One MMA sums over two units, and the second must lie above the first in shared memory. Units
  // from the two halves of the list do, unless they share a row that is dealt into strands. ----
  static VF_CONSTEXPR int units_in(int phase) {
    return Input::kChunks * Rows::taps_in(phase / Columns::kPhases) * Columns::taps_in(phase % Columns::kPhases);
  }

  static VF_CONSTEXPR int mmas_in(int phase) {
    const bool one_row = Input::kChunks * Rows::taps_in(phase / Columns::kPhases) == 1;
    return one_row && Input::kStrands > 1 ? units_in(phase) : ceil_div(units_in(phase), 2);
  }

  static VF_CONSTEXPR int mmas_before(int phase) {
    int count = 0;
    for (int earlier = 0; earlier < phase; ++earlier) count += mmas_in(earlier);
    return count;
  }

  static VF_CONSTEXPR Unit unit_of(int phase, int mma_index, int side) {
    const int row_phase = phase / Columns::kPhases, column_phase = phase % Columns::kPhases;
    const int down = Rows::taps_in(row_phase), across = Columns::taps_in(column_phase);
    const bool exists = mma_index + side * mmas_in(phase) < units_in(phase);
    const int unit = exists ? mma_index + side * mmas_in(phase) : mma_index;
    return {unit / across / down, 0, Rows::tap_at(row_phase, unit / across % down),
            Columns::tap_at(column_phase, unit % across), exists};
  }

  // ---- Weights. Those of one K tile are packed as [part][mma][side][column]. Unless all are resident in shared
  // memory, each stage holds its own behind the input's tile, or behind the two that Winograd's sum combines. ----
  static constexpr int kInputBytes = (C::kWinograd ? 2 : 1) * Input::kTileBytes;
  static VF_CONSTEXPR int weight_cells() { return mmas_before(kPhases) * 2 * kGemmN; }
  static VF_CONSTEXPR int k_tile_weight_bytes() { return Input::kTf32Parts * weight_cells() * kCellBytes; }
  static VF_CONSTEXPR int resident_bytes() { return C::kResidentWeights ? kKTiles * k_tile_weight_bytes() : 0; }
  static VF_CONSTEXPR int stage_bytes() { return kInputBytes + (C::kResidentWeights ? 0 : k_tile_weight_bytes()); }
};

}  // namespace voxfuse
