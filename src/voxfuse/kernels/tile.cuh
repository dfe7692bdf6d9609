// A tile of a tensor in shared memory, halo included, and how the taps of a filter read it.
// planner/tile.py derives the same sizes, and a static_assert in each kernel holds the two together.
#pragma once
#include "tensor.cuh"

namespace voxfuse {

template <int Kernel, int Stride, int Dilation, int Padding, bool Transposed, bool Gathered>
struct AxisSpec {
  static constexpr int kKernel = Kernel, kStride = Stride, kDilation = Dilation, kPadding = Padding;
  static constexpr bool kTransposed = Transposed, kGathered = Gathered;
};

// One spatial axis. A *site* is one row of the matrix product; it yields `kPhases` adjacent outputs.
// An *entry* is one position of the tile in shared memory, halo included.
// Taps are either *shifted*, read as offsets into the tile, or *gathered* into extra input channels.
template <class Spec>
struct Axis : Spec {
  using Spec::kDilation, Spec::kGathered, Spec::kKernel, Spec::kPadding, Spec::kStride, Spec::kTransposed;

  static constexpr int kPhases = kTransposed && !kGathered ? kStride : 1;
  static constexpr int kEntriesPerSite = !kTransposed && !kGathered ? kStride : 1;
  static constexpr int kGatheredTaps = kGathered ? kKernel : 1;
  static constexpr int kShiftedTaps = kKernel / kGatheredTaps;
  // Entry 0 lies this far before the input position of site 0.
  static constexpr int kLead =
      kGathered ? 0 : kTransposed ? floor_div((kKernel - 1) * kDilation - kPadding, kStride) : kPadding;

  static VF_CONSTEXPR int phase_of(int tap) {
    return tap * kDilation - kPadding - floor_div(tap * kDilation - kPadding, kPhases) * kPhases;
  }

  static VF_CONSTEXPR int offset_of(int tap) {
    if (kGathered) return 0;
    return kTransposed ? kLead - floor_div(tap * kDilation - kPadding, kStride) : tap * kDilation;
  }

  static VF_CONSTEXPR int taps_in(int phase) {
    int count = 0;
    for (int tap = 0; tap < kShiftedTaps; ++tap) count += phase_of(tap) == phase;
    return count;
  }

  // The shifted taps of a phase, by rising offset.
  static VF_CONSTEXPR int tap_at(int phase, int index) {
    if (!kTransposed || kGathered) return index;
    int tap = kKernel - 1;
    while (tap > 0 && (phase_of(tap) != phase || index-- > 0)) --tap;
    return tap;
  }

  static VF_CONSTEXPR int entries(int sites) {
    return (sites - 1) * kEntriesPerSite + offset_of(kTransposed ? 0 : kKernel - 1) + 1;
  }

  // The input coordinate behind an entry. Out of range where the entry is padding.
  static VF_CONSTEXPR int source(int entry, int gathered_tap) {
    if (!kGathered) return entry - kLead;
    if (!kTransposed) return entry * kStride + gathered_tap * kDilation - kPadding;
    const int spread = entry + kPadding - gathered_tap * kDilation;
    return spread % kStride ? -1 : spread / kStride;
  }
};

// A chunk of channels under one shifted tap: one cell for each site.
struct Unit {
  int chunk, plane_tap, row_tap, column_tap;
  bool exists;
};

// What one element of a cell holds: a channel under one gathered tap.
struct Source {
  int channel, plane_tap, row_tap, column_tap;
  bool exists;
};

// An operand of wgmma, made of octets of adjacent cells: the steps are to the second half of the summed dimension,
// and to the next eight rows or columns. It is unswizzled, so it may start at any cell and a tap is only an offset.
VF_DEVICE unsigned long long descriptor(unsigned cell, unsigned to_second_half, unsigned to_next_eight) {
  return (unsigned long long)to_next_eight << 32 | (cell + (to_second_half << 16));
}

// Laid out as [term][chunk][plane][row][strand][cell], or with kChunksInRows as [term][plane][row][chunk][strand][cell].
// The matrix units read eight adjacent cells, so a row is dealt into strands, in each of which neighbours are
// kInterleave sites apart.
template <class Spec>
struct Tile : Spec {
  using Planes = Axis<typename Spec::PlanesSpec>;
  using Rows = Axis<typename Spec::RowsSpec>;
  using Columns = Axis<typename Spec::ColumnsSpec>;

  // The channels of one *bundle* of groups, under all gathered taps, are cut into *slices*. A tile holds one.
  static constexpr int kCellChannels = kCellBytes / sizeof(typename Spec::Element);
  static constexpr int kSliceChannels = Spec::kChunks * kCellChannels;
  static constexpr int kGatheredTaps = Planes::kGatheredTaps * Rows::kGatheredTaps * Columns::kGatheredTaps;
  static constexpr int kSlices = ceil_div(kGatheredTaps * Spec::kBundleChannels, kSliceChannels);

  static constexpr int kStrands = Columns::kEntriesPerSite * Spec::kInterleave;
  static constexpr int kStrandCells = ceil_div(Columns::entries(Spec::kSiteColumns), kStrands);
  static constexpr int kRowCells = kStrands * kStrandCells;
  static constexpr int kPlaneCells = Rows::entries(Spec::kSiteRows) * kRowCells;
  static constexpr int kEntries = Planes::entries(Spec::kSitePlanes) * kPlaneCells;
  static constexpr int kChunkEntries = Spec::kChunksInRows ? kRowCells : kEntries;
  // The skew keeps lanes that touch different chunks off each other's banks.
  static constexpr int kChunkCells = round_up(kChunkEntries, 8) + Spec::kSkew;
  static constexpr int kTermCells = kEntries / kChunkEntries * Spec::kChunks * kChunkCells;
  static constexpr int kTileBytes = round_up(Spec::kTerms * kTermCells, 8) * kCellBytes;

  static VF_CONSTEXPR Source source_of(unsigned slice, unsigned index) {
    constexpr unsigned kChannels = Spec::kBundleChannels;
    unsigned tap = 0, channel = (kSlices > 1 ? slice : 0) * kSliceChannels + index;
    if constexpr (kChannels % kSliceChannels == 0 && kGatheredTaps > 1) {
      // The same as the general case, in a form that shows the tap to be constant over a slice.
      tap = slice / (kChannels / kSliceChannels);
      channel = slice % (kChannels / kSliceChannels) * kSliceChannels + index;
    } else if constexpr (kGatheredTaps > 1) {
      tap = channel / kChannels;
      channel %= kChannels;
    }
    const bool exists = kGatheredTaps * kChannels % kSliceChannels == 0 || (tap < kGatheredTaps && channel < kChannels);
    return {int(channel), int(tap / Columns::kGatheredTaps / Rows::kGatheredTaps),
            int(tap / Columns::kGatheredTaps % Rows::kGatheredTaps), int(tap % Columns::kGatheredTaps), exists};
  }

  // `row` counts on through the planes.
  static VF_CONSTEXPR int cell_at(int row, int in_row, int chunk) {
    return row * (Spec::kChunksInRows ? Spec::kChunks * kChunkCells : kRowCells) + chunk * kChunkCells + in_row;
  }

  static VF_CONSTEXPR int cell_of(int site_plane, int site_row, int site_column, const Unit& unit) {
    const int plane = site_plane * Planes::kEntriesPerSite + Planes::offset_of(unit.plane_tap);
    const int row = site_row * Rows::kEntriesPerSite + Rows::offset_of(unit.row_tap);
    const unsigned column = site_column * Columns::kEntriesPerSite + Columns::offset_of(unit.column_tap);
    return cell_at(plane * Rows::entries(Spec::kSiteRows) + row, column % kStrands * kStrandCells + column / kStrands, unit.chunk);
  }
};

}  // namespace voxfuse
