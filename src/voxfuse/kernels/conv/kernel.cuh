// This is the convolution kernel, which also runs dgrad. A block is persistent. Its producer loads input planes into
// the pipeline. Its consumers multiply them, and hand each finished output plane to the epilogue. `DepthSum` is the way
// in which the planes are summed along the depth, from direct.cuh or winograd.cuh.
#pragma once
#include "../pipeline/loader.cuh"
#include "../pipeline/pipeline.cuh"
#include "pack_weights.cuh"

namespace voxfuse {

template <class G>
VF_DEVICE unsigned weights_of(const Pipeline<G>& pipeline, int k_tile) {
  constexpr int kWeightBytes = G::k_tile_weight_bytes();
  return G::kResidentWeights ? pipeline.resident() + k_tile * kWeightBytes : pipeline.data() + G::kInputBytes;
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
    OwnWeights<G>::template pack_into<kThreads>(arguments.tensors[G::kWeightIndex], R::resident(), rank);
  else
    copy_to_shared<kThreads>(R::resident(), packed_weights<G>(arguments.tensors[G::kWorkspaceIndex], 0),
                             R::kResidentBytes, R::resident_barrier(), rank);
  arrive(R::resident_barrier());
  wait_phase(R::resident_barrier(), 0);
}

// This is the producer while it fills one stage. Streamed weights start on their way when it first acquires the stage.
// If it acquired the stage for them in advance, the loads through registers could not run ahead of that wait.
template <class G>
struct StageProducer : PipelineProducer<G> {
  const Tensor& workspace;
  int k_tile;
  mutable bool needs_weights = !G::kResidentWeights;

  VF_DEVICE void acquire() const {
    PipelineProducer<G>::acquire();
    if (!needs_weights) return;
    needs_weights = false;
    copy_to_shared<Pipeline<G>::kGroupThreads>(weights_of(*this, k_tile), packed_weights<G>(workspace, k_tile),
                                               G::k_tile_weight_bytes(), this->full_barrier(), this->rank);
  }
};

template <class G, int Tensors>
VF_DEVICE void load_planes(const Arguments<Tensors>& arguments, int thread) {
  using Input = typename G::Input;
  const Sizes& sizes = arguments.sizes;
  const int merged_group = block_weight_tile<G>() / G::kNTilesPerGroup;
  PipelineProducer<G> pipeline(thread);
  for_each_work_tile<G>(sizes, [&](const WorkTile& work) {
    G::DepthSum::produce(sizes, work, [&](int k_tile, const auto& fill) VF_INLINE {
      pipeline.produce([&] {
        const StageProducer<G> stage{pipeline, arguments.tensors[G::kWorkspaceIndex], k_tile};
        // Copies cannot run ahead anyway, and here the compiler need not track whether the weights have started.
        if constexpr (Input::kCopied && !G::kResidentWeights) stage.acquire();
        fill([&](int tile, int channel_tile, int plane) VF_INLINE {
          const Origin origin{work.sample, merged_group, channel_tile, plane, work.first_row, work.first_column};
          return TileLoader<Input, StageProducer<G>>{
              stage, stage.data() + tile * Input::kTileBytes, sizes.input, origin,
              arguments.tensors[G::kInputIndex], arguments.tensors + G::kFurtherIndex, sizes.piece_ends};
        });
      });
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
    epilogue.for_each_visitor([&](auto& visitor) { visitor.begin(place); });
    const auto add = [&](auto& accumulators, int k_tile) VF_INLINE {
      pipeline.consume([&]() VF_INLINE {
        accumulators.add(loop, pipeline.data() + own_cells * kCellBytes, weights_of(pipeline, k_tile));
      });
    };
    G::DepthSum::consume(sizes, work, add, [&](int plane, const typename Place<G>::Values& values) VF_INLINE {
      place.plane = plane;
      epilogue.apply(place, values);
      ++place.plane;
      epilogue.for_each_visitor([&](auto& visitor) { visitor.prefetch(place); });
    });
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
