// Packing rearranges the weights into the cells that the tensor cores read: [N tile][K tile][part][mma][side][column].
// It runs on every call, since an optimizer can change weights without leaving a trace.
#pragma once
#include "direct.cuh"

namespace voxfuse {

// The accumulators deal columns to threads in pairs. This order gives each thread its runs of channels instead.
template <class G>
VF_CONSTEXPR int channel_in_column(int column) {
  return G::channel_of(column % 8 / 2, column / 8 * 2 + column % 2);
}

// Packs one cell of an N tile, and calls store(offset, cell), twice under 3xTF32.
template <class G, class Store>
VF_DEVICE void pack_cell(const Tensor& weight, int n_tile, unsigned index, const Store& store) {
  using Element = typename G::Element;
  using Input = typename G::Input;
  constexpr int kCells = G::weight_cells();
  const unsigned cell = index % kCells, k_tile = index / kCells;

  int phase = 0, mma_index = cell / G::kGemmN / 2;
  while (mma_index >= G::mmas_in(phase)) mma_index -= G::mmas_in(phase++);
  const Unit unit = G::unit_of(phase, mma_index, cell / G::kGemmN % 2);
  const int depth_tap = G::Depth::tap_in(cell % G::kGemmN / G::kBlockChannels);
  const int output = n_tile % G::kNTilesPerGroup * G::kBlockChannels + channel_in_column<G>(cell % G::kBlockChannels);
  const int group = n_tile / G::kNTilesPerGroup * G::kMergedGroups + output / G::kGroupOutputs;
  const int group_output = output % G::kGroupOutputs;

  float values[Input::kCellChannels];
#pragma unroll
  for (int i = 0; i < Input::kCellChannels; ++i) {
    const Source source = Input::source_of(k_tile % Input::kChannelTiles, unit.chunk * Input::kCellChannels + i);
    const int group_input = source.channel % G::kGroupInputs;
    // Merged groups make a block-diagonal matrix.
    const bool wanted = unit.exists && source.exists && output < G::kMergedOutputs && group < G::kGroups &&
                        source.channel / G::kGroupInputs == output / G::kGroupOutputs;
    constexpr bool kTransposed = G::Depth::kTransposed;
    values[i] = G::DepthSum::weight(k_tile, depth_tap + source.plane_tap, [&](int plane_tap) {
      const long long offset = offset_of<long long>(
          weight, kTransposed ? group * G::kGroupInputs + group_input : group * G::kGroupOutputs + group_output,
          kTransposed ? group_output : group_input, plane_tap, unit.row_tap + source.row_tap,
          unit.column_tap + source.column_tap);
      return load_one<Element>(element_at<Element>(weight, offset), wanted);
    });
  }

#pragma unroll
  for (int part = 0; part < Input::kTf32Parts; ++part) {
    float parts[Input::kCellChannels];
#pragma unroll
    for (int i = 0; i < Input::kCellChannels; ++i)
      parts[i] = kSame<Element, float> ? tf32_part(values[i], part) : values[i];
    store((k_tile * Input::kTf32Parts + part) * kCells + cell, pack<Element>(parts));
  }
}

// Returns the cell of an N tile that a thread packs. Neighbouring threads take the taps of one output channel, which
// lie together in the filter, and two such channels fill each sector that they write.
template <class G>
VF_DEVICE unsigned cell_of_thread(unsigned thread) {
  constexpr unsigned kColumns = G::kBlockChannels, kLines = G::kKTiles * G::weight_cells() / kColumns;
  return thread / 2 % kLines * kColumns + thread / 2 / kLines * 2 + thread % 2;
}

// Packs all weights into the workspace, as a launch of its own. One thread packs one cell.
template <class G, int Tensors>
VF_DEVICE void pack_weights(const Arguments<Tensors>& arguments) {
  constexpr long long kNTileCells = G::kKTiles * G::weight_cells();
  const long long index = (long long)block_index() * kWarpgroup + thread_index(), n_tile = index / kNTileCells;
  const unsigned own = cell_of_thread<G>(index % kNTileCells);
  if (n_tile < G::kNTiles)
    pack_cell<G>(arguments.tensors[G::kWeightIndex], n_tile, own, [&](int offset, const Cell& cell) {
      const long long to = n_tile * kNTileCells * G::Input::kTf32Parts + offset;
      store_global<kCellBytes>(element_at<Cell>(arguments.tensors[G::kWorkspaceIndex], to), cell, true);
    });
}

// Packs one block's weights straight into shared memory. For few weights that is quicker than another launch.
template <class G>
struct OwnWeights {
  template <int Threads>
  static VF_DEVICE void pack_into(const Tensor& weight, unsigned to, int rank) {
#pragma unroll 2
    for (int index = rank; index < G::kKTiles * G::weight_cells(); index += Threads)
      pack_cell<G>(weight, block_weight_tile<G>(), index,
                   [&](int offset, const Cell& cell) { store_shared(to + offset * kCellBytes, cell, true); });
    fence_async_proxy();
  }
};

}  // namespace voxfuse
