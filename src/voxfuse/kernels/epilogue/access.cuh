// These epilogue visitors move fragments between registers and tensors.
#pragma once
#include "fragment.cuh"

namespace voxfuse {

// Walks a fragment in vectors of RunColumns x RunChannels elements. One of the two is always 1.
template <class G, class Values, int RunColumns, int RunChannels, class Body>
VF_DEVICE void for_each_vector(const Tensor& tensor, const Place<G>& place, const Body& body) {
  using Vectors = Fragment<Values::kLines, Values::kColumns / RunColumns, Values::kChannels / RunChannels>;
  Vectors::for_each([&](int line, int column_run, int channel_run) {
    const int column = column_run * RunColumns, channel = channel_run * RunChannels;
    const auto offset =
        offset_of<typename G::Index>(tensor, place.work.sample, place.template channel<Values::kChannels>(channel),
                                     place.plane, place.row(line), place.column(line, column));
    body(line, column, channel, offset);
  });
}

// Reads an operand that is constant over a volume, such as a bias, once for each work tile.
template <class G, class T, int Channels>
struct ChannelOperand : Visitor {
  Fragment<1, 1, Channels> values;

  VF_DEVICE void begin(const Place<G>& place) {
    values.for_each([&](int, int, int index) {
      const auto offset =
          offset_of<typename G::Index>(tensor, place.work.sample, place.template channel<Channels>(index), 0, 0, 0);
      const bool wanted = Channels == 1 || place.template owns_channel<Channels>(index);
      values.at[0][0][index] = load_one<T>(element_at<T>(tensor, offset), wanted);
    });
  }

  VF_DEVICE const auto& read(const Place<G>&) const { return values; }
};

// Reads an operand that varies only along the row, such as a LayerNorm's weight, once for each work tile. All of a
// thread's lines have the same columns, unless the m-tiles are flat.
template <class G, class T, int Channels>
struct RowOperand : Visitor {
  using Values = Fragment<1, Place<G>::kColumns, Channels>;
  Values values;

  VF_DEVICE void begin(const Place<G>& place) {
    static_assert(!G::kFlatTiles);
    for_each_vector<G, Values, 1, 1>(tensor, place, [&](int, int column, int channel, auto offset) {
      const bool wanted = (place.column(0, column) < int(place.sizes.output.columns)) &
                          (Channels == 1 || place.template owns_channel<Channels>(channel));
      values.at[0][column][channel] = load_one<T>(element_at<T>(tensor, offset), wanted);
    });
  }

  VF_DEVICE const Values& read(const Place<G>&) const { return values; }
};

// Reads an operand that varies in space, such as a residual. Each plane is fetched ahead, so that the main loop hides
// its latency.
template <class G, class T, int Channels, int RunColumns, int RunChannels, bool WholeLines>
struct VolumeOperand : Visitor {
  static constexpr int kRun = RunColumns * RunChannels;
  using Values = Fragment<Place<G>::kLines, Place<G>::kColumns, Channels>;
  Packet<kRun * sizeof(T)> packets[Values::kLines][Values::kColumns / RunColumns][Channels / RunChannels];

  VF_DEVICE void begin(const Place<G>& place) { prefetch(place); }

  VF_DEVICE void prefetch(const Place<G>& place) {
    for_each_vector<G, Values, RunColumns, RunChannels>(
        tensor, place, [&](int line, int column, int channel, auto offset) {
          const bool wanted = (place.plane < place.work.end_plane) & place.has_position(line, column) &
                              (Channels == 1 || place.template owns_channel<Channels>(channel));
          packets[line][column / RunColumns][channel / RunChannels] =
              load_global<kRun * sizeof(T), WholeLines>(element_at<T>(tensor, offset), wanted);
        });
  }

  VF_DEVICE Values read(const Place<G>&) const {
    Values values;
    values.for_each([&](int line, int column, int channel) {
      const auto& packet = packets[line][column / RunColumns][channel / RunChannels];
      values.at[line][column][channel] = unpack<T>(packet, column % RunColumns + channel % RunChannels);
    });
    return values;
  }
};

// Stores an output straight from registers.
template <class G, class T, int RunColumns, int RunChannels>
struct Store : Visitor {
  static constexpr int kRun = RunColumns * RunChannels;

  template <class Values>
  VF_DEVICE void write(const Place<G>& place, const Values& values) const {
    for_each_vector<G, Values, RunColumns, RunChannels>(
        tensor, place, [&](int line, int column, int channel, auto offset) {
          float run[kRun];
#pragma unroll
          for (int i = 0; i < kRun; ++i) run[i] = values(line, column + i % RunColumns, channel + i % RunChannels);
          store_global<kRun * sizeof(T)>(
              element_at<T>(tensor, offset), pack<T>(run),
              place.has_position(line, column) & place.template owns_channel<Values::kChannels>(channel));
        });
  }
};

}  // namespace voxfuse
