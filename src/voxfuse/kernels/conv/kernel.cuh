// This is the convolution kernel, which also runs dgrad. A block is persistent. Its producer loads input planes into
// the pipeline. Its consumers multiply each plane into all the output planes that it touches, and hand those that are
// finished to the epilogue.
#pragma once
#include "../epilogue/fragment.cuh"
#include "../pipeline/loader.cuh"
#include "main_loops.cuh"
#include "pack_weights.cuh"
#include "../pipeline/pipeline.cuh"

namespace voxfuse {

// The rolling accumulators hold the output planes that are being summed, one for each depth tap.
template <class G>
struct RollingAccumulators {
  static constexpr int kAccumulatorFloats = G::kBlockChannels / 2;
  Accumulators<G> sums = {};

  template <class MainLoop>
  VF_DEVICE void add(const MainLoop& loop, unsigned tile, unsigned weights) {
    if constexpr (!G::Input::k3xTf32) {
      loop.template multiply<false>(sums, tile, weights);
    } else {
      // Tensor cores truncate as they accumulate, and over a long sum that bias would cost float32 accuracy. So each
      // stage starts from zero, and is added to the total with ordinary rounding.
      Accumulators<G> fresh = {};
      loop.template multiply<true>(fresh, tile, weights);
      sums.for_each([&](float& sum, int m_tile, int phase, int i) { sum += fresh.at[m_tile][phase][i]; });
    }
  }

  // Returns one of the planes that an iteration finishes. A plane that no tap reaches is zero.
  template <int Plane>
  VF_DEVICE typename Place<G>::Values finished() const {
    constexpr int kAccumulator = Plane / G::Depth::kAccumulatorGap, kDown = G::Rows::kPhases,
                  kAcross = G::Columns::kPhases;
    typename Place<G>::Values values = {};
    if constexpr (Plane % G::Depth::kAccumulatorGap == 0 && kAccumulator < G::Depth::kAccumulators)
      values.for_each([&](int line, int column, int channel) {
        const int half = line / Place<G>::kHalfLines, row = line % Place<G>::kHalfLines;
        const float* from =
            sums.at[row / kDown * G::kMTilesAcross + column / kAcross][row % kDown * kAcross + column % kAcross];
        values.at[line][column][channel] =
            from[kAccumulator * kAccumulatorFloats + channel / 2 * 4 + half * 2 + channel % 2];
      });
    return values;
  }

  // Drops the finished planes, and moves the others down to make room for new ones.
  VF_DEVICE void advance() {
    constexpr int kShift = G::Depth::kPlanes / G::Depth::kAccumulatorGap * kAccumulatorFloats;
    sums.for_each([&](float& sum, int m_tile, int phase, int i) {
      sum = i + kShift < G::kGemmN / 2 ? sums.at[m_tile][phase][(i + kShift) % (G::kGemmN / 2)] : 0;
    });
  }
};

// Returns how many K tiles an iteration has. One that falls on a plane of zero padding loads and multiplies nothing.
template <class G>
VF_DEVICE int k_tiles_in(const Sizes& sizes, int iteration) {
  constexpr bool kPadsWithZeros = kSame<typename G::Input::Prologue::DepthEdge, Zeros>;
  return G::Depth::kIm2col || !kPadsWithZeros || within(iteration, sizes.input.depth) ? G::kKTiles : 0;
}

template <class G>
VF_DEVICE unsigned weights_of(const Pipeline<G>& pipeline, int k_tile) {
  constexpr int kWeightBytes = G::k_tile_weight_bytes();
  return G::kResidentWeights ? pipeline.resident() + k_tile * kWeightBytes : pipeline.data() + G::Input::kTileBytes;
}

template <class G>
VF_DEVICE const char* packed_weights(const Tensor& workspace, int k_tile) {
  constexpr long long kWeightBytes = G::k_tile_weight_bytes();
  return workspace.data + ((long long)block_weight_tile<G>() * G::kKTiles + k_tile) * kWeightBytes;
}

// The consumers load the resident weights, since they have nothing else to do until the first stage is full.
template <class G, int Tensors>
VF_DEVICE void load_resident_weights(const Arguments<Tensors>& arguments, int rank) {
  using R = Pipeline<G>;
  constexpr int kThreads = G::kConsumers * kWarpgroup;
  if constexpr (G::kPacksOwnWeights)
    pack_own_weights<G, kThreads>(arguments.tensors[G::kWeightIndex], R::resident(), rank);
  else
    copy_to_shared<kThreads>(R::resident(), packed_weights<G>(arguments.tensors[G::kWorkspaceIndex], 0),
                             R::kResidentBytes, R::resident_barrier(), rank);
  arrive(R::resident_barrier());
  wait_phase(R::resident_barrier(), 0);
}

template <class G, int Tensors>
VF_DEVICE void load_planes(const Arguments<Tensors>& arguments, int thread) {
  using Input = typename G::Input;
  constexpr int kGroupThreads = Pipeline<G>::kGroupThreads, kWeightBytes = G::k_tile_weight_bytes();
  const Sizes& sizes = arguments.sizes;
  const int merged_group = block_weight_tile<G>() / G::kNTilesPerGroup;
  PipelineProducer<G> pipeline(thread);
  for_each_work_tile<G>(sizes, [&](const WorkTile& work) {
#pragma unroll 1
    for (int iteration = G::Depth::first_iteration(work.first_plane);
         iteration <= G::Depth::last_iteration(work.end_plane - 1); ++iteration)
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles_in<G>(sizes, iteration); ++k_tile)
        pipeline.produce([&] {
          if constexpr (!G::kResidentWeights) {
            pipeline.acquire();
            copy_to_shared<kGroupThreads>(weights_of(pipeline, k_tile),
                                          packed_weights<G>(arguments.tensors[G::kWorkspaceIndex], k_tile),
                                          kWeightBytes, pipeline.full_barrier(), pipeline.rank);
          }
          const Origin origin{work.sample, merged_group, k_tile, iteration, work.first_row, work.first_column};
          const TileLoader<Input, PipelineProducer<G>> input{
              pipeline, pipeline.data(), sizes.input, origin,
              arguments.tensors[G::kInputIndex], arguments.tensors + G::kFurtherIndex, sizes.piece_ends};
          input.fill();
          input.apply_exprs();
        });
  });
}

template <class G, class MainLoop, class Epilogue, int Tensors>
VF_DEVICE void multiply_planes(const Arguments<Tensors>& arguments, int consumer, int thread) {
  const Sizes& sizes = arguments.sizes;
  constexpr int kDownCells = G::kGroupRows * G::kDownCells;
  constexpr int kAcrossCells = G::kGroupColumns / G::kMTilesAcross;
  const int own_cells = consumer / G::kConsumersAcross * kDownCells + consumer % G::kConsumersAcross * kAcrossCells;
  const MainLoop loop(consumer, thread);
  Epilogue epilogue(arguments.tensors);
  // Only streamed weights enter a stage by a bulk copy.
  PipelineConsumer<G, MainLoop::kReadsThroughGenericProxy && !G::kResidentWeights> pipeline;
  if constexpr (G::kResidentWeights) load_resident_weights<G>(arguments, consumer * kWarpgroup + thread);

  for_each_work_tile<G>(sizes, [&](const WorkTile& work) VF_INLINE {
    Place<G> place{sizes, work, consumer, thread, work.first_plane};
    RollingAccumulators<G> accumulators;
    epilogue.for_each_visitor([&](auto& visitor) { visitor.begin(place); });
#pragma unroll 1
    for (int iteration = G::Depth::first_iteration(work.first_plane);
         iteration <= G::Depth::last_iteration(work.end_plane - 1); ++iteration) {
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles_in<G>(sizes, iteration); ++k_tile)
        pipeline.consume([&]() VF_INLINE {
          accumulators.add(loop, pipeline.data() + own_cells * kCellBytes, weights_of(pipeline, k_tile));
        });
      unroll<G::Depth::kPlanes>([&](auto index) VF_INLINE {
        place.plane = iteration * G::Depth::kPlanes - G::Depth::kLag + index.value;
        if (place.plane < work.first_plane || place.plane >= work.end_plane) return;
        epilogue.apply(place, accumulators.template finished<index.value>());
        ++place.plane;
        epilogue.for_each_visitor([&](auto& visitor) { visitor.prefetch(place); });
      });
      accumulators.advance();
    }
    epilogue.for_each_visitor([&](auto& visitor) { visitor.end(place); });
  });
}

template <class G, template <class> class MainLoop, class Epilogue, int Tensors>
VF_DEVICE void convolve(const Arguments<Tensors>& arguments) {
  // compute-sanitizer takes an operand of wgmma for one run of 2 KB, which a tile of one chunk may end before.
  constexpr int kSlackBytes = G::Input::kChunks == 1 ? 1024 : 0;
  static_assert(Pipeline<G>::kBytes + G::kConsumers * Epilogue::kScratchBytes + kSlackBytes == G::kSharedBytes,
                "the planner and the kernel disagree on shared memory");
  split_roles<G>([&](int thread) VF_INLINE { load_planes<G>(arguments, thread); },
                 [&](int consumer, int thread) VF_INLINE {
                   multiply_planes<G, MainLoop<G>, Epilogue>(arguments, consumer, thread);
                 });
}

}  // namespace voxfuse
