// This file lays out a tile of a tensor in shared memory, halo included, and says how the taps of a filter read it.
// planner/tile.py derives the same sizes, and a static_assert in each kernel holds the two together.
#pragma once
#include "../common/tensor.cuh"

namespace voxfuse {

template <int Kernel, int Stride, int Dilation, int Padding, bool Transposed, bool Im2col>
struct AxisSpec {
  static constexpr int kKernel = Kernel, kStride = Stride, kDilation = Dilation, kPadding = Padding;
  static constexpr bool kTransposed = Transposed, kIm2col = Im2col;
};

// This is one spatial axis of a tile. A tile is measured in positions, each of which is a GEMM row of the convolution
// and yields `kPhases` adjacent outputs. An *entry* is one position of the input in shared memory, halo included.
// Taps are either *shifted*, which reads them as offsets into the tile, or unfolded into extra channels by im2col.
template <class Spec>
struct Axis : Spec {
  using Spec::kDilation, Spec::kIm2col, Spec::kKernel, Spec::kPadding, Spec::kStride, Spec::kTransposed;

  static constexpr int kPhases = kTransposed && !kIm2col ? kStride : 1;
  static constexpr int kEntryStride = !kTransposed && !kIm2col ? kStride : 1;
  static constexpr int kIm2colTaps = kIm2col ? kKernel : 1;
  static constexpr int kShiftedTaps = kKernel / kIm2colTaps;
  // Entry 0 lies this far before the input under the tile's first position.
  static constexpr int kLead =
      kIm2col ? 0 : kTransposed ? floor_div((kKernel - 1) * kDilation - kPadding, kStride) : kPadding;

  static VF_CONSTEXPR int phase_of(int tap) {
    return tap * kDilation - kPadding - floor_div(tap * kDilation - kPadding, kPhases) * kPhases;
  }

  static VF_CONSTEXPR int offset_of(int tap) {
    if (kIm2col) return 0;
    return kTransposed ? kLead - floor_div(tap * kDilation - kPadding, kStride) : tap * kDilation;
  }

  static VF_CONSTEXPR int taps_in(int phase) {
    int count = 0;
    for (int tap = 0; tap < kShiftedTaps; ++tap) count += phase_of(tap) == phase;
    return count;
  }

  // Returns the shifted taps of a phase, in the order of rising offset.
  static VF_CONSTEXPR int tap_at(int phase, int index) {
    if (!kTransposed || kIm2col) return index;
    int tap = kKernel - 1;
    while (tap > 0 && (phase_of(tap) != phase || index-- > 0)) --tap;
    return tap;
  }

  static VF_CONSTEXPR int entries(int positions) {
    return (positions - 1) * kEntryStride + offset_of(kTransposed ? 0 : kKernel - 1) + 1;
  }

  // Returns the input coordinate that an entry holds. It is out of range where the entry is padding.
  static VF_CONSTEXPR int source(int entry, int im2col_tap) {
    if (!kIm2col) return entry - kLead;
    if (!kTransposed) return entry * kStride + im2col_tap * kDilation - kPadding;
    const int spread = entry + kPadding - im2col_tap * kDilation;
    return spread % kStride ? -1 : spread / kStride;
  }
};

// A unit is one chunk of channels under one shifted tap, so it has one cell for each position.
struct Unit {
  int chunk, plane_tap, row_tap, column_tap;
  bool exists;
};

// A source says what one element of a cell holds, which is one channel under one im2col tap.
struct Source {
  int channel, plane_tap, row_tap, column_tap;
  bool exists;
};

// Returns the matrix descriptor of a wgmma operand, which is made of core matrices of eight adjacent cells. The two
// strides lead to the second half of K, and to the next eight rows or columns. The operand is not swizzled, so it may
// start at any cell, and a tap is only an offset.
VF_DEVICE unsigned long long descriptor(unsigned cell, unsigned to_second_half, unsigned to_next_eight) {
  return (unsigned long long)to_next_eight << 32 | (cell + (to_second_half << 16));
}

// A tile is laid out as [part][chunk][plane][row][strand][cell], or with kChunksInRows as
// [part][plane][row][chunk][strand][cell]. Tensor cores read eight adjacent cells, but with a stride or interleaved
// m-tiles the eight that belong together lie apart. So a row is dealt into *strands*, each of which holds every
// kStrands-th entry.
template <class Spec>
struct Tile : Spec {
  using Planes = Axis<typename Spec::PlanesSpec>;
  using Rows = Axis<typename Spec::RowsSpec>;
  using Columns = Axis<typename Spec::ColumnsSpec>;

  // The channels of one merged group, under all im2col taps, are cut into *channel tiles*, and a stage holds one. They
  // are the K tiles of the convolution, and cut up M and N in wgrad.
  static constexpr int kCellChannels = kCellBytes / sizeof(typename Spec::Element);
  static constexpr int kTileChannels = Spec::kChunks * kCellChannels;
  static constexpr int kIm2colTaps = Planes::kIm2colTaps * Rows::kIm2colTaps * Columns::kIm2colTaps;
  static constexpr int kChannelTiles = ceil_div(kIm2colTaps * Spec::kMergedChannels, kTileChannels);

  // 3xTF32 keeps two copies of the tile, one with each value's big part and one with its small part.
  static constexpr bool k3xTf32 = Spec::kTf32Parts == 2;

  static constexpr int kStrands = Columns::kEntryStride * Spec::kInterleave;
  static constexpr int kStrandCells = ceil_div(Columns::entries(Spec::kTileColumns), kStrands);
  static constexpr int kRowCells = kStrands * kStrandCells;
  static constexpr int kPlaneCells = Rows::entries(Spec::kTileRows) * kRowCells;
  static constexpr int kEntries = Planes::entries(Spec::kTilePlanes) * kPlaneCells;
  static constexpr int kChunkEntries = Spec::kChunksInRows ? kRowCells : kEntries;
  // The skew keeps lanes that touch different chunks off each other's banks.
  static constexpr int kChunkCells = round_up(kChunkEntries, 8) + Spec::kSkew;
  static constexpr int kPartCells = kEntries / kChunkEntries * Spec::kChunks * kChunkCells;
  // The partners of a prologue's pieces lie in a second *side*, which is laid out like the first.
  static constexpr int kSideBytes = round_up(Spec::kTf32Parts * kPartCells, 8) * kCellBytes;
  static constexpr int kTileBytes = Spec::Prologue::kSides * kSideBytes;

  static VF_CONSTEXPR Source source_of(unsigned channel_tile, unsigned index) {
    constexpr unsigned kChannels = Spec::kMergedChannels;
    unsigned tap = 0, channel = (kChannelTiles > 1 ? channel_tile : 0) * kTileChannels + index;
    if constexpr (kChannels % kTileChannels == 0 && kIm2colTaps > 1) {
      // This equals the general case, in a form that shows the compiler that a channel tile has only one tap.
      tap = channel_tile / (kChannels / kTileChannels);
      channel = channel_tile % (kChannels / kTileChannels) * kTileChannels + index;
    } else if constexpr (kIm2colTaps > 1) {
      tap = channel / kChannels;
      channel %= kChannels;
    }
    const bool exists = kIm2colTaps * kChannels % kTileChannels == 0 || (tap < kIm2colTaps && channel < kChannels);
    return {int(channel), int(tap / Columns::kIm2colTaps / Rows::kIm2colTaps),
            int(tap / Columns::kIm2colTaps % Rows::kIm2colTaps), int(tap % Columns::kIm2colTaps), exists};
  }

  // Returns the index of a cell. `row` counts on from one plane through the next.
  static VF_CONSTEXPR int cell_at(int row, int in_row, int chunk) {
    return row * (Spec::kChunksInRows ? Spec::kChunks * kChunkCells : kRowCells) + chunk * kChunkCells + in_row;
  }

  // Returns the cell that a unit reads for one position of the tile.
  static VF_CONSTEXPR int cell_of(int tile_plane, int tile_row, int tile_column, const Unit& unit) {
    const int plane = tile_plane * Planes::kEntryStride + Planes::offset_of(unit.plane_tap);
    const int row = tile_row * Rows::kEntryStride + Rows::offset_of(unit.row_tap);
    const unsigned column = tile_column * Columns::kEntryStride + Columns::offset_of(unit.column_tap);
    return cell_at(plane * Rows::entries(Spec::kTileRows) + row, column % kStrands * kStrandCells + column / kStrands,
                   unit.chunk);
  }
};

}  // namespace voxfuse
