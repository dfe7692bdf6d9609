// An epilogue computes with fragments. A fragment is the block of one output plane that a thread holds in registers.
#pragma once
#include "../conv/geometry.cuh"
#include "../pipeline/scheduler.cuh"

namespace voxfuse {

// An axis of size 1 broadcasts. A thread always holds two channels or more, so one channel means a value that
// is the same for all of them.
template <int Lines, int Columns, int Channels>
struct Fragment {
  static constexpr int kLines = Lines, kColumns = Columns, kChannels = Channels;
  float at[Lines][Columns][Channels];

  VF_DEVICE float operator()(int line, int column, int channel) const {
    return at[line % Lines][column % Columns][channel % Channels];
  }

  // Calls body(line, column, channel) for each element.
  template <class Body>
  static VF_DEVICE void for_each(const Body& body) {
#pragma unroll
    for (int line = 0; line < Lines; ++line)
#pragma unroll
      for (int column = 0; column < Columns; ++column)
#pragma unroll
        for (int channel = 0; channel < Channels; ++channel) body(line, column, channel);
  }
};

VF_DEVICE Fragment<1, 1, 1> scalar(float value) { return {{{{value}}}}; }

template <class... Rest>
VF_CONSTEXPR int largest(int first, Rest... rest) {
  ((first = larger(first, rest)), ...);
  return first;
}

// Applies a pointwise operation to fragments, which broadcast against each other.
template <class Operation, class... Inputs>
VF_DEVICE auto each(const Inputs&... inputs) {
  Fragment<largest(Inputs::kLines...), largest(Inputs::kColumns...), largest(Inputs::kChannels...)> result;
  result.for_each([&](int line, int column, int channel) {
    result.at[line][column][channel] = Operation::apply(inputs(line, column, channel)...);
  });
  return result;
}

// A place says where a thread's fragment lies in the output. A thread holds kLines lines of kColumns adjacent outputs.
// The four lanes of a quad share these positions and split the channels, and the eight quads of a warp lie side by side
// along the row.
template <class G>
struct Place {
  static constexpr int kHalfLines = G::kMTilesDown * G::Rows::kPhases;
  static constexpr int kLines = 2 * kHalfLines;
  static constexpr int kColumns = G::kMTilesAcross * G::Columns::kPhases;
  static constexpr int kAdjacentLines = G::kWraps ? G::Rows::kPhases : G::kFlatTiles ? kHalfLines : kLines;
  static constexpr int kGroupRows = G::kGroupRows * G::Rows::kPhases;
  static constexpr int kGroupColumns = G::kGroupColumns * G::Columns::kPhases;
  using Values = Fragment<kLines, kColumns, G::kThreadChannels>;

  const Sizes& sizes;
  const WorkTile& work;
  int consumer, thread, plane;

  VF_DEVICE int warp() const { return unsigned(thread) / kWarp; }
  VF_DEVICE int lane() const { return unsigned(thread) % kWarp; }
  VF_DEVICE int quad_lane() const { return unsigned(thread) % 4; }

  VF_DEVICE int group_row() const {
    return work.first_row * G::Rows::kPhases + consumer / G::kConsumersAcross * kGroupRows;
  }
  VF_DEVICE int group_column() const {
    return work.first_column * G::Columns::kPhases + consumer % G::kConsumersAcross * kGroupColumns;
  }
  VF_DEVICE int row_in_group(int line) const { return G::kFlatTiles ? line % kHalfLines : warp() * kLines + line; }
  VF_DEVICE int column_in_group(int line, int column) const {
    return ((G::kFlatTiles ? 16 * warp() + line / kHalfLines * 8 : 0) + lane() / 4) * kColumns + column;
  }

  VF_DEVICE unsigned wrapped_gemm_row(int line) const {
    const int m_tile = consumer * G::kMTiles + line % kHalfLines / G::Rows::kPhases;
    return 64 * m_tile + 16 * warp() + line / kHalfLines * 8 + lane() / 4;
  }

  VF_DEVICE int row(int line) const {
    if constexpr (!G::kWraps) return group_row() + row_in_group(line);
    return (work.first_row + wrapped_gemm_row(line) / G::Input::kRowCells) * G::Rows::kPhases + line % G::Rows::kPhases;
  }
  VF_DEVICE int column(int line, int column) const {
    if constexpr (!G::kWraps) return group_column() + column_in_group(line, column);
    return (work.first_column + wrapped_gemm_row(line) % G::Input::kRowCells) * kColumns + column;
  }

  VF_DEVICE bool has_position(int line, int index) const {
    const bool in_tile = !G::kWraps || ((wrapped_gemm_row(line) / G::Input::kRowCells < G::Input::kTileRows) &
                                        (wrapped_gemm_row(line) % G::Input::kRowCells < G::Input::kTileColumns));
    return in_tile & (row(line) < int(sizes.output.rows)) & (column(line, index) < int(sizes.output.columns));
  }

  static VF_DEVICE int first_channel() {
    const int n_tile = block_weight_tile<G>();
    return n_tile / G::kNTilesPerGroup * G::kMergedOutputs + n_tile % G::kNTilesPerGroup * G::kBlockChannels;
  }

  static VF_DEVICE bool n_tile_has_channel(int index) {
    if (G::kWholeNTiles) return true;
    const int in_group = block_weight_tile<G>() % G::kNTilesPerGroup * G::kBlockChannels + index;
    return (in_group < G::kMergedOutputs) & (first_channel() + index < G::kGroups * G::kGroupOutputs);
  }

  // For a fragment with `Channels` channels, these two say where one of the thread's channels lies in the tensor, and
  // whether this thread is the one to store it.
  template <int Channels>
  VF_DEVICE int channel(int index) const {
    return Channels == 1 ? 0 : first_channel() + G::channel_of(quad_lane(), index);
  }
  template <int Channels>
  VF_DEVICE bool owns_channel(int index) const {
    return Channels == 1 ? quad_lane() == 0 : n_tile_has_channel(G::channel_of(quad_lane(), index));
  }
};

// An epilogue visitor reads or writes one tensor, as a load or store node of CUTLASS's epilogue visitor tree does.
// `begin` and `end` frame each work tile. `prefetch` announces each plane after the first, while it is still being
// summed.
struct Visitor {
  static constexpr int kScratchBytes = 0;  // The visitor needs this much shared memory for each warpgroup.
  const Tensor& tensor;

  template <class Place>
  VF_DEVICE void begin(const Place&) {}
  template <class Place>
  VF_DEVICE void prefetch(const Place&) {}
  template <class Place>
  VF_DEVICE void end(const Place&) {}
};

}  // namespace voxfuse
