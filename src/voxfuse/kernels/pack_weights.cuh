// Rearranges the weights into the cells that the matrix units read: [part][slice][term][product][side][column].
// It runs on every call, since an optimizer can change weights without leaving a trace.
#pragma once
#include "geometry.cuh"
#include "schedule.cuh"

namespace voxfuse {

// The accumulators deal columns to threads in pairs. This order gives each thread its runs of channels instead.
template <class G>
VF_CONSTEXPR int channel_in_column(int column) {
  return G::channel_of(column % 8 / 2, column / 8 * 2 + column % 2);
}

// Packs one of a part's cells, and calls store(offset, cell) for each of its terms.
template <class G, class Store>
VF_DEVICE void pack_cell(const Tensor& weight, int part, unsigned index, const Store& store) {
  using Element = typename G::Element;
  using Input = typename G::Input;
  constexpr int kCells = G::weight_cells();
  const unsigned cell = index % kCells, slice = index / kCells;

  int phase = 0, product = cell / G::kWidth / 2;
  while (product >= G::products_in(phase)) product -= G::products_in(phase++);
  const Unit unit = G::unit_of(phase, product, cell / G::kWidth % 2);
  const int slot_tap = G::Depth::tap_in(cell % G::kWidth / G::kBlockChannels);
  const int output = part % G::kPartsPerBundle * G::kBlockChannels + channel_in_column<G>(cell % G::kBlockChannels);
  const int group = part / G::kPartsPerBundle * G::kBundledGroups + output / G::kGroupOutputs;
  const int group_output = output % G::kGroupOutputs;

  float values[Input::kCellChannels];
#pragma unroll
  for (int i = 0; i < Input::kCellChannels; ++i) {
    const Source source = Input::source_of(slice, unit.chunk * Input::kCellChannels + i);
    const int group_input = source.channel % G::kGroupInputs;
    // Bundled groups make a block-diagonal matrix.
    const bool wanted = unit.exists && source.exists && output < G::kBundleOutputs && group < G::kGroups &&
                        source.channel / G::kGroupInputs == output / G::kGroupOutputs;
    constexpr bool kTransposed = G::Depth::kTransposed;
    const long long offset = offset_of<long long>(
        weight, kTransposed ? group * G::kGroupInputs + group_input : group * G::kGroupOutputs + group_output,
        kTransposed ? group_output : group_input, slot_tap + source.plane_tap, unit.row_tap + source.row_tap,
        unit.column_tap + source.column_tap);
    values[i] = load_one<Element>(element_at<Element>(weight, offset), wanted);
  }

#pragma unroll
  for (int term = 0; term < Input::kTerms; ++term) {
    float terms[Input::kCellChannels];
#pragma unroll
    for (int i = 0; i < Input::kCellChannels; ++i) terms[i] = kSame<Element, float> ? tf32_term(values[i], term) : values[i];
    store((slice * Input::kTerms + term) * kCells + cell, pack<Element>(terms));
  }
}

// A launch of its own, into the workspace. One thread packs one cell.
template <class G, int Tensors>
VF_DEVICE void pack_weights(const Arguments<Tensors>& arguments) {
  constexpr long long kPartCells = G::Input::kSlices * G::weight_cells();
  const long long index = (long long)block_index() * kWarpgroup + thread_index(), part = index / kPartCells;
  if (part < G::kParts)
    pack_cell<G>(arguments.tensors[kWeight], part, index % kPartCells, [&](int offset, const Cell& cell) {
      const long long to = part * kPartCells * G::Input::kTerms + offset;
      store_global<kCellBytes>(element_at<Cell>(arguments.tensors[kWorkspace], to), cell, true);
    });
}

// For few weights it is sooner done if each block packs its own, straight into shared memory.
template <class G, int Threads>
VF_DEVICE void pack_own_weights(const Tensor& weight, unsigned to, int rank) {
#pragma unroll 2
  for (int index = rank; index < G::Input::kSlices * G::weight_cells(); index += Threads)
    pack_cell<G>(weight, block_part<G>(), index,
                 [&](int offset, const Cell& cell) { store_shared(to + offset * kCellBytes, cell, true); });
  fence_async_proxy();
}

}  // namespace voxfuse
