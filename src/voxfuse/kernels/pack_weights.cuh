// Rearranges the weights into the cells that the matrix units read: [part][slice][term][product][side][column].
// It runs on every call, since an optimizer can change weights without leaving a trace.
#pragma once
#include "geometry.cuh"
#include "schedule.cuh"

namespace voxfuse {

// The accumulators deal columns to threads in pairs. This order gives each thread adjacent channels instead.
template <class G>
VF_CONSTEXPR int channel_in_column(int column) {
  return column % 8 / 2 * G::kThreadChannels + column / 8 * 2 + column % 2;
}

// One thread packs one cell.
template <class G, int Tensors>
VF_DEVICE void pack_weights(const Arguments<Tensors>& arguments) {
  using Element = typename G::Element;
  using Input = typename G::Input;
  constexpr int kCells = G::weight_cells();
  const long long index = (long long)block_index() * kWarpgroup + thread_index();
  if (index >= (long long)G::kParts * Input::kSlices * kCells) return;
  const int cell = index % kCells, slice = index / kCells % Input::kSlices, part = index / kCells / Input::kSlices;

  int phase = 0, product = cell / G::kWidth / 2;
  while (product >= G::products_in(phase)) product -= G::products_in(phase++);
  const Unit unit = G::unit_of(phase, product, cell / G::kWidth % 2);
  const int slot_tap = G::Depth::tap_in(cell % G::kWidth / G::kBlockChannels);
  const int output = part % G::kPartsPerBundle * G::kBlockChannels + channel_in_column<G>(cell % G::kBlockChannels);
  const int group = part / G::kPartsPerBundle * G::kBundledGroups + output / G::kGroupOutputs;
  const int group_output = output % G::kGroupOutputs;

  const Tensor& weight = arguments.tensors[kWeight];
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
    const long long to = (index / kCells * Input::kTerms + term) * kCells + cell;
    store_global<kCellBytes>(element_at<Cell>(arguments.tensors[kWorkspace], to), pack<Element>(terms), true);
  }
}

}  // namespace voxfuse
