// What an epilogue computes with: the block of one output plane that a thread holds, and where that block lies.
#pragma once
#include "geometry.cuh"
#include "schedule.cuh"

namespace voxfuse {

// An axis of size 1 broadcasts. A thread always holds two channels or more, so one channel means a value that
// is the same for all of them.
template <int Lines, int Columns, int Channels>
struct Fragment {
  static constexpr int kLines = Lines, kColumns = Columns, kChannels = Channels;
  float at[Lines][Columns][Channels];

  VF_DEVICE float operator()(int line, int column, int channel) const {
    return at[line % Lines][column % Columns][channel % Channels];
  }

  // Calls body(line, column, channel) for each element.
  template <class Body>
  static VF_DEVICE void for_each(const Body& body) {
#pragma unroll
    for (int line = 0; line < Lines; ++line)
#pragma unroll
      for (int column = 0; column < Columns; ++column)
#pragma unroll
        for (int channel = 0; channel < Channels; ++channel) body(line, column, channel);
  }
};

VF_DEVICE Fragment<1, 1, 1> scalar(float value) { return {{{{value}}}}; }

template <class... Rest>
VF_CONSTEXPR int largest(int first, Rest... rest) {
  ((first = larger(first, rest)), ...);
  return first;
}

template <class Operation, class... Inputs>
VF_DEVICE auto each(const Inputs&... inputs) {
  Fragment<largest(Inputs::kLines...), largest(Inputs::kColumns...), largest(Inputs::kChannels...)> result;
  result.for_each([&](int line, int column, int channel) {
    result.at[line][column][channel] = Operation::apply(inputs(line, column, channel)...);
  });
  return result;
}

// A thread holds kLines lines of kColumns adjacent outputs. The four lanes of a quad share these positions
// and split the channels; the eight quads of a warp lie side by side along the row.
template <class G>
struct Place {
  static constexpr int kHalfLines = G::kTilesDown * G::Rows::kPhases;
  static constexpr int kLines = 2 * kHalfLines;
  static constexpr int kColumns = G::kTilesAcross * G::Columns::kPhases;
  static constexpr int kAdjacentLines = G::kWraps ? G::Rows::kPhases : G::kFlatTiles ? kHalfLines : kLines;
  static constexpr int kGroupRows = G::kGroupRows * G::Rows::kPhases;
  static constexpr int kGroupColumns = G::kGroupColumns * G::Columns::kPhases;
  using Values = Fragment<kLines, kColumns, G::kThreadChannels>;

  const Sizes& sizes;
  const Item& item;
  int consumer, thread, plane;

  VF_DEVICE int warp() const { return unsigned(thread) / kWarp; }
  VF_DEVICE int lane() const { return unsigned(thread) % kWarp; }
  VF_DEVICE int quad_lane() const { return unsigned(thread) % 4; }

  VF_DEVICE int group_row() const {
    return item.site_row * G::Rows::kPhases + consumer / G::kConsumersAcross * kGroupRows;
  }
  VF_DEVICE int group_column() const {
    return item.site_column * G::Columns::kPhases + consumer % G::kConsumersAcross * kGroupColumns;
  }
  VF_DEVICE int row_in_group(int line) const { return G::kFlatTiles ? line % kHalfLines : warp() * kLines + line; }
  VF_DEVICE int column_in_group(int line, int column) const {
    return ((G::kFlatTiles ? 16 * warp() + line / kHalfLines * 8 : 0) + lane() / 4) * kColumns + column;
  }

  VF_DEVICE unsigned wrapped_site(int line) const {
    const int m_tile = consumer * G::kTiles + line % kHalfLines / G::Rows::kPhases;
    return 64 * m_tile + 16 * warp() + line / kHalfLines * 8 + lane() / 4;
  }

  VF_DEVICE int row(int line) const {
    if constexpr (!G::kWraps) return group_row() + row_in_group(line);
    return (item.site_row + wrapped_site(line) / G::Input::kRowCells) * G::Rows::kPhases + line % G::Rows::kPhases;
  }
  VF_DEVICE int column(int line, int column) const {
    if constexpr (!G::kWraps) return group_column() + column_in_group(line, column);
    return (item.site_column + wrapped_site(line) % G::Input::kRowCells) * kColumns + column;
  }

  VF_DEVICE bool has_position(int line, int index) const {
    const bool in_tile = !G::kWraps || ((wrapped_site(line) / G::Input::kRowCells < G::Input::kSiteRows) &
                                        (wrapped_site(line) % G::Input::kRowCells < G::Input::kSiteColumns));
    return in_tile & (row(line) < int(sizes.output.rows)) & (column(line, index) < int(sizes.output.columns));
  }

  static VF_DEVICE int part_channel() {
    const int part = block_part<G>();
    return part / G::kPartsPerBundle * G::kBundleOutputs + part % G::kPartsPerBundle * G::kBlockChannels;
  }

  static VF_DEVICE bool part_has_channel(int index) {
    if (G::kWholeParts) return true;
    const int in_bundle = block_part<G>() % G::kPartsPerBundle * G::kBlockChannels + index;
    return (in_bundle < G::kBundleOutputs) & (part_channel() + index < G::kGroups * G::kGroupOutputs);
  }

  // Of a fragment with `Channels` channels: where the thread's channel lies, and whether it is the one to store it.
  template <int Channels>
  VF_DEVICE int channel(int index) const {
    return Channels == 1 ? 0 : part_channel() + G::channel_of(quad_lane(), index);
  }
  template <int Channels>
  VF_DEVICE bool owns_channel(int index) const {
    return Channels == 1 ? quad_lane() == 0 : part_has_channel(G::channel_of(quad_lane(), index));
  }
};

// An epilogue's link to one tensor. `begin` and `end` frame each item, and `expect` announces each plane after
// its first, while that is still being summed.
struct Port {
  static constexpr int kScratchBytes = 0;  // of shared memory, for each warpgroup
  const Tensor& tensor;

  template <class Place>
  VF_DEVICE void begin(const Place&) {}
  template <class Place>
  VF_DEVICE void expect(const Place&) {}
  template <class Place>
  VF_DEVICE void end(const Place&) {}
};

}  // namespace voxfuse
