// The main loops multiply one stage, on wgmma (Hopper) or on mma.sync (sm_80 and later). They match CUTLASS's
// collective mainloops. Both leave the accumulators in the same layout, so everything around them is shared.
#pragma once
#include "geometry.cuh"

namespace voxfuse {

template <class G>
struct Accumulators {
  float at[G::kMTiles][G::kPhases][G::kGemmN / 2];

  template <class Body>
  VF_DEVICE void for_each(const Body& body) {
#pragma unroll
    for (int tile = 0; tile < G::kMTiles; ++tile)
#pragma unroll
      for (int phase = 0; phase < G::kPhases; ++phase)
#pragma unroll
        for (int i = 0; i < G::kGemmN / 2; ++i) body(at[tile][phase][i], tile, phase, i);
  }
};

// These are the operands of one MMA, in cells from the start of the tile and from the start of the weights.
struct MmaOperands {
  int first_cell, second_cell, weight_cell;
};

// Calls body(m_tile, phase, operands, is_first) for every MMA of a stage. 3xTF32 takes three passes: small times big,
// big times small, and big times big. The small products come first, while the truncating accumulator is still small.
template <class G, class Body>
VF_DEVICE void for_each_mma(const Body& body) {
  constexpr int kPasses = G::Input::k3xTf32 ? 3 : 1, kWeightCells = G::weight_cells();
  unroll<kPasses * G::kPhases>([&](auto index) VF_INLINE {
    constexpr int kPass = index.value / G::kPhases, kPhase = index.value % G::kPhases;
    constexpr int kInputCell = kPasses == 3 && kPass == 0 ? G::Input::kPartCells : 0;
    constexpr int kWeightCell = (kPass == 1 ? kWeightCells : 0) + G::mmas_before(kPhase) * 2 * G::kGemmN;
    unroll<G::mmas_in(kPhase) * G::kMTiles>([&](auto inner) VF_INLINE {
      constexpr int kMma = inner.value / G::kMTiles, kTile = inner.value % G::kMTiles;
      constexpr int kRowCell = kInputCell + kTile / G::kMTilesAcross * G::kDownCells,
                    kColumn = kTile % G::kMTilesAcross;
      constexpr int kFirst = kRowCell + G::Input::cell_of(0, 0, kColumn, G::unit_of(kPhase, kMma, 0));
      constexpr int kSecond = kRowCell + G::Input::cell_of(0, 0, kColumn, G::unit_of(kPhase, kMma, 1));
      static_assert(kFirst <= kSecond);
      body(kTile, kPhase, MmaOperands{kFirst, kSecond, kWeightCell + kMma * 2 * G::kGemmN}, kPass + kMma == 0);
    });
  });
}

// The consumers issue in ping-pong order, as in CUTLASS's KernelTmaWarpSpecializedPingpong. Otherwise they would finish
// together, and the tensor cores would idle through their epilogues.
template <class G>
struct WgmmaLoop {
  static constexpr bool kReadsThroughGenericProxy = false;
  static constexpr int kFirstPingPongBarrier = 8;
  int consumer;

  VF_DEVICE WgmmaLoop(int consumer, int) : consumer(consumer) {
    if (consumer == G::kConsumers - 1) pass_ping_pong();
  }

  VF_DEVICE ~WgmmaLoop() {
    if (consumer == 0) wait_ping_pong();
  }

  template <bool Fresh>
  VF_DEVICE void multiply(Accumulators<G>& sums, unsigned tile, unsigned weights) const {
    const auto pin_all = [&] { sums.for_each([](float& sum, int, int, int) { pin(sum); }); };
    const unsigned tile_cell = tile / kCellBytes, weight_cell = weights / kCellBytes;
    wait_ping_pong();
    pin_all();
    wgmma_begin();
    for_each_mma<G>([&](int m_tile, int phase, MmaOperands operands, bool is_first) VF_INLINE {
      wgmma<typename G::Element, G::kGemmN>(
          sums.at[m_tile][phase],
          descriptor(tile_cell + operands.first_cell, operands.second_cell - operands.first_cell, G::kOctetCells),
          descriptor(weight_cell + operands.weight_cell, G::kGemmN, 8), !(Fresh && is_first));
    });
    wgmma_commit();
    pass_ping_pong();
    wgmma_wait();
    pin_all();
  }

  VF_DEVICE void wait_ping_pong() const {
    if (G::kConsumers > 1) sync_named(kFirstPingPongBarrier + consumer, 2 * kWarpgroup);
  }

  VF_DEVICE void pass_ping_pong() const {
    if (G::kConsumers > 1) arrive_named(kFirstPingPongBarrier + (consumer + 1) % G::kConsumers, 2 * kWarpgroup);
  }
};

template <class G>
struct MmaSyncLoop {
  static constexpr bool kReadsThroughGenericProxy = true;
  int thread;

  VF_DEVICE MmaSyncLoop(int, int thread) : thread(thread) {}

  template <bool Fresh>
  VF_DEVICE void multiply(Accumulators<G>& sums, unsigned tile, unsigned weights) const {
    const int lane = thread % kWarp, octet = thread / kWarp * 2 + lane / 8 % 2;
    const unsigned a_row = tile + (octet * G::kOctetCells + lane % 8) * kCellBytes;
    const unsigned b_row = weights + (lane / 8 % 2 * G::kGemmN + lane % 8) * kCellBytes;
    if constexpr (Fresh) sums.for_each([](float& sum, int, int, int) { sum = 0; });
    Words<2> b[G::kGemmN / 8];
    for_each_mma<G>([&](int m_tile, int phase, MmaOperands operands, bool) VF_INLINE {
      const int cell = operands.first_cell + lane / 16 * (operands.second_cell - operands.first_cell);
      const Words<4> a = load_matrices<4>(a_row + cell * kCellBytes);
#pragma unroll
      for (int i = 0; i < G::kGemmN / 8; ++i) {
        if (m_tile == 0) b[i] = load_matrices<2>(b_row + (operands.weight_cell + 8 * i) * kCellBytes);
        mma<typename G::Element>(sums.at[m_tile][phase] + 4 * i, a, b[i]);
      }
    });
  }
};

}  // namespace voxfuse
