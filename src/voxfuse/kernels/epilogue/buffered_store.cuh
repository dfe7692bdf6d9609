// This visitor stores a default-layout output through a buffer in shared memory. Where rows do not start on 32-byte
// sectors, direct stores write most sectors in two pieces. Here each warp writes long runs, split only between sectors.
#pragma once
#include "fragment.cuh"
#include "../pipeline/pipeline.cuh"

namespace voxfuse {

// With `WholeRows` the warpgroup's tile spans the output's width, and all its rows make one run.
template <class G, class T, bool WholeRows>
struct BufferedStore : Visitor {
  using P = Place<G>;
  using Index = typename G::Index;
  static_assert(!G::kWraps);
  static constexpr int kChannelFloats = round_up(P::kGroupRows * P::kGroupColumns, kWarp);
  static constexpr int kQuadLaneFloats = G::kThreadChannels * kChannelFloats + kWarp;
  static constexpr int kMargin = kWarp;  // Runs are read from a little before their start to a little past their end.
  static constexpr int kScratchBytes = (4 * kQuadLaneFloats + 3 * kMargin) * sizeof(float);
  static constexpr int kChannelsAtOnce = kChannelFloats <= 128 ? 4 : 2;
  static constexpr int kSector = 32 / sizeof(T);

  // The skew puts the four lanes of a quad on banks that the other quads leave free.
  static VF_DEVICE unsigned buffered(const P& place, int quad_lane, int channel, int position) {
    const int skew = (quad_lane % P::kColumns + quad_lane / P::kColumns * 8 * P::kColumns) % kWarp;
    return Pipeline<G>::scratch() + place.consumer * kScratchBytes +
           (kMargin + quad_lane * kQuadLaneFloats + skew + channel * kChannelFloats + position) * int(sizeof(float));
  }

  VF_DEVICE void write(const P& place, const typename P::Values& values) const {
    const int rows = smaller(P::kGroupRows, int(place.sizes.output.rows) - place.group_row());
    const int columns = smaller(P::kGroupColumns, int(place.sizes.output.columns) - place.group_column());
    const int pitch = WholeRows ? columns : P::kGroupColumns;
    sync_named(1 + place.consumer, kWarpgroup);
    values.for_each([&](int line, int column, int channel) {
      const int x = place.column_in_group(line, column);
      store_shared(buffered(place, place.quad_lane(), channel, place.row_in_group(line) * pitch + x),
                   values(line, column, channel), !WholeRows || x < columns);
    });
    sync_named(1 + place.consumer, kWarpgroup);

    // Warp w writes out the channels that lane w of each quad put in the buffer.
    const Index corner =
        offset_of<Index>(tensor, place.work.sample, P::first_channel() + G::channel_of(place.warp(), 0), place.plane,
                         place.group_row(), place.group_column());
#pragma unroll kChannelsAtOnce
    for (int channel = 0; channel < G::kThreadChannels; ++channel) {
      if (!P::n_tile_has_channel(G::channel_of(place.warp(), channel))) break;
      const unsigned from = buffered(place, place.warp(), channel, 0);
      const Index to = corner + G::channel_of(0, channel) * Index(tensor.channel);
      if constexpr (WholeRows) {
        copy_run<P::kGroupRows * P::kGroupColumns>(to, from, larger(rows, 0) * columns, place.lane());
      } else {
#pragma unroll
        for (int row = 0; row < P::kGroupRows; ++row)
          copy_run<P::kGroupColumns>(to + row * Index(tensor.row), from + row * pitch * int(sizeof(float)),
                                     row < rows ? larger(columns, 0) : 0, place.lane());
      }
    }
  }

  template <int Longest>
  VF_DEVICE void copy_run(Index to, unsigned from, int length, int lane) const {
    constexpr int kRounds = ceil_div(Longest + kSector - 1, kWarp);
    const int first = lane - int(to & (kSector - 1));
    float run[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i)
      run[i] = load_shared(from + first * int(sizeof(float)) + i * kWarp * int(sizeof(float)));
    char* start = element_at<T>(tensor, to + first);
#pragma unroll
    for (int i = 0; i < kRounds; ++i)
      store_one<T>(start + i * kWarp * sizeof(T), run[i], i ? first < length - i * kWarp : within(first, length));
  }
};

}  // namespace voxfuse
