// The producer fills a tile from tensors of any strides. Values go through registers if they must be rounded to TF32 or
// put together from narrow loads. Otherwise cp.async copies them, and a whole tile is in flight at once. A prologue's
// expressions then run over the tile in place, and leave its padding at zero.
#pragma once
#include "prologue.cuh"
#include "tile.cuh"

namespace voxfuse {

// An origin says where a tile starts, and which channels it holds.
struct Origin {
  int sample, merged_group, channel_tile, plane, row, column;
};

// Loads the cells that one piece of the prologue owns. The planner sees to it that no cell lies in two pieces.
template <class T, int Threads, class Piece>
struct PieceLoader {
  using Element = typename T::Element;
  using Index = typename T::Index;
  using Prologue = typename T::Prologue;
  static constexpr int kLoadBytes = T::kLoadChannels * sizeof(Element);
  static constexpr int kLoadsPerCell = kCellBytes / kLoadBytes;
  // kLoadLanes neighbouring lanes share an entry, so that channels-last reads are whole lines.
  static constexpr int kThreadChunks = T::kChunks / T::kLoadLanes;
  static constexpr int kGroupEntries = Threads / T::kLoadLanes;
  static constexpr int kRows = T::kPlaneCells / T::kRowCells, kPlanes = T::kEntries / T::kPlaneCells;

  struct RawCell {
    Packet<kLoadBytes> loads[kLoadsPerCell];
  };

  struct Sides {
    Cell own, partner;
  };

  // A position says where one load lies in the input that the pieces make together.
  struct Position {
    int channel, z, y, x;
    bool has_channel, inside;
  };

  const Tensor& tensor;
  const Extent& extent;
  const long long* piece_ends;
  Origin origin;
  unsigned tile, rank;

  VF_DEVICE int begin() const { return Piece::kIndex ? piece_ends[Piece::kIndex - 1] : 0; }
  VF_DEVICE int own_channel(int channel) const { return channel - (Prologue::kJoinsChannels ? begin() : 0); }
  VF_DEVICE int own_plane(int plane) const { return (plane - (Prologue::kJoinsChannels ? 0 : begin())) / Piece::kPlanes; }
  VF_DEVICE int own_chunk(int j) const { return rank % T::kLoadLanes + j * T::kLoadLanes; }

  VF_DEVICE Position position(unsigned entry_plane, unsigned entry_row, unsigned in_row, int chunk, int load = 0) const {
    const int plane = origin.plane * T::Planes::kEntryStride + entry_plane;
    const int row = origin.row * T::Rows::kEntryStride + entry_row;
    const int column = origin.column * T::Columns::kEntryStride + in_row % T::kStrandCells * T::kStrands +
                       in_row / T::kStrandCells;
    const Source source = T::source_of(origin.channel_tile, chunk * T::kCellChannels + load * T::kLoadChannels);
    const int channel =
        (T::kChannels > T::kMergedChannels ? origin.merged_group * T::kMergedChannels : 0) + source.channel;
    const int z = Prologue::DepthEdge::fold(T::Planes::source(plane, source.plane_tap), extent.depth);
    const int y = Prologue::RowEdge::fold(T::Rows::source(row, source.row_tap), extent.rows);
    const int x = Prologue::ColumnEdge::fold(T::Columns::source(column, source.column_tap), extent.columns);
    const bool has_channel = source.exists & (T::kChannels % T::kMergedChannels == 0 || channel < T::kChannels);
    return {channel, z, y, x, has_channel,
            bool(has_channel & within(z, extent.depth) & within(y, extent.rows) & within(x, extent.columns))};
  }

  VF_DEVICE const char* address(const Position& at) const {
    return element_at<Element>(tensor, offset_of<Index>(tensor, origin.sample, own_channel(at.channel), own_plane(at.z),
                                                        at.y / Piece::kRows, at.x / Piece::kColumns));
  }

  // The first and the last piece also own the padding at their ends.
  VF_DEVICE bool owns(unsigned plane, int chunk) const {
    const Position at = position(plane, 0, 0, chunk);
    const int index = Prologue::kJoinsChannels ? at.channel : at.z;
    return (Piece::kIndex == 0 || index >= begin()) &
           (Piece::kIndex == Prologue::kPieces - 1 || index < int(piece_ends[Piece::kIndex]));
  }

  VF_DEVICE bool owns_any(int chunk) const {
    bool any = false;
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) any |= owns(plane, chunk);
    return any;
  }

  static VF_CONSTEXPR unsigned plane_of(unsigned entry) { return kPlanes == 1 ? 0 : entry / T::kPlaneCells; }

  VF_DEVICE bool loads(unsigned entry, int chunk) const { return (entry < T::kEntries) & owns(plane_of(entry), chunk); }

  VF_DEVICE RawCell fetch(unsigned entry, int chunk) const {
    const unsigned plane = plane_of(entry), in_plane = entry - plane * T::kPlaneCells;
    RawCell raw;
#pragma unroll
    for (int i = 0; i < kLoadsPerCell; ++i) {
      const Position at = position(plane, in_plane / T::kRowCells, in_plane % T::kRowCells, chunk, i);
      raw.loads[i] = load_global<kLoadBytes, T::kWholeLines>(address(at), at.inside & loads(entry, chunk));
    }
    return raw;
  }

  static VF_DEVICE Cell assemble(const RawCell& raw) {
    constexpr int kLoadWords = (kLoadBytes + 3) / 4;
    Cell cell;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kLoadBytes == 2) cell.at[i] = raw.loads[2 * i].at[0] | raw.loads[2 * i + 1].at[0] << 16;
      else cell.at[i] = raw.loads[i / kLoadWords].at[i % kLoadWords];
    }
    return cell;
  }

  // Stores a cell, in both its parts under 3xTF32. Float32 is rounded only after the prologue's expressions have run.
  template <bool Rounded>
  VF_DEVICE void store(int index, const Cell& values, bool wanted) const {
#pragma unroll
    for (int part = 0; part < T::kTf32Parts; ++part) {
      Cell cell = values;
      if constexpr (Rounded && kSame<Element, float>)
#pragma unroll
        for (int i = 0; i < 4; ++i) cell.at[i] = float_bits(tf32_part(bits_float(cell.at[i]), part));
      store_shared(tile + (part * T::kPartCells + index) * kCellBytes, cell, wanted);
    }
  }

  // The wait for an empty stage stands between a batch's loads and its stores. So the loads run ahead of it, and the
  // compiler cannot put stores among them, which would make their latencies add up.
  template <class Producer>
  VF_DEVICE void fill_through_registers(const Producer& pipeline) const {
#pragma unroll 1
    for (int batch = 0; batch < T::kEntries; batch += T::kLoadBatch * kGroupEntries) {
      const int first_entry = batch + rank / T::kLoadLanes;
      RawCell raw[T::kLoadBatch][kThreadChunks];
#pragma unroll
      for (int i = 0; i < T::kLoadBatch; ++i)
#pragma unroll
        for (int j = 0; j < kThreadChunks; ++j) raw[i][j] = fetch(first_entry + i * kGroupEntries, own_chunk(j));
      pipeline.acquire();
#pragma unroll
      for (int i = 0; i < T::kLoadBatch; ++i)
#pragma unroll
        for (int j = 0; j < kThreadChunks; ++j) {
          const unsigned entry = first_entry + i * kGroupEntries, chunk = own_chunk(j);
          const int cell = T::kChunksInRows ? T::cell_at(entry / T::kRowCells, entry % T::kRowCells, chunk)
                                            : T::cell_at(0, entry, chunk);
          store<!Piece::kHasExprs>(cell, assemble(raw[i][j]), loads(entry, chunk));
        }
    }
  }

  // The group's threads cover a patch of entries at a time. Returns the width that covers a plane in the fewest moves.
  static VF_CONSTEXPR int patch_columns() {
    int best = 0, fewest = 0;
    for (int columns = smaller(kGroupEntries, T::kRowCells); columns >= smaller(4, T::kRowCells); --columns) {
      const int moves = ceil_div(T::kRowCells, columns) * ceil_div(kRows, kGroupEntries / columns);
      if (!best || moves < fewest) best = columns, fewest = moves;
    }
    return best;
  }

  static constexpr unsigned kPatchColumns = patch_columns(), kPatchRows = kGroupEntries / kPatchColumns;

  // A thread goes down a column of entries, through all planes, since little of an address changes that way.
  struct Column {
    static constexpr unsigned kPlaneSteps = ceil_div(kRows, kPatchRows), kSteps = kPlanes * kPlaneSteps;
    unsigned first_row, in_row;

    static VF_DEVICE unsigned plane(unsigned step) { return kPlanes == 1 ? 0 : step / kPlaneSteps; }
    VF_DEVICE unsigned row(unsigned step) const { return first_row + (step - plane(step) * kPlaneSteps) * kPatchRows; }
    VF_DEVICE bool has(unsigned step) const { return kPlaneSteps == 1 || kRows % kPatchRows == 0 || row(step) < kRows; }
    VF_DEVICE int cell(unsigned step, int chunk) const {
      return T::cell_at(plane(step) * kRows + row(step), in_row, chunk);
    }
  };

  template <class Body>
  VF_DEVICE void for_each_column(const Body& body) const {
    const unsigned first_row = rank / T::kLoadLanes / kPatchColumns;
    if (first_row >= smaller<unsigned>(kPatchRows, kRows)) return;
#pragma unroll 1
    for (unsigned in_row = rank / T::kLoadLanes % kPatchColumns; in_row < T::kRowCells; in_row += kPatchColumns)
      body(Column{first_row, in_row});
  }

  VF_DEVICE void copy_entry(unsigned plane, unsigned row, unsigned in_row) const {
#pragma unroll
    for (int j = 0; j < kThreadChunks; ++j) {
      if (!owns(plane, own_chunk(j))) continue;
      const unsigned to = tile + T::cell_at(plane * kRows + row, in_row, own_chunk(j)) * kCellBytes;
#pragma unroll
      for (int i = 0; i < kLoadsPerCell; ++i) {
        const Position at = position(plane, row, in_row, own_chunk(j), i);
        start_copy<kLoadBytes, T::kWholeLines>(to + i * kLoadBytes, address(at), at.inside);
      }
    }
  }

  // Each unbroken run of copies starts with a wait for shared memory, so runs are long. One may span several planes.
  VF_DEVICE void fill_by_copies() const {
    constexpr int kRun = 8, kPlaneSteps = Column::kPlaneSteps, kRunPlanes = larger(1, kRun / kPlaneSteps);
    for_each_column([&](const Column& column) {
      if constexpr (kPlaneSteps <= kRun) {
#pragma unroll kRunPlanes
        for (unsigned plane = 0; plane < kPlanes; ++plane)
#pragma unroll
          for (unsigned step = 0; step < kPlaneSteps; ++step)
            if (column.has(step)) copy_entry(plane, column.row(step), column.in_row);
      } else {
#pragma unroll 1
        for (unsigned plane = 0; plane < kPlanes; ++plane)
#pragma unroll 3
          for (unsigned row = column.first_row; row < kRows; row += kPatchRows) copy_entry(plane, row, column.in_row);
      }
    });
  }

  // A thread may skip a piece without acquiring the stage, because each of its cells belongs to some other piece.
  template <class Producer>
  VF_DEVICE void fill(const Producer& pipeline) const {
    bool any = false;
#pragma unroll
    for (int j = 0; j < kThreadChunks; ++j) any |= owns_any(own_chunk(j));
    if (!any) return;
    if constexpr (T::kCopied) pipeline.acquire(), fill_by_copies();
    else fill_through_registers(pipeline);
  }

  // Runs the piece's expressions in place. A thread comes back to the cells that it copied, so it waits for no other.
  VF_DEVICE void apply_exprs(const Tensor* operand_tensors) const {
#pragma unroll 1
    for (int j = 0; j < kThreadChunks; ++j) {
      const int chunk = own_chunk(j);
      if (!owns_any(chunk)) continue;
      const Position first = position(0, 0, 0, chunk);
      float operands[T::kCellChannels][Piece::kPaired + Piece::kOperands + 1];
#pragma unroll
      for (int i = 0; i < T::kCellChannels; ++i)
        Piece::read_operands(operand_tensors + Piece::kPaired, origin.sample, own_channel(first.channel) + i,
                             first.has_channel, operands[i] + Piece::kPaired);
      finish_copies();

      // Shared memory answers slowly while the consumers keep it busy. So two cells take turns, and each is read
      // while the other is computed. With one, the compiler would put off the read to save registers.
      for_each_column([&](const Column& column) {
        const auto read = [&](unsigned step) {
          const bool exists = (step < Column::kSteps) & column.has(step);
          const unsigned at = tile + column.cell(exists ? step : 0, chunk) * kCellBytes;
          return Sides{load_shared<Cell>(at), Piece::kPaired ? load_shared<Cell>(at + T::kSideBytes) : Cell{}};
        };
        Sides cells[] = {read(0), read(1)};
#pragma unroll 1
        for (unsigned pair = 0; pair < Column::kSteps; pair += 2)
#pragma unroll
          for (int turn = 0; turn < 2; ++turn) {
            const unsigned step = pair + turn, plane = column.plane(step);
            if (Column::kSteps % 2 && step == Column::kSteps) break;
            float values[T::kCellChannels];
#pragma unroll
            for (int i = 0; i < T::kCellChannels; ++i) {
              if constexpr (Piece::kPaired) operands[i][0] = unpack<Element>(cells[turn].partner, i);
              values[i] = Piece::apply(unpack<Element>(cells[turn].own, i), operands[i]);
            }
            cells[turn] = read(step + 2);
            const bool is_own = column.has(step) & (kPlanes == 1 || owns(plane, chunk));
            store<true>(column.cell(step, chunk), pack<Element>(values),
                        is_own & position(plane, column.row(step), column.in_row, chunk).inside);
          }
      });
    }
  }

  // Replaces each cell with half of itself plus `sign` times half of the same cell in the tile behind this one. A
  // thread has copied the same cells of both tiles, whichever pieces they came from, so it waits for no other.
  VF_DEVICE void average_with_next_tile(float sign) const {
    const unsigned half = narrow_pair<Element>(0.5f, 0.5f), signed_half = narrow_pair<Element>(sign / 2, sign / 2);
    finish_copies();
    static_assert(kPlanes == 1);
    for_each_column([&](const Column& column) {
#pragma unroll 2
      for (unsigned row = column.first_row; row < kRows; row += kPatchRows)
#pragma unroll
        for (int j = 0; j < kThreadChunks; ++j) {
          const unsigned at = tile + T::cell_at(row, column.in_row, own_chunk(j)) * kCellBytes;
          Cell cell = load_shared<Cell>(at);
          const Cell other = load_shared<Cell>(at + T::kTileBytes);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            cell.at[i] = fma_pair<Element>(cell.at[i], half, fma_pair<Element>(other.at[i], signed_half, 0));
          store_shared(at, cell, true);
        }
    });
  }
};

// Fills a whole tile, piece by piece. `tensor` is the first piece's, and the prologue's other tensors lie in `further`.
template <class T, class Producer>
struct TileLoader {
  using Prologue = typename T::Prologue;

  const Producer& pipeline;
  unsigned tile;
  const Extent& extent;
  Origin origin;
  const Tensor& tensor;
  const Tensor* further = nullptr;
  const long long* piece_ends = nullptr;

  template <class Piece>
  VF_DEVICE PieceLoader<T, Producer::kGroupThreads, Piece> loader_of(Piece, int side = 0) const {
    return {Piece::kTensor + side ? further[Piece::kTensor + side - 1] : tensor,
            extent,
            piece_ends,
            origin,
            tile + side * T::kSideBytes,
            unsigned(pipeline.rank)};
  }

  VF_DEVICE void fill() const {
    Prologue::for_each_piece([&](auto piece) {
      loader_of(piece).fill(pipeline);
      if constexpr (piece.kPaired) loader_of(piece, 1).fill(pipeline);
    });
  }

  VF_DEVICE void apply_exprs() const {
    if constexpr (Prologue::kHasExprs && !T::kCopied) pipeline.sync_group();
    Prologue::for_each_piece([&](auto piece) {
      if constexpr (piece.kHasExprs) loader_of(piece).apply_exprs(further + piece.kTensor);
    });
  }

  VF_DEVICE void average_with_next_tile(float sign) const {
    loader_of(Piece<0, 0, 1, 1, 1>{}).average_with_next_tile(sign);
  }
};

}  // namespace voxfuse
