// The weight gradient. Sites are the summed dimension: a stage holds a brick of the output gradient and the input
// under it, and both are read transposed. Rows of the product are units of the input. Columns are output channels,
// under each row tap if those shift the gradient and not the input, which makes the product wider.
// Each warp keeps its sums to the end, and a second kernel adds the warps up in a fixed order.
#pragma once
#include "loader.cuh"
#include "ring.cuh"
#include "schedule.cuh"

namespace voxfuse {

constexpr int kOutputGradient = 3;

template <class Config>
struct GradientGeometry : Config {
  using C = Config;
  using Input = Tile<typename C::InputSpec>;
  using Gradient = Tile<typename C::GradientSpec>;
  using Element = typename Input::Element;

  // The consumer warps share out the m-tiles (16 rows each), and those that have the same ones share out the sites.
  static constexpr int kSiteWarps = C::kConsumers * kWarpgroup / kWarp / C::kUnitWarps;
  static constexpr int kTileUnits = 16 / Input::kCellChannels;
  static constexpr int kUnits =
      Input::kChunks * Input::Planes::kShiftedTaps * Input::Rows::kShiftedTaps * Input::Columns::kShiftedTaps;
  static constexpr int kUnitParts = ceil_div(kUnits, C::kUnitWarps * C::kWarpTiles * kTileUnits);
  static constexpr int kParts = ceil_div(C::kGroups, C::kBundledGroups) * Gradient::kSlices * Input::kSlices * kUnitParts;
  static constexpr bool kSkipsTiles =
      C::kWarpTiles > 1 && kUnitParts * C::kUnitWarps * C::kWarpTiles - ceil_div(kUnits, kTileUnits) >= (C::kWgmma ? 4 : 1);
  static constexpr int kRowTaps = Input::Rows::kKernel * Gradient::Rows::kKernel;
  static constexpr int kColumnTiles = Gradient::Rows::kKernel * Gradient::kSliceChannels / 8;
  static_assert(Gradient::Rows::kKernel == 1 || Gradient::kChunksInRows, "column tiles must lie evenly apart");
  // One instruction sums eight adjacent sites, in each of two rows if the elements have 16 bits.
  static constexpr int kStepRows = Input::kCellChannels / 4;
  static constexpr int kStepsAcross = Input::kSiteColumns / 8, kStepsDown = Input::kSiteRows / kStepRows;
  static constexpr int kSteps = Input::kSitePlanes * kStepsDown * kStepsAcross;
  static_assert(Input::kSiteColumns % 8 == 0 && Input::kSiteRows % kStepRows == 0 && kSteps % (kSiteWarps * C::kStepBatch) == 0);

  // Where a step's sites start in one of the two tiles. Sizes are powers of two, so this is additive within a batch.
  template <class T>
  static VF_CONSTEXPR int cell_in(unsigned step) {
    const int plane = step / kStepsAcross / kStepsDown, row = step / kStepsAcross % kStepsDown * kStepRows;
    return T::cell_of(plane, row, step % kStepsAcross * 8, {0, 0, T::Rows::tap_at(0, 0), 0, true});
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

template <class G>
struct GradientPart {
  unsigned index = block_part<G>();
  int units = index % G::kUnitParts;
  int input_slice = index / G::kUnitParts % G::Input::kSlices;
  int gradient_slice = index / G::kUnitParts / G::Input::kSlices % G::Gradient::kSlices;
  int bundle = index / G::kUnitParts / G::Input::kSlices / G::Gradient::kSlices;
};

// Reads one operand of mma.sync, of 8 * Halves channels, from a tile whose cells are sites.
template <class T, int Halves>
struct TransposedReader {
  static constexpr bool kWide = kSame<typename T::Element, float>;
  unsigned offsets[kWide ? Halves : 1];

  // unit_at(i) is the unit that holds the i-th cell of channels.
  template <class UnitAt>
  VF_DEVICE void aim(unsigned lane, const UnitAt& unit_at) {
    if constexpr (kWide) {
#pragma unroll
      for (int half = 0; half < Halves; ++half)
        offsets[half] = T::cell_of(0, 0, lane % 4, unit_at(2 * half + lane / 16)) * kCellBytes + lane / 4 % 4 * 4;
    } else {
      offsets[0] = T::cell_of(0, lane / 8 / Halves % 2, lane % 8, unit_at(lane / 8 % Halves)) * kCellBytes;
    }
  }

  VF_DEVICE Words<2 * Halves> read(unsigned first_site, int term) const {
    const unsigned from = first_site + term * T::kTermCells * kCellBytes;
    if constexpr (kWide) {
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
struct GradientSums {
  using Input = typename G::Input;
  using Gradient = typename G::Gradient;
  static constexpr int kTerms = Input::kTerms;

  unsigned lane, site_warp, first_m_tile;
  TransposedReader<Input, 2> inputs[G::kWarpTiles];
  TransposedReader<Gradient, 1> gradients;
  float at[G::kWarpTiles][4 * G::kColumnTiles] = {};

  VF_DEVICE GradientSums(unsigned warp, unsigned lane)
      : lane(lane),
        site_warp(warp / G::kUnitWarps),
        first_m_tile(GradientPart<G>().units * G::kUnitWarps * G::kWarpTiles + warp % G::kUnitWarps) {
#pragma unroll
    for (int tile = 0; tile < G::kWarpTiles; ++tile)
      inputs[tile].aim(lane, [&](int i) { return G::unit_at(first_unit(tile) + i); });
    gradients.aim(lane, [](int i) { return Unit{i, 0, Gradient::Rows::tap_at(0, 0), 0, true}; });
  }

  VF_DEVICE unsigned first_unit(int tile) const { return (first_m_tile + tile * G::kUnitWarps) * G::kTileUnits; }

  static VF_DEVICE void multiply(float* sums, const Words<4> (&rows)[kTerms], const Words<2> (&columns)[kTerms]) {
    if constexpr (kTerms == 1) {
      mma<typename G::Element>(sums, rows[0], columns[0]);
    } else {
      // Tensor cores truncate as they accumulate. Over a long sum that bias would cost fp32 accuracy.
      float step[4] = {};
      mma<float>(step, rows[1], columns[0]);
      mma<float>(step, rows[0], columns[1]);
      mma<float>(step, rows[0], columns[0]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += step[i];
    }
  }

  template <int Tiles>
  VF_DEVICE void add_by_mma(unsigned input, unsigned gradient) {
    constexpr int kColumnTileBytes = 8 / Gradient::kCellChannels * Gradient::kChunkCells * kCellBytes;
    Words<2> columns[G::kColumnTiles][kTerms];
#pragma unroll
    for (int i = 0; i < G::kColumnTiles * kTerms; ++i)
      columns[i / kTerms][i % kTerms] = gradients.read(gradient + i / kTerms * kColumnTileBytes, i % kTerms);
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      Words<4> rows[kTerms];
#pragma unroll
      for (int term = 0; term < kTerms; ++term) rows[term] = inputs[tile].read(input, term);
#pragma unroll
      for (int i = 0; i < G::kColumnTiles; ++i) multiply(at[tile] + 4 * i, rows, columns[i]);
    }
  }

  // The input comes from registers, so that each warp may take any units.
  template <int Tiles>
  VF_DEVICE void add_by_wgmma(unsigned input, unsigned gradient) {
    Words<4> rows[G::kStepBatch][Tiles];
#pragma unroll
    for (int i = 0; i < G::kStepBatch * Tiles; ++i)
      rows[i / Tiles][i % Tiles] = inputs[i % Tiles].read(input + G::template cell_in<Input>(i / Tiles) * kCellBytes, 0);
    pin_all<Tiles>();
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < G::kStepBatch * Tiles; ++i)
      wgmma_transposed<typename G::Element, 8 * G::kColumnTiles>(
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
    for (int i = 0; i < Tiles * 4 * G::kColumnTiles; ++i) pin(at[i % Tiles][i / Tiles]);
  }

  template <int Tiles>
  VF_DEVICE void add_tiles(unsigned stage) {
#pragma unroll 1
    for (unsigned step = site_warp * G::kStepBatch; step < G::kSteps; step += G::kSiteWarps * G::kStepBatch) {
      const unsigned input = stage + G::template cell_in<Input>(step) * kCellBytes;
      const unsigned gradient = stage + Input::kTileBytes + G::template cell_in<Gradient>(step) * kCellBytes;
      if constexpr (G::kWgmma) add_by_wgmma<Tiles>(input, gradient);
      else add_by_mma<Tiles>(input, gradient);
    }
  }

  // The last m-tile may lie past the last unit. The four warps of a wgmma can only skip it together.
  VF_DEVICE void add(unsigned stage) {
    const unsigned last_unit = first_unit(G::kWarpTiles - 1) - (G::kWgmma ? first_m_tile % 4 * G::kTileUnits : 0);
    if (!G::kSkipsTiles || last_unit < G::kUnits) add_tiles<G::kWarpTiles>(stage);
    else if constexpr (G::kSkipsTiles) add_tiles<G::kWarpTiles - 1>(stage);
  }

  // Into this warp's share of the workspace, [share][tap][input of the group][output].
  VF_DEVICE void store(const Tensor& shares) const {
    constexpr int kRun = G::kGroupOutputs % 2 ? 1 : 2;
    constexpr long long kRowTapFloats = 1ll * Input::Columns::kKernel * G::kGroupInputs * Gradient::kChannels;
    const GradientPart<G> part;
    const long long share = block_index() / G::kParts * G::kSiteWarps + site_warp;
#pragma unroll
    for (int line = 0; line < 2 * G::kWarpTiles; ++line) {
      const unsigned row = line % 2 * 8 + lane / 4;
      const Unit unit = G::unit_at(first_unit(line / 2) + row / Input::kCellChannels);
      const Source source = Input::source_of(part.input_slice, unit.chunk * Input::kCellChannels + row % Input::kCellChannels);
      const int first_output = part.gradient_slice * Gradient::kSliceChannels + lane % 4 * 2;
      const int row_tap = unit.row_tap + source.row_tap + Gradient::Rows::kKernel - 1;
      const long long tap = ((unit.plane_tap + source.plane_tap) * G::kRowTaps + row_tap) * Input::Columns::kKernel +
                            unit.column_tap + source.column_tap;
      char* const first = element_at<float>(shares, share * shares.sample + part.bundle * Gradient::kBundleChannels + first_output +
                                                        (tap * G::kGroupInputs + source.channel % G::kGroupInputs) * Gradient::kChannels);
      // Of bundled groups, only the blocks on the diagonal are weights.
      const int group = source.channel / G::kGroupInputs, in_group = first_output - group * G::kGroupOutputs;
      const int outputs = unit.exists & source.exists & (part.bundle * G::kBundledGroups + group < G::kGroups) ? G::kGroupOutputs : 0;
#pragma unroll
      for (int i = 0; i < 2 * G::kColumnTiles; i += kRun) {
        const int column = i / 2 * 8 + i % 2, output = column % Gradient::kSliceChannels;
        const long long offset = output - column / Gradient::kSliceChannels * kRowTapFloats;
        float run[kRun];
#pragma unroll
        for (int j = 0; j < kRun; ++j) run[j] = at[line / 2][i / 2 * 4 + line % 2 * 2 + i % 2 + j];
        store_global<sizeof run>(first + offset * int(sizeof(float)), pack<float>(run), within(in_group + output, outputs));
      }
    }
  }
};

template <class G, int Tensors>
VF_DEVICE void load_bricks(const Arguments<Tensors>& arguments, int thread) {
  using Input = typename G::Input;
  const Sizes& sizes = arguments.sizes;
  const GradientPart<G> part;
  RingWriter<G> ring(thread);
  for_each_item<G>(sizes, [&](const Item& item) {
    const auto origin = [&](int slice) {
      return Origin{item.sample, part.bundle, slice, item.first_plane, item.site_row, item.site_column};
    };
    ring.write([&] {
      const TileLoader<Input, RingWriter<G>> input{ring, ring.data(), sizes.input, origin(part.input_slice),
                                                   arguments.tensors[kInput], arguments.template further<Input>(), sizes.seams};
      const TileLoader<typename G::Gradient, RingWriter<G>> gradient{
          ring, ring.data() + Input::kTileBytes, sizes.output, origin(part.gradient_slice), arguments.tensors[kOutputGradient]};
      input.fill();
      gradient.fill();
      input.apply_steps();
    });
  });
}

template <class G, int Tensors>
VF_DEVICE void correlate(const Arguments<Tensors>& arguments) {
  static_assert(Ring<G>::kBytes == G::kSharedBytes, "the planner and the kernel disagree on shared memory");
  split_roles<G>([&](int thread) { load_bricks<G>(arguments, thread); },
                 [&](int consumer, unsigned thread) VF_INLINE {
                   GradientSums<G> sums(consumer * (kWarpgroup / kWarp) + uniform(thread / kWarp), thread % kWarp);
                   RingReader<G> ring;
                   for_each_item<G>(arguments.sizes, [&](const Item&) VF_INLINE {
                     ring.read([&]() VF_INLINE { sums.add(ring.data()); });
                   });
                   sums.store(arguments.tensors[kWorkspace]);
                 });
}

// A quad adds up the shares of one weight.
template <class G, int Tensors>
VF_DEVICE void add_shares(const Arguments<Tensors>& arguments) {
  using Weight = typename G::Element;
  constexpr int kOutputs = G::Gradient::kChannels, kAcross = G::Input::Columns::kKernel, kDown = G::kRowTaps;
  const Tensor &shares = arguments.tensors[kWorkspace], &weight = arguments.tensors[kWeight];
  const long long index = ((long long)block_index() * kWarpgroup + thread_index()) / 4;
  const bool exists = index < shares.sample;
  float sum = 0;
#pragma unroll 8
  for (int share = thread_index() % 4; share < int(arguments.sizes.workers) * G::kSiteWarps; share += 4)
    sum += load_one<float>(element_at<float>(shares, share * shares.sample + index), exists);
  sum += shuffle_xor(sum, 1);
  sum += shuffle_xor(sum, 2);
  const int tap = index / kOutputs / G::kGroupInputs;
  const auto offset = offset_of<long long>(weight, index % kOutputs, index / kOutputs % G::kGroupInputs,
                                           tap / kAcross / kDown, tap / kAcross % kDown, tap % kAcross);
  store_one<Weight>(element_at<Weight>(weight, offset), sum, exists & (thread_index() % 4 == 0));
}

}  // namespace voxfuse
