// A hidden layer lies between two pointwise convolutions, and never leaves the registers. Its *expansions* multiply
// spans of the tile's channels, its expressions combine their sums, and the results are the operand of a second
// product. That works because mma.sync leaves its sums in the layout in which it takes its first operand.
// The weight is one matrix with a row for each hidden channel, whose columns ir/region.py describes.
#pragma once
#include "kernel.cuh"

namespace voxfuse {

constexpr int kBlockWidth = 16;  // A *block* is the hidden channels that one MMA sums over.

// A span is some adjacent chunks of the tile. A channel of ones may follow it, which stands for a bias.
struct Span {
  int first_chunk, chunks, has_ones;
  int first_column;  // Its columns start here in the matrix of weights or of products.
  int first_step;    // A step is the two chunks that one MMA sums over, and earlier spans have this many.

  VF_CONSTEXPR int columns() const { return 8 * chunks + has_ones; }
  VF_CONSTEXPR int steps() const { return ceil_div(chunks + has_ones, 2); }
};

template <class Config>
struct HiddenGeometry : Geometry<Config> {
  using Hidden = typename Config::Hidden;
  using Element = typename Geometry<Config>::Element;
  using Input = typename Geometry<Config>::Input;
  static_assert(Geometry<Config>::kKTiles == 1 && Config::kResidentWeights && Config::kPacksOwnWeights);

  // Shared memory holds a cell of ones, and then each block's weights: 32 cells for each step of the expansions, and
  // two for each output channel of the projection. A kernel for products keeps its weights in registers instead.
  static constexpr int kOnesBytes = 128;
  static constexpr int kBlockCells = 32 * Hidden::kSteps + 2 * Config::kBlockChannels;
  static constexpr int kWeightCells = Hidden::kProducts ? 0 : Hidden::kWidth / kBlockWidth * kBlockCells;
  static VF_CONSTEXPR int resident_bytes() { return kOnesBytes + kWeightCells * kCellBytes; }

  // Returns the address of one position's cell in a chunk of a span. Beyond the span lie ones, whose weights are the
  // bias and zeros.
  static VF_DEVICE unsigned cell_in(const Span& span, unsigned position, int chunk) {
    const unsigned own = position + (span.first_chunk + chunk) * Input::kChunkCells * kCellBytes;
    return chunk < span.chunks ? own : Pipeline<HiddenGeometry>::resident();
  }

  // Returns a weight, or zero unless it is `wanted`.
  static VF_DEVICE float weight(const Tensor& matrix, int hidden, int column, bool wanted) {
    return load_one<Element>(element_at<Element>(matrix, offset_of<int>(matrix, hidden, column, 0, 0, 0)), wanted);
  }

  // Calls body(expansion, span, step) for each step of each expansion.
  template <class Body>
  static VF_DEVICE void for_each_step(const Body& body) {
    unroll<Hidden::kExpansions>([&](auto index) VF_INLINE {
      constexpr Span kSpan = Hidden::expansion(index.value);
#pragma unroll
      for (int step = 0; step < kSpan.steps(); ++step) body(index.value, kSpan, step);
    });
  }
};

// These are the sums of a warp's expansions for one block and 16 positions.
template <class G>
struct HiddenSums {
  using Hidden = typename G::Hidden;
  float at[Hidden::kExpansions][8] = {};

  VF_DEVICE void add(int expansion, const Words<4>& rows, const Words<4>& columns) {
    mma<typename G::Element>(at[expansion], rows, {columns.at[0], columns.at[1]});
    mma<typename G::Element>(at[expansion] + 4, rows, {columns.at[2], columns.at[3]});
  }

  // Runs the expressions, and rounds each result into the first operand of an MMA.
  VF_DEVICE void finish(Words<4>* operands) const {
    float results[Hidden::kResults][8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float sums[Hidden::kExpansions], found[Hidden::kResults];
#pragma unroll
      for (int expansion = 0; expansion < Hidden::kExpansions; ++expansion) sums[expansion] = at[expansion][i];
      Hidden::apply(sums[0], sums + 1, found);
#pragma unroll
      for (int result = 0; result < Hidden::kResults; ++result) results[result][i] = found[result];
    }
#pragma unroll
    for (int result = 0; result < Hidden::kResults; ++result)
      operands[result] = pack<typename G::Element>(results[result]);
  }
};

// The cells lie in the order in which the lanes of ldmatrix name them.
template <class Config>
struct OwnWeights<HiddenGeometry<Config>> {
  using G = HiddenGeometry<Config>;
  using Element = typename G::Element;

  static VF_DEVICE Cell packed(const Tensor& matrix, int block, int cell) {
    const int step = cell / 32, row = cell % 8, side = cell / 8 % 2;
    const int output = channel_in_column<G>((cell / 16 - 2 * G::Hidden::kSteps) * 8 + row);
    // A cell of the projection runs along the hidden channels, and one of an expansion along the matrix's columns.
    int hidden = 8 * side, column = G::Hidden::kColumns + output, count = output < G::kGroupOutputs ? 8 : 0;
    const bool expands = step < G::Hidden::kSteps;
    G::for_each_step([&](int, const Span& span, int own_step) {
      const int channel = 16 * own_step + 8 * side;
      if (step == span.first_step + own_step)
        hidden = cell / 16 % 2 * 8 + row, column = span.first_column + channel, count = span.columns() - channel;
    });
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[i] = G::weight(matrix, block * kBlockWidth + hidden + i * !expands, column + i * expands, i < count);
    return pack<Element>(values);
  }

  template <int Threads>
  static VF_DEVICE void pack_into(const Tensor& matrix, unsigned to, int rank) {
    const unsigned ones = narrow_pair<Element>(1, 1);
    store_shared(to, Cell{ones, ones, ones, ones}, rank == 0);
#pragma unroll 2
    for (int index = rank; index < G::kWeightCells; index += Threads)
      store_shared(to + G::kOnesBytes + index * kCellBytes,
                   packed(matrix, index / G::kBlockCells, index % G::kBlockCells), true);
  }
};

// This main loop projects the hidden layer's one result to the output channels. Each warp takes its own positions
// through all the blocks, so it leaves the accumulators as any main loop does.
template <class G>
struct HiddenLoop {
  static constexpr bool kReadsThroughGenericProxy = true;
  int thread;

  VF_DEVICE HiddenLoop(int, int thread) : thread(thread) {}

  template <bool Fresh, class Sums>
  VF_DEVICE void multiply(Sums& sums, unsigned tile, unsigned weights) const {
    const int lane = thread % kWarp, octet = thread / kWarp * 2 + lane / 8 % 2;
    Words<4> inputs[G::kMTiles][G::Hidden::kSteps];
#pragma unroll
    for (int m_tile = 0; m_tile < G::kMTiles; ++m_tile) {
      const int first = m_tile / G::kMTilesAcross * G::kDownCells + G::Input::cell_of(0, 0, m_tile % G::kMTilesAcross, {});
      const unsigned position = tile + (first + octet * G::kOctetCells + lane % 8) * kCellBytes;
      G::for_each_step([&](int, const Span& span, int step) {
        inputs[m_tile][span.first_step + step] = load_matrices<4>(G::cell_in(span, position, 2 * step + lane / 16));
      });
    }

#pragma unroll 1
    for (int block = 0; block < G::Hidden::kWidth / kBlockWidth; ++block) {
      const unsigned cells = weights + G::kOnesBytes + block * G::kBlockCells * kCellBytes;
      HiddenSums<G> hidden[G::kMTiles];
      G::for_each_step([&](int expansion, const Span& span, int step) {
        const Words<4> columns = load_matrices<4>(cells + (32 * (span.first_step + step) + lane) * kCellBytes);
#pragma unroll
        for (int m_tile = 0; m_tile < G::kMTiles; ++m_tile)
          hidden[m_tile].add(expansion, inputs[m_tile][span.first_step + step], columns);
      });
      Words<4> results[G::kMTiles];
#pragma unroll
      for (int m_tile = 0; m_tile < G::kMTiles; ++m_tile) hidden[m_tile].finish(results + m_tile);
#pragma unroll
      for (int i = 0; i < G::kBlockChannels / 8; ++i) {
        const Words<2> columns = load_matrices<2>(cells + (32 * G::Hidden::kSteps + 16 * i + lane % 16) * kCellBytes);
#pragma unroll
        for (int m_tile = 0; m_tile < G::kMTiles; ++m_tile)
          mma<typename G::Element>(sums.at[m_tile][0] + 4 * i, results[m_tile], columns);
      }
    }
  }
};

}  // namespace voxfuse
