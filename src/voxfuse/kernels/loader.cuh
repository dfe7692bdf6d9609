// Fills a tile from a tensor of any strides. Values go through registers, where they are rounded to TF32.
#pragma once
#include "tile.cuh"

namespace voxfuse {

// The first site of a tile, and the slice that it holds.
struct Origin {
  int sample, bundle, slice, plane, row, column;
};

template <class T, int Threads>
struct TileLoader {
  using Element = typename T::Element;
  using Index = typename T::Index;
  static constexpr int kLoadBytes = T::kLoadChannels * sizeof(Element);
  static constexpr int kLoadsPerCell = kCellBytes / kLoadBytes;
  // kLoadLanes neighbouring lanes share an entry, so that channels-last reads are whole lines.
  static constexpr int kThreadChunks = T::kChunks / T::kLoadLanes;
  static constexpr int kTeamEntries = Threads / T::kLoadLanes;

  struct RawCell {
    Packet<kLoadBytes> loads[kLoadsPerCell];
  };

  const Tensor& tensor;
  const Extent& extent;
  Origin origin;

  VF_DEVICE RawCell fetch(unsigned entry, int chunk) const {
    constexpr bool kOnePlane = T::kEntries == T::kPlaneCells;
    const unsigned in_plane = kOnePlane ? entry : entry % T::kPlaneCells, in_row = in_plane % T::kRowCells;
    const int plane = origin.plane * T::Planes::kEntriesPerSite + (kOnePlane ? 0 : entry / T::kPlaneCells);
    const int row = origin.row * T::Rows::kEntriesPerSite + in_plane / T::kRowCells;
    const int column = origin.column * T::Columns::kEntriesPerSite + in_row % T::kStrandCells * T::kStrands +
                       in_row / T::kStrandCells;
    RawCell raw;
#pragma unroll
    for (int i = 0; i < kLoadsPerCell; ++i) {
      const Source source = T::source_of(origin.slice, chunk * T::kCellChannels + i * T::kLoadChannels);
      const int channel = (T::kChannels > T::kBundleChannels ? origin.bundle * T::kBundleChannels : 0) + source.channel;
      const int z = T::Planes::source(plane, source.plane_tap);
      const int y = T::Rows::source(row, source.row_tap);
      const int x = T::Columns::source(column, source.column_tap);
      const bool wanted = source.exists & (entry < T::kEntries) & within(z, extent.depth) & within(y, extent.rows) &
                          within(x, extent.columns) & (T::kChannels % T::kBundleChannels == 0 || channel < T::kChannels);
      const Index offset = offset_of<Index>(tensor, origin.sample, channel, z, y, x);
      raw.loads[i] = load_global<kLoadBytes>(element_at<Element>(tensor, offset), wanted);
    }
    return raw;
  }

  static VF_DEVICE Cell assemble(const RawCell& raw, int term) {
    constexpr int kLoadWords = (kLoadBytes + 3) / 4;
    Cell cell;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kLoadBytes == 2) cell.at[i] = raw.loads[2 * i].at[0] | raw.loads[2 * i + 1].at[0] << 16;
      else cell.at[i] = raw.loads[i / kLoadWords].at[i % kLoadWords];
      if constexpr (kSame<Element, float>) cell.at[i] = float_bits(tf32_term(bits_float(cell.at[i]), term));
    }
    return cell;
  }

  // All the loads of a batch are issued before its first store, so their latencies overlap.
  VF_DEVICE void fill(unsigned tile, unsigned rank) const {
    const int first_chunk = rank % T::kLoadLanes;
#pragma unroll 1
    for (int batch = 0; batch < T::kEntries; batch += T::kLoadBatch * kTeamEntries) {
      const int first_entry = batch + rank / T::kLoadLanes;
      RawCell raw[T::kLoadBatch][kThreadChunks];
#pragma unroll
      for (int i = 0; i < T::kLoadBatch; ++i)
#pragma unroll
        for (int j = 0; j < kThreadChunks; ++j)
          raw[i][j] = fetch(first_entry + i * kTeamEntries, first_chunk + j * T::kLoadLanes);
#pragma unroll
      for (int i = 0; i < T::kLoadBatch; ++i)
#pragma unroll
        for (int j = 0; j < kThreadChunks; ++j)
#pragma unroll
          for (int term = 0; term < T::kTerms; ++term) {
            const int entry = first_entry + i * kTeamEntries;
            const int cell = term * T::kTermCells + (first_chunk + j * T::kLoadLanes) * T::kChunkCells + entry;
            store_shared(tile + cell * kCellBytes, assemble(raw[i][j], term), entry < T::kEntries);
          }
    }
  }
};

}  // namespace voxfuse
