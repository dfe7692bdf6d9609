// This visitor keeps an operand that is constant over a volume, such as a bias, in shared memory. With many channels in
// a block it would otherwise hold registers through the whole main loop, which the accumulators need.
#pragma once
#include "../pipeline/pipeline.cuh"
#include "fragment.cuh"

namespace voxfuse {

// Each warp has its own copy, so that no warp waits for another. The copies start `Offset` bytes into the scratch.
template <class G, class T, int Offset>
struct SharedOperand : Visitor {
  static constexpr int kWarpBytes = G::kBlockChannels * sizeof(float);
  static constexpr int kScratchBytes = kWarpgroup / kWarp * kWarpBytes;
  static_assert(G::kThreadChannels % 4 == 0);

  // A cell holds four channels of one lane of a quad, and the quad's four cells are adjacent.
  static VF_DEVICE unsigned slot(const Place<G>& place, int index) {
    const int in_copy = (index / 4 * 4 + place.quad_lane()) * kCellBytes + index % 4 * sizeof(float);
    return Pipeline<G>::scratch() + Offset + place.consumer * kScratchBytes + place.warp() * kWarpBytes + in_copy;
  }

  VF_DEVICE void begin(const Place<G>& place) {
    sync_warp();
#pragma unroll
    for (int first = 0; first < G::kThreadChannels; first += kWarp / 4) {
      const int index = first + place.lane() / 4, channel = place.template channel<G::kThreadChannels>(index);
      const bool exists = index < G::kThreadChannels;
      const auto offset = offset_of<typename G::Index>(tensor, place.work.sample, channel, 0, 0, 0);
      const bool wanted = exists & place.template owns_channel<G::kThreadChannels>(index);
      store_shared(slot(place, index), load_one<T>(element_at<T>(tensor, offset), wanted), exists);
    }
    sync_warp();
  }

  VF_DEVICE Fragment<1, 1, G::kThreadChannels> read(const Place<G>& place) const {
    Fragment<1, 1, G::kThreadChannels> values;
#pragma unroll
    for (int first = 0; first < G::kThreadChannels; first += 4) {
      const Cell cell = load_shared<Cell>(slot(place, first));
#pragma unroll
      for (int i = 0; i < 4; ++i) values.at[0][0][first + i] = bits_float(cell.at[i]);
    }
    return values;
  }
};

}  // namespace voxfuse
