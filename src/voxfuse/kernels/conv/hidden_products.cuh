// This kernel computes the weight gradients on both sides of a hidden layer. Each is a *product* of one of the layer's
// results with a span of the tile, summed over all positions. A warp keeps one block of hidden channels, which are the
// rows of its MMAs, and recomputes them for 16 positions at a time. FlashAttention's backward pass is laid out alike.
#pragma once
#include "../common/partials.cuh"
#include "hidden.cuh"

namespace voxfuse {

template <class G>
struct HiddenProducts {
  using Hidden = typename G::Hidden;
  using Element = typename G::Element;
  using Input = typename G::Input;
  // Warps that share a block split the positions, and each leaves a partial of its own.
  static constexpr int kMWarps = G::kBlockChannels / kBlockWidth;
  static constexpr int kSplitKWarps = G::kConsumers * (kWarpgroup / kWarp) / kMWarps;
  static_assert(G::kWholeNTiles && kSplitKWarps * kMWarps * kWarp == G::kConsumers * kWarpgroup);
  static_assert(Input::kStrands == 1 && Input::kEntries == Input::kTileRows * Input::kTileColumns && !G::kWraps);

  int lane, split, first_hidden;  // The thread holds this hidden channel, and the eighth after it.
  Words<4> weights[Hidden::kSteps];
  float sums[Hidden::kProducts][Hidden::kMostChunks][4] = {};

  VF_DEVICE HiddenProducts(const Tensor& matrix, int warp, int lane)
      : lane(lane),
        split(warp / kMWarps),
        first_hidden(block_weight_tile<G>() * G::kBlockChannels + warp % kMWarps * kBlockWidth + lane / 4) {
    G::for_each_step([&](int, const Span& span, int step) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int channel = 16 * step + i / 4 * 8 + lane % 4 * 2 + i % 2;
        values[i] = G::weight(matrix, first_hidden + i / 2 % 2 * 8, span.first_column + channel, channel < span.columns());
      }
      weights[span.first_step + step] = pack<Element>(values);
    });
  }

  // Calls body(product, span, chunk) for each chunk of each product, and for its ones.
  template <class Body>
  static VF_DEVICE void for_each_chunk(const Body& body) {
    unroll<Hidden::kProducts>([&](auto index) VF_INLINE {
      constexpr Span kSpan = Hidden::product(index.value);
#pragma unroll
      for (int chunk = 0; chunk < kSpan.chunks + kSpan.has_ones; ++chunk) body(index.value, kSpan, chunk);
    });
  }

  // Returns the bits to keep of this thread's two positions among the eight from `first` on. The tile holds zeros
  // beyond the volume, but the hidden layer need not be zero there, or even finite.
  VF_DEVICE unsigned mask(const Extent& size, const WorkTile& work, unsigned first) const {
    const int row = work.first_row + first / Input::kTileColumns;
    const int left = int(size.columns) - (work.first_column + first % Input::kTileColumns + lane % 4 * 2);
    return (row >= int(size.rows)) | (left < 1) ? 0 : left == 1 ? 0xffffu : ~0u;
  }

  VF_DEVICE void add(const Extent& size, const WorkTile& work, unsigned tile) {
#pragma unroll 1
    for (unsigned first = 16 * split; first < Input::kEntries; first += 16 * kSplitKWarps) {
      const unsigned cells = tile + first * kCellBytes;
      HiddenSums<G> hidden;
      G::for_each_step([&](int expansion, const Span& span, int step) {
        const unsigned position = cells + (lane / 16 * 8 + lane % 8) * kCellBytes;
        hidden.add(expansion, weights[span.first_step + step],
                   load_matrices<4>(G::cell_in(span, position, 2 * step + lane / 8 % 2)));
      });
      Words<4> results[Hidden::kResults];
      hidden.finish(results);
#pragma unroll
      for (int i = 0; i < 4 * Hidden::kResults; ++i) results[i / 4].at[i % 4] &= mask(size, work, first + i / 2 % 2 * 8);
      for_each_chunk([&](int product, const Span& span, int chunk) {
        const unsigned row = G::cell_in(span, cells + lane % 16 * kCellBytes, chunk);
        mma<Element>(sums[product][chunk], results[product], load_matrices<2, true>(row));
      });
    }
  }

  VF_DEVICE void store(const Tensor& partials) const {
    const long long partial = (block_index() / G::kWeightTiles * kSplitKWarps + split) * partials.sample;
    for_each_chunk([&](int product, const Span& span, int chunk) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int channel = 8 * chunk + lane % 4 * 2 + i % 2;
        const int offset = (first_hidden + i / 2 * 8) * Hidden::kProductColumns + span.first_column + channel;
        store_one<float>(element_at<float>(partials, partial + offset), sums[product][chunk][i], channel < span.columns());
      }
    });
  }
};

template <class G, int Tensors>
VF_DEVICE void hidden_products(const Arguments<Tensors>& arguments) {
  static_assert(Pipeline<G>::kBytes <= G::kSharedBytes, "the planner and the kernel disagree on shared memory");
  split_roles<G>([&](int thread) VF_INLINE { load_planes<G>(arguments, thread); },
                 [&](int consumer, unsigned thread) VF_INLINE {
                   const int warp = consumer * (kWarpgroup / kWarp) + uniform(thread / kWarp);
                   HiddenProducts<G> products(arguments.tensors[G::kWeightIndex], warp, thread % kWarp);
                   load_resident_weights<G>(arguments, consumer * kWarpgroup + thread);
                   PipelineConsumer<G> pipeline;
                   for_each_work_tile<G>(arguments.sizes, [&](const WorkTile& work) VF_INLINE {
#pragma unroll 1
                     for (int plane = work.first_plane; plane < work.end_plane; ++plane)
                       pipeline.consume([&]() VF_INLINE { products.add(arguments.sizes.output, work, pipeline.data()); });
                   });
                   products.store(arguments.tensors[G::kWorkspaceIndex]);
                 });
}

// This is the split-K reduction, a launch of its own.
template <class G, int Tensors>
VF_DEVICE void reduce_products(const Arguments<Tensors>& arguments, const Tensor& output) {
  const int count = int(arguments.sizes.persistent_blocks) * HiddenProducts<G>::kSplitKWarps;
  const auto [index, sum, is_ours] = sum_of_partials(arguments.tensors[G::kWorkspaceIndex], count);
  store_one<float>(element_at<float>(output, index), sum, is_ours);
}

}  // namespace voxfuse
