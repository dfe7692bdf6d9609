// The convolution kernel. A block is persistent: one warpgroup loads input planes into a ring, and the others
// multiply each plane into all the output planes that it touches, then hand finished planes to the epilogue.
#pragma once
#include "fragment.cuh"
#include "loader.cuh"
#include "main_loops.cuh"
#include "pack_weights.cuh"
#include "ring.cuh"

namespace voxfuse {

// The output planes that are being summed, one in each slot.
template <class G>
struct PlanesInFlight {
  static constexpr int kSlotFloats = G::kBlockChannels / 2;
  Accumulators<G> sums = {};

  template <class MainLoop>
  VF_DEVICE void add(const MainLoop& loop, unsigned tile, unsigned weights) {
    if constexpr (G::Input::kTerms == 1) {
      loop.template multiply<false>(sums, tile, weights);
    } else {
      // Tensor cores truncate as they accumulate. Over a long sum that bias would cost fp32 accuracy.
      Accumulators<G> stage = {};
      loop.template multiply<true>(stage, tile, weights);
      sums.for_each([&](float& sum, int m_tile, int phase, int i) { sum += stage.at[m_tile][phase][i]; });
    }
  }

  // One of the planes that a step finishes. A plane that no tap reaches is zero.
  template <int Plane>
  VF_DEVICE typename Place<G>::Values finished() const {
    constexpr int kSlot = Plane / G::Depth::kSlotGap, kDown = G::Rows::kPhases, kAcross = G::Columns::kPhases;
    typename Place<G>::Values values = {};
    if constexpr (Plane % G::Depth::kSlotGap == 0 && kSlot < G::Depth::kSlots)
      values.for_each([&](int line, int column, int channel) {
        const int half = line / Place<G>::kHalfLines, row = line % Place<G>::kHalfLines;
        const float* from = sums.at[row / kDown * G::kTilesAcross + column / kAcross][row % kDown * kAcross + column % kAcross];
        values.at[line][column][channel] = from[kSlot * kSlotFloats + channel / 2 * 4 + half * 2 + channel % 2];
      });
    return values;
  }

  VF_DEVICE void advance() {
    constexpr int kShift = G::Depth::kPlanes / G::Depth::kSlotGap * kSlotFloats;
    sums.for_each([&](float& sum, int m_tile, int phase, int i) {
      sum = i + kShift < G::kWidth / 2 ? sums.at[m_tile][phase][(i + kShift) % (G::kWidth / 2)] : 0;
    });
  }
};

// Steps that fall on planes of zeros load and multiply nothing.
template <class G>
VF_DEVICE int slices_in(const Sizes& sizes, int step) {
  constexpr bool kPadsWithZeros = kSame<typename G::Input::Prologue::DepthEdge, Zeros>;
  return G::Depth::kGathered || !kPadsWithZeros || within(step, sizes.input.depth) ? G::Input::kSlices : 0;
}

template <class G>
VF_DEVICE unsigned weights_of(const Ring<G>& ring, int slice) {
  constexpr int kSliceBytes = G::slice_weight_bytes();
  return G::kResidentWeights ? ring.resident() + slice * kSliceBytes : ring.data() + G::Input::kTileBytes;
}

template <class G>
VF_DEVICE const char* packed_weights(const Tensor& workspace, int slice) {
  constexpr long long kSliceBytes = G::slice_weight_bytes();
  return workspace.data + ((long long)block_part<G>() * G::Input::kSlices + slice) * kSliceBytes;
}

// The consumers do this, since they have nothing else to do until the first tile is there.
template <class G, int Tensors>
VF_DEVICE void load_resident_weights(const Arguments<Tensors>& arguments, int rank) {
  using R = Ring<G>;
  constexpr int kThreads = G::kConsumers * kWarpgroup;
  if constexpr (G::kPacksOwnWeights)
    pack_own_weights<G, kThreads>(arguments.tensors[kWeight], R::resident(), rank);
  else
    copy_to_shared<kThreads>(R::resident(), packed_weights<G>(arguments.tensors[kWorkspace], 0), R::kResidentBytes,
                             R::resident_filled(), rank);
  arrive(R::resident_filled());
  wait_phase(R::resident_filled(), 0);
}

template <class G, int Tensors>
VF_DEVICE void load_planes(const Arguments<Tensors>& arguments, int thread) {
  using Input = typename G::Input;
  constexpr int kTeam = Ring<G>::kTeamThreads, kSliceBytes = G::slice_weight_bytes();
  const Sizes& sizes = arguments.sizes;
  const int bundle = block_part<G>() / G::kPartsPerBundle;
  RingWriter<G> ring(thread);
  for_each_item<G>(sizes, [&](const Item& item) {
#pragma unroll 1
    for (int step = G::Depth::first_step(item.first_plane); step <= G::Depth::last_step(item.end_plane - 1); ++step)
#pragma unroll 1
      for (int slice = 0; slice < slices_in<G>(sizes, step); ++slice)
        ring.write([&] {
          if constexpr (!G::kResidentWeights) {
            ring.await_room();
            copy_to_shared<kTeam>(weights_of(ring, slice), packed_weights<G>(arguments.tensors[kWorkspace], slice),
                                  kSliceBytes, ring.filled(), ring.rank);
          }
          const Origin origin{item.sample, bundle, slice, step, item.site_row, item.site_column};
          const TileLoader<Input, RingWriter<G>> input{ring, ring.data(), sizes.input, origin, arguments.tensors[kInput],
                                                       arguments.template further<Input>(), sizes.seams};
          input.fill();
          input.apply_steps();
        });
  });
}

template <class G, class MainLoop, class Epilogue, int Tensors>
VF_DEVICE void sum_planes(const Arguments<Tensors>& arguments, int consumer, int thread) {
  const Sizes& sizes = arguments.sizes;
  constexpr int kDownCells = G::kGroupRows * G::kDownCells;
  constexpr int kAcrossCells = G::kGroupColumns / G::kTilesAcross;
  const int own_cells = consumer / G::kConsumersAcross * kDownCells + consumer % G::kConsumersAcross * kAcrossCells;
  const MainLoop loop(consumer, thread);
  Epilogue epilogue(arguments.tensors);
  // Only streamed weights enter a stage by a bulk copy.
  RingReader<G, MainLoop::kReadsThroughGenericProxy && !G::kResidentWeights> ring;
  if constexpr (G::kResidentWeights) load_resident_weights<G>(arguments, consumer * kWarpgroup + thread);

  for_each_item<G>(sizes, [&](const Item& item) VF_INLINE {
    Place<G> place{sizes, item, consumer, thread, item.first_plane};
    PlanesInFlight<G> planes;
    epilogue.for_each_port([&](auto& port) { port.begin(place); });
#pragma unroll 1
    for (int step = G::Depth::first_step(item.first_plane); step <= G::Depth::last_step(item.end_plane - 1); ++step) {
#pragma unroll 1
      for (int slice = 0; slice < slices_in<G>(sizes, step); ++slice)
        ring.read([&]() VF_INLINE { planes.add(loop, ring.data() + own_cells * kCellBytes, weights_of(ring, slice)); });
      unroll<G::Depth::kPlanes>([&](auto index) VF_INLINE {
        place.plane = step * G::Depth::kPlanes - G::Depth::kLag + index.value;
        if (place.plane < item.first_plane || place.plane >= item.end_plane) return;
        epilogue.apply(place, planes.template finished<index.value>());
        ++place.plane;
        epilogue.for_each_port([&](auto& port) { port.expect(place); });
      });
      planes.advance();
    }
    epilogue.for_each_port([&](auto& port) { port.end(place); });
  });
}

template <class G, template <class> class MainLoop, class Epilogue, int Tensors>
VF_DEVICE void convolve(const Arguments<Tensors>& arguments) {
  // compute-sanitizer takes an operand of wgmma for one run of 2 KB, which a tile of one chunk may end before.
  constexpr int kSlackBytes = G::Input::kChunks == 1 ? 1024 : 0;
  static_assert(Ring<G>::kBytes + G::kConsumers * Epilogue::kScratchBytes + kSlackBytes == G::kSharedBytes,
                "the planner and the kernel disagree on shared memory");
  split_roles<G>([&](int thread) VF_INLINE { load_planes<G>(arguments, thread); },
                 [&](int consumer, int thread) VF_INLINE { sum_planes<G, MainLoop<G>, Epilogue>(arguments, consumer, thread); });
}

}  // namespace voxfuse
