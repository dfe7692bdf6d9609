// Statistics of whole volumes. A *summary* covers some positions of one channel, and two summaries merge into one.
#pragma once
#include "reductions.cuh"

namespace voxfuse {

template <class Reduction>
struct Total {
  static constexpr int kResults = 1;
  float value = Reduction::identity();

  VF_DEVICE void expect(float) {}
  VF_DEVICE void take(float next) { value = Reduction::apply(value, next); }
  VF_DEVICE Cell summary(float count) const { return {{float_bits(count), float_bits(value), 0, 0}}; }
  static VF_DEVICE Cell merge(const Cell& a, const Cell& b) {
    return Total{Reduction::apply(bits_float(a.at[1]), bits_float(b.at[1]))}.summary(bits_float(a.at[0]) + bits_float(b.at[0]));
  }
  static VF_DEVICE float result(const Cell& summary, int) {
    return Reduction::finish(bits_float(summary.at[1]), bits_float(summary.at[0]));
  }
};

// Mean and biased variance. Sums are taken about a value of the first plane, so a large mean does not cancel.
struct Moments {
  static constexpr int kResults = 2;
  float pivot = 0, sum = 0, squares = 0;

  VF_DEVICE void expect(float typical) { pivot = typical; }
  VF_DEVICE void take(float next) {
    sum += next - pivot;
    squares += (next - pivot) * (next - pivot);
  }

  static VF_DEVICE Cell summarise(float count, float mean, float deviations) {
    return {{float_bits(count), float_bits(mean), float_bits(deviations), 0}};
  }

  VF_DEVICE Cell summary(float count) const {
    const float shift = sum * flushing_reciprocal(larger(count, 1.f));
    return summarise(count, pivot + shift, max_keeping_nan(squares - sum * shift, 0));
  }

  static VF_DEVICE Cell merge(const Cell& a, const Cell& b) {
    const float count_a = bits_float(a.at[0]), count_b = bits_float(b.at[0]), count = count_a + count_b;
    const float share = count_b * flushing_reciprocal(count), gap = bits_float(b.at[1]) - bits_float(a.at[1]);
    const Cell both = summarise(count, bits_float(a.at[1]) + gap * share,
                                bits_float(a.at[2]) + bits_float(b.at[2]) + gap * gap * count_a * share);
    Cell merged;
#pragma unroll
    for (int i = 0; i < 4; ++i) merged.at[i] = count_b == 0 ? a.at[i] : count_a == 0 ? b.at[i] : both.at[i];
    return merged;
  }

  static VF_DEVICE float result(const Cell& summary, int index) {
    return index == 0 ? bits_float(summary.at[1]) : bits_float(summary.at[2]) / bits_float(summary.at[0]);
  }
};

template <class Statistic, int FirstMask>
VF_DEVICE Cell merge_across_lanes(Cell summary) {
#pragma unroll
  for (int mask = FirstMask; mask < kWarp; mask *= 2) {
    Cell other = {};
#pragma unroll
    for (int i = 0; i <= Statistic::kResults; ++i) other.at[i] = float_bits(shuffle_xor(bits_float(summary.at[i]), mask));
    summary = Statistic::merge(summary, other);
  }
  return summary;
}

// Each warp leaves one summary for each item, in a tensor of cells [sample][channel][summary].
template <class G, class Statistic, int Channels>
struct Summarise : Port {
  Statistic channels[Channels];
  float count;

  VF_DEVICE void begin(const Place<G>&) {
    count = 0;
#pragma unroll
    for (int i = 0; i < Channels; ++i) channels[i] = Statistic{};
  }

  template <class Values>
  VF_DEVICE void write(const Place<G>& place, const Values& values) {
    // Unless its sites wrap, a thread that has any position has its first one.
    if (place.plane == place.item.first_plane)
      Fragment<G::kWraps ? Values::kLines : 1, 1, Channels>::for_each([&](int line, int, int i) {
        if (place.has_position(line, 0)) channels[i].expect(values(line, 0, i));
      });
    Fragment<Values::kLines, Values::kColumns, 1>::for_each([&](int line, int column, int) {
      if (!place.has_position(line, column)) return;
#pragma unroll
      for (int i = 0; i < Channels; ++i) channels[i].take(values(line, column, i));
      count += 1;
    });
  }

  VF_DEVICE void end(const Place<G>& place) {
    const int index = (place.item.index_in_sample * G::kConsumers + place.consumer) * 4 + place.warp();
#pragma unroll
    for (int i = 0; i < Channels; ++i) {
      const Cell summary = merge_across_lanes<Statistic, 4>(channels[i].summary(count));
      const auto offset = offset_of<long long>(tensor, place.item.sample, place.template channel<Channels>(i), index, 0, 0);
      store_global<kCellBytes>(element_at<Cell>(tensor, offset), summary,
                               (place.lane() < 4) & place.template owns_channel<Channels>(i));
    }
  }
};

// A second kernel: one warp merges the summaries of one sample and channel into `results`, along its depth axis.
template <class Statistic, int Channels>
VF_DEVICE void merge_summaries(const Sizes& sizes, const Tensor& summaries, const Tensor& results) {
  const long long warp = ((long long)block_index() * kWarpgroup + thread_index()) / kWarp;
  if (warp >= sizes.samples * Channels) return;
  const int sample = warp / Channels, channel = warp % Channels, lane = thread_index() % kWarp;
  Cell total = Statistic{}.summary(0);
#pragma unroll 4
  for (int i = lane; i < summaries.channel; i += kWarp) {
    const char* from = element_at<Cell>(summaries, offset_of<long long>(summaries, sample, channel, i, 0, 0));
    total = Statistic::merge(total, load_global<kCellBytes>(from, true));
  }
  total = merge_across_lanes<Statistic, 1>(total);
#pragma unroll
  for (int i = 0; i < Statistic::kResults; ++i)
    store_one<float>(element_at<float>(results, offset_of<long long>(results, sample, channel, i, 0, 0)),
                     Statistic::result(total, i), lane == 0);
}

}  // namespace voxfuse
