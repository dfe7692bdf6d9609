// The products of one stage, on wgmma (Hopper) or mma.sync (sm_80 and later).
// Both leave the accumulators in the same layout, so everything around them is shared.
#pragma once
#include "geometry.cuh"

namespace voxfuse {

template <class G>
struct Accumulators {
  float at[G::kTiles][G::kPhases][G::kWidth / 2];

  template <class Body>
  VF_DEVICE void for_each(const Body& body) {
#pragma unroll
    for (int tile = 0; tile < G::kTiles; ++tile)
#pragma unroll
      for (int phase = 0; phase < G::kPhases; ++phase)
#pragma unroll
        for (int i = 0; i < G::kWidth / 2; ++i) body(at[tile][phase][i], tile, phase, i);
  }
};

// One instruction's operands, in cells from the start of the tile and of the weights.
struct Product {
  int first_cell, second_cell, weight_cell;
};

// Calls body(tile, phase, product, is_first) for every instruction of a stage.
// With two terms the small products come first, while the truncating accumulator is still small.
template <class G, class Body>
VF_DEVICE void for_each_product(const Body& body) {
  constexpr int kPasses = G::Input::kTerms == 1 ? 1 : 3, kWeightCells = G::weight_cells();
  unroll<kPasses * G::kPhases>([&](auto index) VF_INLINE {
    constexpr int kPass = index.value / G::kPhases, kPhase = index.value % G::kPhases;
    constexpr int kInputCell = kPasses == 3 && kPass == 0 ? G::Input::kTermCells : 0;
    constexpr int kWeightCell = (kPass == 1 ? kWeightCells : 0) + G::products_before(kPhase) * 2 * G::kWidth;
    unroll<G::products_in(kPhase) * G::kTiles>([&](auto inner) VF_INLINE {
      constexpr int kProduct = inner.value / G::kTiles, kTile = inner.value % G::kTiles;
      constexpr int kRowCell = kInputCell + kTile / G::kTilesAcross * G::kDownCells, kColumn = kTile % G::kTilesAcross;
      constexpr int kFirst = kRowCell + G::Input::cell_of(0, 0, kColumn, G::unit_of(kPhase, kProduct, 0));
      constexpr int kSecond = kRowCell + G::Input::cell_of(0, 0, kColumn, G::unit_of(kPhase, kProduct, 1));
      static_assert(kFirst <= kSecond);
      body(kTile, kPhase, Product{kFirst, kSecond, kWeightCell + kProduct * 2 * G::kWidth}, kPass + kProduct == 0);
    });
  });
}

// Warpgroups take turns at issuing. Otherwise they finish together, and the tensor cores idle through
// their epilogues.
template <class G>
struct WgmmaLoop {
  static constexpr bool kReadsThroughGenericProxy = false;
  static constexpr int kFirstTurnBarrier = 8;
  int consumer;

  VF_DEVICE WgmmaLoop(int consumer, int) : consumer(consumer) {
    if (consumer == G::kConsumers - 1) pass_turn();
  }

  VF_DEVICE ~WgmmaLoop() {
    if (consumer == 0) await_turn();
  }

  template <bool Fresh>
  VF_DEVICE void multiply(Accumulators<G>& sums, unsigned tile, unsigned weights) const {
    const auto pin_all = [&] { sums.for_each([](float& sum, int, int, int) { pin(sum); }); };
    const unsigned tile_cell = tile / kCellBytes, weight_cell = weights / kCellBytes;
    await_turn();
    pin_all();
    wgmma_begin();
    for_each_product<G>([&](int m_tile, int phase, Product product, bool is_first) VF_INLINE {
      wgmma<typename G::Element, G::kWidth>(
          sums.at[m_tile][phase],
          descriptor(tile_cell + product.first_cell, product.second_cell - product.first_cell, G::kOctetCells),
          descriptor(weight_cell + product.weight_cell, G::kWidth, 8), !(Fresh && is_first));
    });
    wgmma_commit();
    pass_turn();
    wgmma_wait();
    pin_all();
  }

  VF_DEVICE void await_turn() const {
    if (G::kConsumers > 1) sync_named(kFirstTurnBarrier + consumer, 2 * kWarpgroup);
  }

  VF_DEVICE void pass_turn() const {
    if (G::kConsumers > 1) arrive_named(kFirstTurnBarrier + (consumer + 1) % G::kConsumers, 2 * kWarpgroup);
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
    const unsigned site_row = tile + (octet * G::kOctetCells + lane % 8) * kCellBytes;
    const unsigned weight_row = weights + (lane / 8 % 2 * G::kWidth + lane % 8) * kCellBytes;
    if constexpr (Fresh) sums.for_each([](float& sum, int, int, int) { sum = 0; });
    Words<2> columns[G::kWidth / 8];
    for_each_product<G>([&](int m_tile, int phase, Product product, bool) VF_INLINE {
      const int cell = product.first_cell + lane / 16 * (product.second_cell - product.first_cell);
      const Words<4> sites = load_matrices<4>(site_row + cell * kCellBytes);
#pragma unroll
      for (int i = 0; i < G::kWidth / 8; ++i) {
        if (m_tile == 0) columns[i] = load_matrices<2>(weight_row + (product.weight_cell + 8 * i) * kCellBytes);
        mma<typename G::Element>(sums.at[m_tile][phase] + 4 * i, sites, columns[i]);
      }
    });
  }
};

}  // namespace voxfuse
