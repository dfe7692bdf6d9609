// Fills a tile from a tensor of any strides. Values go through registers if they must be rounded to TF32 or
// put together from narrow loads. Otherwise they are copied, and a whole tile is in flight at once.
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
  static constexpr int kRows = T::kPlaneCells / T::kRowCells;

  struct RawCell {
    Packet<kLoadBytes> loads[kLoadsPerCell];
  };

  const Tensor& tensor;
  const Extent& extent;
  Origin origin;

  // Calls body(i, address, inside) for each load of one cell.
  template <class Body>
  VF_DEVICE void for_each_load(unsigned tile_plane, unsigned tile_row, unsigned in_row, int chunk, const Body& body) const {
    const int plane = origin.plane * T::Planes::kEntriesPerSite + tile_plane;
    const int row = origin.row * T::Rows::kEntriesPerSite + tile_row;
    const int column = origin.column * T::Columns::kEntriesPerSite + in_row % T::kStrandCells * T::kStrands +
                       in_row / T::kStrandCells;
#pragma unroll
    for (int i = 0; i < kLoadsPerCell; ++i) {
      const Source source = T::source_of(origin.slice, chunk * T::kCellChannels + i * T::kLoadChannels);
      const int channel = (T::kChannels > T::kBundleChannels ? origin.bundle * T::kBundleChannels : 0) + source.channel;
      const int z = T::Planes::source(plane, source.plane_tap);
      const int y = T::Rows::source(row, source.row_tap);
      const int x = T::Columns::source(column, source.column_tap);
      const bool inside = source.exists & within(z, extent.depth) & within(y, extent.rows) & within(x, extent.columns) &
                          (T::kChannels % T::kBundleChannels == 0 || channel < T::kChannels);
      body(i, element_at<Element>(tensor, offset_of<Index>(tensor, origin.sample, channel, z, y, x)), inside);
    }
  }

  VF_DEVICE RawCell fetch(unsigned entry, int chunk) const {
    constexpr bool kOnePlane = T::kEntries == T::kPlaneCells;
    const unsigned plane = kOnePlane ? 0 : entry / T::kPlaneCells, in_plane = entry - plane * T::kPlaneCells;
    RawCell raw;
    for_each_load(plane, in_plane / T::kRowCells, in_plane % T::kRowCells, chunk, [&](int load, const char* from, bool inside) {
      raw.loads[load] = load_global<kLoadBytes>(from, inside & (entry < T::kEntries));
    });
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

  // The wait stands between a batch's loads and its stores. The loads run ahead of it, and the compiler cannot put
  // stores among them, which would make their latencies add up.
  template <class Writer>
  VF_DEVICE void fill_through_registers(unsigned tile, const Writer& ring) const {
    const unsigned rank = ring.rank;
    const int first_chunk = rank % T::kLoadLanes;
#pragma unroll 1
    for (int batch = 0; batch < T::kEntries; batch += T::kLoadBatch * kTeamEntries) {
      const int first_entry = batch + rank / T::kLoadLanes;
      RawCell raw[T::kLoadBatch][kThreadChunks];
#pragma unroll
      for (int i = 0; i < T::kLoadBatch; ++i)
#pragma unroll
        for (int j = 0; j < kThreadChunks; ++j) raw[i][j] = fetch(first_entry + i * kTeamEntries, first_chunk + j * T::kLoadLanes);
      ring.await_room();
#pragma unroll
      for (int i = 0; i < T::kLoadBatch; ++i)
#pragma unroll
        for (int j = 0; j < kThreadChunks; ++j)
#pragma unroll
          for (int term = 0; term < T::kTerms; ++term) {
            const unsigned entry = first_entry + i * kTeamEntries, chunk = first_chunk + j * T::kLoadLanes;
            const int cell = T::kChunksInRows ? T::cell_at(entry / T::kRowCells, entry % T::kRowCells, chunk) : T::cell_at(0, entry, chunk);
            store_shared(tile + (term * T::kTermCells + cell) * kCellBytes, assemble(raw[i][j], term), entry < T::kEntries);
          }
    }
  }

  // The team's entries make a patch this wide, which covers a plane in the fewest moves.
  static VF_CONSTEXPR int patch_columns() {
    int best = 0, fewest = 0;
    for (int columns = smaller(kTeamEntries, T::kRowCells); columns >= smaller(4, T::kRowCells); --columns) {
      const int moves = ceil_div(T::kRowCells, columns) * ceil_div(kRows, kTeamEntries / columns);
      if (!best || moves < fewest) best = columns, fewest = moves;
    }
    return best;
  }

  // A thread goes down a column, since little of an address changes that way.
  VF_DEVICE void fill_by_copies(unsigned tile, unsigned rank) const {
    constexpr unsigned kColumns = patch_columns(), kPatchRows = kTeamEntries / kColumns;
    const unsigned first_row = rank / T::kLoadLanes / kColumns;
    if (first_row >= kPatchRows) return;
#pragma unroll 1
    for (unsigned in_row = rank / T::kLoadLanes % kColumns; in_row < T::kRowCells; in_row += kColumns)
#pragma unroll 1
      for (unsigned plane = 0; plane < T::kEntries / T::kPlaneCells; ++plane)
#pragma unroll 3
        for (unsigned row = first_row; row < kRows; row += kPatchRows)
#pragma unroll
          for (int j = 0; j < kThreadChunks; ++j) {
            const int chunk = rank % T::kLoadLanes + j * T::kLoadLanes;
            const unsigned to = tile + T::cell_at(plane * kRows + row, in_row, chunk) * kCellBytes;
            for_each_load(plane, row, in_row, chunk, [&](int load, const char* from, bool inside) {
              start_copy<kLoadBytes>(to + load * kLoadBytes, from, inside);
            });
          }
  }

  template <class Writer>
  VF_DEVICE void fill(unsigned tile, const Writer& ring) const {
    if constexpr (T::kCopied) ring.await_room(), fill_by_copies(tile, ring.rank);
    else fill_through_registers(tile, ring);
  }
};

}  // namespace voxfuse
