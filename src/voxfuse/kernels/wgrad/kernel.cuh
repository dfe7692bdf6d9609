// This is the wgrad kernel, which computes the weight gradient. K is the positions: a stage holds a K tile of the
// output gradient and the input under it, and both are read transposed. M is the input channels under each tap. N is
// the output channels, under each row tap if those shift the gradient and not the input, which makes N wider.
// K is split among blocks and warps. Each warp keeps its sums to the end and stores them as a split-K partial, and a
// second kernel adds the partials up in a fixed order.
#pragma once
#include "../common/partials.cuh"
#include "../pipeline/loader.cuh"
#include "../pipeline/pipeline.cuh"
#include "../pipeline/scheduler.cuh"

namespace voxfuse {

template <class Config>
struct WgradGeometry : Config {
  using C = Config;
  using Input = Tile<typename C::InputSpec>;
  using Gradient = Tile<typename C::GradientSpec>;
  using Element = typename Input::Element;

  // The m-tiles, of 16 rows each, are dealt to kMWarps warps. Warps that have the same m-tiles split K among them.
  static constexpr int kSplitKWarps = C::kConsumers * kWarpgroup / kWarp / C::kMWarps;
  static constexpr int kTileUnits = 16 / Input::kCellChannels;
  static constexpr int kUnits =
      Input::kChunks * Input::Planes::kShiftedTaps * Input::Rows::kShiftedTaps * Input::Columns::kShiftedTaps;
  static constexpr int kMSplits = ceil_div(kUnits, C::kMWarps * C::kWarpMTiles * kTileUnits);
  static constexpr int kWeightTiles =
      ceil_div(C::kGroups, C::kMergedGroups) * Gradient::kChannelTiles * Input::kChannelTiles * kMSplits;
  static constexpr bool kSkipsMTiles = C::kWarpMTiles > 1 &&
                                       kMSplits* C::kMWarps* C::kWarpMTiles - ceil_div(kUnits, kTileUnits) >=
                                           (C::kWgmma ? 4 : 1);
  static constexpr int kRowTaps = Input::Rows::kKernel * Gradient::Rows::kKernel;
  static constexpr int kNBlocks = Gradient::Rows::kKernel * Gradient::kTileChannels / 8;
  static_assert(Gradient::Rows::kKernel == 1 || Gradient::kChunksInRows, "the blocks of N must lie evenly apart");
  // A k-block is what one MMA sums over: eight adjacent positions, in each of two rows if the elements have 16 bits.
  static constexpr int kKBlockRows = Input::kCellChannels / 4;
  static constexpr int kKBlocksAcross = Input::kTileColumns / 8, kKBlocksDown = Input::kTileRows / kKBlockRows;
  static constexpr int kKBlocks = Input::kTilePlanes * kKBlocksDown * kKBlocksAcross;
  static_assert(Input::kTileColumns % 8 == 0 && Input::kTileRows % kKBlockRows == 0 &&
                kKBlocks % (kSplitKWarps * C::kKBlockBatch) == 0);

  // Returns the cell at which a k-block starts in one of the two tiles. The tile's sizes are powers of two, so within a
  // batch of k-blocks the results can be added.
  template <class T>
  static VF_CONSTEXPR int cell_in(unsigned k_block) {
    const int plane = k_block / kKBlocksAcross / kKBlocksDown,
              row = k_block / kKBlocksAcross % kKBlocksDown * kKBlockRows;
    return T::cell_of(plane, row, k_block % kKBlocksAcross * 8, {0, 0, T::Rows::tap_at(0, 0), 0, true});
  }

  static VF_CONSTEXPR Unit unit_at(unsigned index) {
    constexpr unsigned kAcross = Input::Columns::kShiftedTaps, kDown = Input::Rows::kShiftedTaps;
    const unsigned unit = index < kUnits ? index : 0, tap = unit / Input::kChunks;
    return {int(unit % Input::kChunks), int(tap / kAcross / kDown), int(tap / kAcross % kDown), int(tap % kAcross),
            index < kUnits};
  }

  static VF_CONSTEXPR int resident_bytes() { return 0; }
  static VF_CONSTEXPR int stage_bytes() { return Input::kTileBytes + Gradient::kTileBytes; }
};

// This says which tile of the weight gradient a block computes.
template <class G>
struct WeightTile {
  unsigned index = block_weight_tile<G>();
  int m_split = index % G::kMSplits;
  int input_channel_tile = index / G::kMSplits % G::Input::kChannelTiles;
  int gradient_channel_tile = index / G::kMSplits / G::Input::kChannelTiles % G::Gradient::kChannelTiles;
  int merged_group = index / G::kMSplits / G::Input::kChannelTiles / G::Gradient::kChannelTiles;
};

// Reads one MMA operand of 8 * Halves channels, transposed, since a cell holds channels and K runs along the positions.
template <class T, int Halves>
struct TransposedReader {
  static constexpr bool kIsFloat32 = kSame<typename T::Element, float>;
  unsigned offsets[kIsFloat32 ? Halves : 1];

  // Works out this lane's offsets. unit_at(i) is the unit that holds the operand's i-th cell of channels.
  template <class UnitAt>
  VF_DEVICE void aim(unsigned lane, const UnitAt& unit_at) {
    if constexpr (kIsFloat32) {
#pragma unroll
      for (int half = 0; half < Halves; ++half)
        offsets[half] = T::cell_of(0, 0, lane % 4, unit_at(2 * half + lane / 16)) * kCellBytes + lane / 4 % 4 * 4;
    } else {
      offsets[0] = T::cell_of(0, lane / 8 / Halves % 2, lane % 8, unit_at(lane / 8 % Halves)) * kCellBytes;
    }
  }

  VF_DEVICE Words<2 * Halves> read(unsigned first_cell, int part) const {
    const unsigned from = first_cell + part * T::kPartCells * kCellBytes;
    if constexpr (kIsFloat32) {
      Words<2 * Halves> words;
#pragma unroll
      for (int i = 0; i < 2 * Halves; ++i)
        words.at[i] = float_bits(load_shared(from + offsets[i % Halves] + i / Halves * 4 * kCellBytes));
      return words;
    } else {
      return load_matrices<2 * Halves, true>(from + offsets[0]);
    }
  }
};

template <class G>
struct WgradAccumulators {
  using Input = typename G::Input;
  using Gradient = typename G::Gradient;
  static constexpr int kTf32Parts = Input::kTf32Parts;

  unsigned lane, split_k_warp, first_m_tile;
  TransposedReader<Input, 2> inputs[G::kWarpMTiles];
  TransposedReader<Gradient, 1> gradients;
  float at[G::kWarpMTiles][4 * G::kNBlocks] = {};

  VF_DEVICE WgradAccumulators(unsigned warp, unsigned lane)
      : lane(lane),
        split_k_warp(warp / G::kMWarps),
        first_m_tile(WeightTile<G>().m_split * G::kMWarps * G::kWarpMTiles + warp % G::kMWarps) {
#pragma unroll
    for (int tile = 0; tile < G::kWarpMTiles; ++tile)
      inputs[tile].aim(lane, [&](int i) { return G::unit_at(first_unit(tile) + i); });
    gradients.aim(lane, [](int i) { return Unit{i, 0, Gradient::Rows::tap_at(0, 0), 0, true}; });
  }

  VF_DEVICE unsigned first_unit(int tile) const { return (first_m_tile + tile * G::kMWarps) * G::kTileUnits; }

  static VF_DEVICE void multiply(float* sums, const Words<4> (&rows)[kTf32Parts], const Words<2> (&columns)[kTf32Parts]) {
    if constexpr (!Input::k3xTf32) {
      mma<typename G::Element>(sums, rows[0], columns[0]);
    } else {
      // Tensor cores truncate as they accumulate, and over a long sum that bias would cost float32 accuracy.
      float fresh[4] = {};
      mma<float>(fresh, rows[1], columns[0]);
      mma<float>(fresh, rows[0], columns[1]);
      mma<float>(fresh, rows[0], columns[0]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += fresh[i];
    }
  }

  template <int Tiles>
  VF_DEVICE void add_by_mma(unsigned input, unsigned gradient) {
    constexpr int kNBlockBytes = 8 / Gradient::kCellChannels * Gradient::kChunkCells * kCellBytes;
    Words<2> columns[G::kNBlocks][kTf32Parts];
#pragma unroll
    for (int i = 0; i < G::kNBlocks * kTf32Parts; ++i)
      columns[i / kTf32Parts][i % kTf32Parts] =
          gradients.read(gradient + i / kTf32Parts * kNBlockBytes, i % kTf32Parts);
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      Words<4> rows[kTf32Parts];
#pragma unroll
      for (int part = 0; part < kTf32Parts; ++part) rows[part] = inputs[tile].read(input, part);
#pragma unroll
      for (int i = 0; i < G::kNBlocks; ++i) multiply(at[tile] + 4 * i, rows, columns[i]);
    }
  }

  // The input comes from registers, so that each warp may take any units.
  template <int Tiles>
  VF_DEVICE void add_by_wgmma(unsigned input, unsigned gradient) {
    Words<4> rows[G::kKBlockBatch][Tiles];
#pragma unroll
    for (int i = 0; i < G::kKBlockBatch * Tiles; ++i)
      rows[i / Tiles][i % Tiles] =
          inputs[i % Tiles].read(input + G::template cell_in<Input>(i / Tiles) * kCellBytes, 0);
    pin_all<Tiles>();
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < G::kKBlockBatch * Tiles; ++i)
      wgmma_transposed<typename G::Element, 8 * G::kNBlocks>(
          at[i % Tiles], rows[i / Tiles][i % Tiles],
          descriptor(gradient / kCellBytes + G::template cell_in<Gradient>(i / Tiles),
                     Gradient::cell_at(1, 0, 0), Gradient::kChunkCells));
    wgmma_commit();
    wgmma_wait();
    pin_all<Tiles>();
  }

  template <int Tiles>
  VF_DEVICE void pin_all() {
#pragma unroll
    for (int i = 0; i < Tiles * 4 * G::kNBlocks; ++i) pin(at[i % Tiles][i / Tiles]);
  }

  template <int Tiles>
  VF_DEVICE void add_tiles(unsigned stage) {
#pragma unroll 1
    for (unsigned k_block = split_k_warp * G::kKBlockBatch; k_block < G::kKBlocks;
         k_block += G::kSplitKWarps * G::kKBlockBatch) {
      const unsigned input = stage + G::template cell_in<Input>(k_block) * kCellBytes;
      const unsigned gradient = stage + Input::kTileBytes + G::template cell_in<Gradient>(k_block) * kCellBytes;
      if constexpr (G::kWgmma) add_by_wgmma<Tiles>(input, gradient);
      else add_by_mma<Tiles>(input, gradient);
    }
  }

  // The last m-tile may lie past the last unit. The four warps of a wgmma can only skip it together.
  VF_DEVICE void add(unsigned stage) {
    const unsigned last_unit = first_unit(G::kWarpMTiles - 1) - (G::kWgmma ? first_m_tile % 4 * G::kTileUnits : 0);
    if (!G::kSkipsMTiles || last_unit < G::kUnits) add_tiles<G::kWarpMTiles>(stage);
    else if constexpr (G::kSkipsMTiles) add_tiles<G::kWarpMTiles - 1>(stage);
  }

  // Stores this warp's partial in the workspace, which is laid out as [partial][tap][input of the group][output].
  VF_DEVICE void store(const Tensor& partials) const {
    constexpr int kRun = G::kGroupOutputs % 2 ? 1 : 2;
    constexpr long long kRowTapFloats = 1ll * Input::Columns::kKernel * G::kGroupInputs * Gradient::kChannels;
    const WeightTile<G> weights;
    const long long partial = block_index() / G::kWeightTiles * G::kSplitKWarps + split_k_warp;
#pragma unroll
    for (int line = 0; line < 2 * G::kWarpMTiles; ++line) {
      const unsigned row = line % 2 * 8 + lane / 4;
      const Unit unit = G::unit_at(first_unit(line / 2) + row / Input::kCellChannels);
      const Source source =
          Input::source_of(weights.input_channel_tile, unit.chunk * Input::kCellChannels + row % Input::kCellChannels);
      const int first_output = weights.gradient_channel_tile * Gradient::kTileChannels + lane % 4 * 2;
      const int row_tap = unit.row_tap + source.row_tap + Gradient::Rows::kKernel - 1;
      const long long tap = ((unit.plane_tap + source.plane_tap) * G::kRowTaps + row_tap) * Input::Columns::kKernel +
                            unit.column_tap + source.column_tap;
      char* const first = element_at<float>(
          partials, partial * partials.sample + weights.merged_group * Gradient::kMergedChannels + first_output +
                        (tap * G::kGroupInputs + source.channel % G::kGroupInputs) * Gradient::kChannels);
      // Of merged groups, only the blocks on the diagonal are weights.
      const int group = source.channel / G::kGroupInputs, in_group = first_output - group * G::kGroupOutputs;
      const int outputs = unit.exists & source.exists & (weights.merged_group * G::kMergedGroups + group < G::kGroups)
                              ? G::kGroupOutputs
                              : 0;
#pragma unroll
      for (int i = 0; i < 2 * G::kNBlocks; i += kRun) {
        const int column = i / 2 * 8 + i % 2, output = column % Gradient::kTileChannels;
        const long long offset = output - column / Gradient::kTileChannels * kRowTapFloats;
        float run[kRun];
#pragma unroll
        for (int j = 0; j < kRun; ++j) run[j] = at[line / 2][i / 2 * 4 + line % 2 * 2 + i % 2 + j];
        store_global<sizeof run>(first + offset * int(sizeof(float)), pack<float>(run),
                                 within(in_group + output, outputs));
      }
    }
  }
};

template <class G, int Tensors>
VF_DEVICE void load_k_tiles(const Arguments<Tensors>& arguments, int thread) {
  using Input = typename G::Input;
  const Sizes& sizes = arguments.sizes;
  const WeightTile<G> weights;
  using Producer = PipelineProducer<G, G::kWgmma>;
  Producer pipeline(thread);
  for_each_work_tile<G>(sizes, [&](const WorkTile& work) {
    const auto origin = [&](int channel_tile) {
      return Origin{
          work.sample, weights.merged_group, channel_tile, work.first_plane, work.first_row, work.first_column};
    };
    pipeline.produce([&] {
      const TileLoader<Input, Producer> input{
          pipeline, pipeline.data(), sizes.input, origin(weights.input_channel_tile),
          arguments.tensors[G::kInputIndex], arguments.tensors + G::kFurtherIndex, sizes.piece_ends};
      const TileLoader<typename G::Gradient, Producer> gradient{
          pipeline, pipeline.data() + Input::kTileBytes, sizes.output, origin(weights.gradient_channel_tile),
          arguments.tensors[G::kGradientIndex], arguments.tensors + G::kGradientIndex + 1};
      input.fill();
      gradient.fill();
      input.apply_exprs();
      gradient.apply_exprs();
    });
  });
}

template <class G, int Tensors>
VF_DEVICE void wgrad(const Arguments<Tensors>& arguments) {
  static_assert(Pipeline<G>::kBytes == G::kSharedBytes, "the planner and the kernel disagree on shared memory");
  split_roles<G>([&](int thread) { load_k_tiles<G>(arguments, thread); },
                 [&](int consumer, unsigned thread) VF_INLINE {
                   WgradAccumulators<G> sums(consumer * (kWarpgroup / kWarp) + uniform(thread / kWarp), thread % kWarp);
                   PipelineConsumer<G> pipeline;
                   for_each_work_tile<G>(arguments.sizes, [&](const WorkTile&) VF_INLINE {
                     pipeline.consume([&]() VF_INLINE { sums.add(pipeline.data()); });
                   });
                   sums.store(arguments.tensors[G::kWorkspaceIndex]);
                 });
}

// This is the split-K reduction, a launch of its own.
template <class G, int Tensors>
VF_DEVICE void reduce_partials(const Arguments<Tensors>& arguments) {
  using Weight = typename G::Element;
  constexpr int kOutputs = G::Gradient::kChannels, kAcross = G::Input::Columns::kKernel, kDown = G::kRowTaps;
  const Tensor &partials = arguments.tensors[G::kWorkspaceIndex], &weight = arguments.tensors[G::kWeightIndex];
  const auto [index, sum, is_ours] = sum_of_partials(partials, int(arguments.sizes.persistent_blocks) * G::kSplitKWarps);
  const int tap = index / kOutputs / G::kGroupInputs;
  const auto offset = offset_of<long long>(weight, index % kOutputs, index / kOutputs % G::kGroupInputs,
                                           tap / kAcross / kDown, tap / kAcross % kDown, tap % kAcross);
  store_one<Weight>(element_at<Weight>(weight, offset), sum, is_ours);
}

}  // namespace voxfuse
