// This epilogue visitor pools over windows that do not overlap.
#pragma once
#include "reductions.cuh"

namespace voxfuse {

// A pool hands each finished window to a *sink*. This one stores it, and statistics.cuh has one that reduces it.
template <class G, class T, int Channels>
struct PoolStore : Visitor {
  VF_DEVICE void take(const Place<G>& place, int channel, int plane, int row, int column, float value, bool exists) {
    const auto offset = offset_of<typename G::Index>(tensor, place.work.sample,
                                                     place.template channel<Channels>(channel), plane, row, column);
    store_one<T>(element_at<T>(tensor, offset), value, exists & place.template owns_channel<Channels>(channel));
  }
};

// A window's rows lie within a thread and its columns within a warp, and its planes arrive one after another.
// `Planes` = 0 stands for the whole depth. `Ragged` keeps the windows that a plane's edge cuts short.
template <class G, class Sink, class Reduction, int Channels, int Planes, int Rows, int Columns, bool Ragged>
struct Pool : Sink {
  using P = Place<G>;
  static constexpr int kOwnColumns = smaller(Columns, P::kColumns), kQuads = Columns / kOwnColumns;
  static_assert(P::kAdjacentLines % Rows == 0 && P::kColumns % kOwnColumns == 0);
  static_assert(Columns % kOwnColumns == 0 && (G::kWraps ? 1 : 8) % kQuads == 0);
  Fragment<P::kLines / Rows, P::kColumns / kOwnColumns, Channels> windows;

  VF_DEVICE void begin(const P& place) {
    Sink::begin(place);
    clear();
  }

  VF_DEVICE void clear() {
    windows.for_each(
        [&](int line, int column, int channel) { windows.at[line][column][channel] = Reduction::identity(); });
  }

  // `after` maps the fragment of finished windows to the one that the sink takes.
  template <class After>
  VF_DEVICE void write(const P& place, const Fragment<P::kLines, P::kColumns, Channels>& values, const After& after) {
    values.for_each([&](int line, int column, int channel) {
      float& window = windows.at[line / Rows][column / kOwnColumns][channel];
      if (!Ragged || place.has_position(line, column)) window = Reduction::apply(window, values(line, column, channel));
    });
    const unsigned planes = Planes ? Planes : place.sizes.output.depth;
    if (Planes ? (place.plane + 1) % planes != 0 : place.plane + 1 != planes) return;

    windows.for_each([&](int line, int column, int channel) {
      const float total = across_lanes<Reduction, 4, 4 * kQuads>(windows(line, column, channel));
      windows.at[line][column][channel] = Reduction::finish(total, planes * Rows * Columns);
    });
    const auto results = after(windows);
    results.for_each([&](int line, int column, int channel) {
      const unsigned y = place.row(line * Rows), x = place.column(line * Rows, column * kOwnColumns);
      const bool exists = (x % Columns == 0) & (y + (Ragged ? 1 : Rows) <= unsigned(place.sizes.output.rows)) &
                          (x + (Ragged ? 1 : Columns) <= unsigned(place.sizes.output.columns)) &
                          (!G::kWraps || place.has_position(line * Rows, column * kOwnColumns));
      const float result = results(line, column, channel);
      Sink::take(place, channel, Planes ? place.plane / planes : 0, y / Rows, x / Columns, result, exists);
    });
    clear();
  }
};

}  // namespace voxfuse
