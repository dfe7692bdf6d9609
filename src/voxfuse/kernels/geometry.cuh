// How a convolution becomes matrix products, derived from a generated `Config`.
#pragma once
#include "tile.cuh"

namespace voxfuse {

// Depth is streamed. Unless gathered, its taps lie side by side as *slots* of output planes in flight:
// step z reads input plane z, slot s holds output plane z * kPlanes - kLag + s * kSlotGap.
template <class Spec>
struct DepthAxis : Spec {
  using Spec::kDilation, Spec::kGathered, Spec::kKernel, Spec::kPadding, Spec::kStride, Spec::kTransposed;

  static constexpr int kSlots = kGathered ? 1 : kKernel;
  static constexpr int kPlanes = kGathered ? 1 : kStride;  // finished by each step
  static constexpr int kSlotGap = kSlots == 1 ? 1 : kDilation;
  static constexpr int kLag = kGathered ? 0 : kTransposed ? kPadding : (kKernel - 1) * kDilation - kPadding;
  static_assert(kGathered || ((kTransposed || kStride == 1) && kPlanes % kSlotGap == 0));

  static VF_CONSTEXPR int tap_in(int slot) { return kTransposed ? slot : kSlots - 1 - slot; }
  static VF_CONSTEXPR int last_step(int plane) { return floor_div(plane + kLag, kPlanes); }
  static VF_CONSTEXPR int first_step(int plane) {
    return smaller(last_step(plane), ceil_div(plane + kLag - (kSlots - 1) * kSlotGap, kPlanes));
  }
};

template <class Config>
struct Geometry : Config {
  using C = Config;
  using Input = Tile<typename C::InputSpec>;
  using Element = typename Input::Element;
  using Index = typename Input::Index;
  using Depth = DepthAxis<typename C::DepthSpec>;
  using Rows = typename Input::Rows;
  using Columns = typename Input::Columns;

  // ---- Channels. A block works on one *part*: kBlockChannels outputs of one bundle of groups. ----
  static constexpr int kBundleOutputs = C::kBundledGroups * C::kGroupOutputs;
  static constexpr int kPartsPerBundle = ceil_div(kBundleOutputs, C::kBlockChannels);
  static constexpr int kParts = ceil_div(C::kGroups, C::kBundledGroups) * kPartsPerBundle;
  static constexpr bool kWholeParts = C::kGroups % C::kBundledGroups == 0 && kBundleOutputs % C::kBlockChannels == 0;
  static constexpr int kThreadChannels = C::kBlockChannels / 4;
  // The lanes of a quad take turns at runs of channels, so that a channels-last store fills whole sectors.
  static constexpr int kChannelRun = smaller(kThreadChannels & -kThreadChannels, Input::kCellChannels);
  static VF_CONSTEXPR int channel_of(int quad_lane, int index) {
    return (index / kChannelRun * 4 + quad_lane) * kChannelRun + index % kChannelRun;
  }

  // ---- Sites. An m-tile is 8 x 8 or 1 x 64. A warpgroup's m-tiles are interleaved site by site, which
  // gives each thread a solid block of outputs to pool or to store as vectors. With a `kPitch`, m-tiles instead
  // *wrap* from row to row, halo and all, which wastes less on sizes just past a multiple of 8. ----
  static constexpr bool kWraps = C::kPitch > 0;
  static_assert(!kWraps || (C::kPitch == Input::kRowCells && C::kFlatTiles && Rows::kEntriesPerSite * Input::kStrands == 1));
  static constexpr int kDownCells = kWraps ? 64 : Rows::kEntriesPerSite * Input::kRowCells;  // to the m-tile below
  static constexpr int kTiles = C::kTilesDown * C::kTilesAcross;
  static constexpr int kGroupRows = (C::kFlatTiles ? 1 : 8) * C::kTilesDown;
  static constexpr int kGroupColumns = (C::kFlatTiles ? 64 : 8) * C::kTilesAcross;
  static constexpr int kConsumers = C::kConsumersDown * C::kConsumersAcross;
  static constexpr int kPhases = Rows::kPhases * Columns::kPhases;
  static constexpr int kWidth = Depth::kSlots * C::kBlockChannels;  // N of the matrix product
  static constexpr int kOctetCells = C::kFlatTiles ? 8 : C::kTilesDown * kDownCells;

  // ---- Products. One instruction sums two units, and the second must lie above the first. Units from the
  // two halves of the list do, unless they share a row that is dealt into strands. ----
  static VF_CONSTEXPR int units_in(int phase) {
    return Input::kChunks * Rows::taps_in(phase / Columns::kPhases) * Columns::taps_in(phase % Columns::kPhases);
  }

  static VF_CONSTEXPR int products_in(int phase) {
    const bool one_row = Input::kChunks * Rows::taps_in(phase / Columns::kPhases) == 1;
    return one_row && Input::kStrands > 1 ? units_in(phase) : ceil_div(units_in(phase), 2);
  }

  static VF_CONSTEXPR int products_before(int phase) {
    int count = 0;
    for (int earlier = 0; earlier < phase; ++earlier) count += products_in(earlier);
    return count;
  }

  static VF_CONSTEXPR Unit unit_of(int phase, int product, int side) {
    const int row_phase = phase / Columns::kPhases, column_phase = phase % Columns::kPhases;
    const int down = Rows::taps_in(row_phase), across = Columns::taps_in(column_phase);
    const bool exists = product + side * products_in(phase) < units_in(phase);
    const int unit = exists ? product + side * products_in(phase) : product;
    return {unit / across / down, 0, Rows::tap_at(row_phase, unit / across % down),
            Columns::tap_at(column_phase, unit % across), exists};
  }

  // ---- Packed weights of one slice are [term][product][side][column]. Unless all are resident in shared
  // memory, they travel in each stage, behind the tile. ----
  static VF_CONSTEXPR int weight_cells() { return products_before(kPhases) * 2 * kWidth; }
  static VF_CONSTEXPR int slice_weight_bytes() { return Input::kTerms * weight_cells() * kCellBytes; }
  static VF_CONSTEXPR int resident_bytes() { return C::kResidentWeights ? Input::kSlices * slice_weight_bytes() : 0; }
  static VF_CONSTEXPR int stage_bytes() { return Input::kTileBytes + (C::kResidentWeights ? 0 : slice_weight_bytes()); }
};

}  // namespace voxfuse
