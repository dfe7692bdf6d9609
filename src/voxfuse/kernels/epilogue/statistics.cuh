// This file reduces whole volumes. A *state* is one cell that sums up some positions of one channel, and two states
// merge into one. For a mean and a variance it is Welford's state: the count, the mean and the squared deviations.
#pragma once
#include "reductions.cuh"

namespace voxfuse {

// Computes a sum, mean, maximum or minimum. Its state is the count and the total.
template <class Reduction>
struct Total {
  static constexpr int kResults = 1;
  float value = Reduction::identity();

  VF_DEVICE void set_pivot(float) {}
  VF_DEVICE void take(float next) { value = Reduction::apply(value, next); }
  VF_DEVICE Cell state(float count) const { return {{float_bits(count), float_bits(value), 0, 0}}; }
  static VF_DEVICE Cell merge(const Cell& a, const Cell& b) {
    return Total{Reduction::apply(bits_float(a.at[1]), bits_float(b.at[1]))}.state(bits_float(a.at[0]) +
                                                                                   bits_float(b.at[0]));
  }
  static VF_DEVICE float result(const Cell& state, int) {
    return Reduction::finish(bits_float(state.at[1]), bits_float(state.at[0]));
  }
};

// Computes the mean and the biased variance. A thread sums about a pivot, which is a value of its first plane, so that
// a large mean does not cancel.
struct Welford {
  static constexpr int kResults = 2;
  float pivot = 0, sum = 0, squares = 0;

  VF_DEVICE void set_pivot(float typical) { pivot = typical; }
  VF_DEVICE void take(float next) {
    sum += next - pivot;
    squares += (next - pivot) * (next - pivot);
  }

  static VF_DEVICE Cell state_of(float count, float mean, float deviations) {
    return {{float_bits(count), float_bits(mean), float_bits(deviations), 0}};
  }

  VF_DEVICE Cell state(float count) const {
    const float shift = sum * flushing_reciprocal(larger(count, 1.f));
    return state_of(count, pivot + shift, max_keeping_nan(squares - sum * shift, 0));
  }

  static VF_DEVICE Cell merge(const Cell& a, const Cell& b) {
    const float count_a = bits_float(a.at[0]), count_b = bits_float(b.at[0]), count = count_a + count_b;
    const float weight_of_b = count_b * flushing_reciprocal(count), gap = bits_float(b.at[1]) - bits_float(a.at[1]);
    const Cell both = state_of(count, bits_float(a.at[1]) + gap * weight_of_b,
                                bits_float(a.at[2]) + bits_float(b.at[2]) + gap * gap * count_a * weight_of_b);
    Cell merged;
#pragma unroll
    for (int i = 0; i < 4; ++i) merged.at[i] = count_b == 0 ? a.at[i] : count_a == 0 ? b.at[i] : both.at[i];
    return merged;
  }

  static VF_DEVICE float result(const Cell& state, int index) {
    return index == 0 ? bits_float(state.at[1]) : bits_float(state.at[2]) / bits_float(state.at[0]);
  }
};

// Computes the maximum, and the sum of exp(value - maximum), which a softmax divides by. The sum is rescaled whenever
// the maximum grows, so one pass gives both. The maximum starts finite, so that a value of minus infinity adds zero.
struct OnlineSoftmax {
  static constexpr int kResults = 2;
  float top = -3.40282347e38f, sum = 0;

  VF_DEVICE void set_pivot(float) {}
  VF_DEVICE void take(float next, float weight = 1) {
    const float ratio = exponential(-fabsf(next - top));
    sum = next > top ? sum * ratio + weight : weight * ratio + sum;
    top = max_keeping_nan(top, next);
  }

  VF_DEVICE Cell state(float) const { return {{0, float_bits(top), float_bits(sum), 0}}; }

  static VF_DEVICE Cell merge(const Cell& a, const Cell& b) {
    OnlineSoftmax both{bits_float(a.at[1]), bits_float(a.at[2])};
    both.take(bits_float(b.at[1]), bits_float(b.at[2]));
    return both.state(0);
  }

  // An infinite maximum makes the sum NaN, as subtracting it would.
  static VF_DEVICE float result(const Cell& state, int index) {
    const float total = bits_float(state.at[2]), maximum = total == 0 ? -infinity() : bits_float(state.at[1]);
    return index == 0 ? maximum : total + maximum * 0;
  }
};

template <class Statistic, int FirstMask>
VF_DEVICE Cell merge_across_lanes(Cell state) {
#pragma unroll
  for (int mask = FirstMask; mask < kWarp; mask *= 2) {
    Cell other = {};
#pragma unroll
    for (int i = 0; i <= Statistic::kResults; ++i) other.at[i] = float_bits(shuffle_xor(bits_float(state.at[i]), mask));
    state = Statistic::merge(state, other);
  }
  return state;
}

// With this visitor each warp leaves one state for each work tile, in a tensor of cells [sample][channel][state].
template <class G, class Statistic, int Channels>
struct VolumeReduction : Visitor {
  Statistic channels[Channels];
  float count;

  VF_DEVICE void begin(const Place<G>&) {
    count = 0;
#pragma unroll
    for (int i = 0; i < Channels; ++i) channels[i] = Statistic{};
  }

  template <class Values>
  VF_DEVICE void write(const Place<G>& place, const Values& values) {
    // Unless the m-tiles wrap, a thread that has any position has its first one.
    if (place.plane == place.work.first_plane)
      Fragment<G::kWraps ? Values::kLines : 1, 1, Channels>::for_each([&](int line, int, int i) {
        if (place.has_position(line, 0)) channels[i].set_pivot(values(line, 0, i));
      });
    Fragment<Values::kLines, Values::kColumns, 1>::for_each([&](int line, int column, int) {
      if (!place.has_position(line, column)) return;
#pragma unroll
      for (int i = 0; i < Channels; ++i) channels[i].take(values(line, column, i));
      count += 1;
    });
  }

  VF_DEVICE void end(const Place<G>& place) {
    const int index = (place.work.index_in_sample * G::kConsumers + place.consumer) * 4 + place.warp();
#pragma unroll
    for (int i = 0; i < Channels; ++i) {
      const Cell state = merge_across_lanes<Statistic, 4>(channels[i].state(count));
      const auto offset =
          offset_of<long long>(tensor, place.work.sample, place.template channel<Channels>(i), index, 0, 0);
      store_global<kCellBytes>(element_at<Cell>(tensor, offset), state,
                               (place.lane() < 4) & place.template owns_channel<Channels>(i));
    }
  }
};

// This sink reduces the results of a pool by volume.
template <class G, class Statistic, int Channels>
struct PoolReduction : VolumeReduction<G, Statistic, Channels> {
  VF_DEVICE void take(const Place<G>&, int channel, int, int, int, float value, bool exists) {
    if (!exists) return;
    this->channels[channel].take(value);
    this->count += channel == 0;
  }
};

// This is a launch of its own. One warp merges the states of one sample and channel, and writes what they give along
// the depth axis of `results`.
template <class Statistic, int Channels>
VF_DEVICE void merge_states(const Sizes& sizes, const Tensor& states, const Tensor& results) {
  const long long warp = ((long long)block_index() * kWarpgroup + thread_index()) / kWarp;
  if (warp >= sizes.samples * Channels) return;
  const int sample = warp / Channels, channel = warp % Channels, lane = thread_index() % kWarp;
  Cell total = Statistic{}.state(0);
#pragma unroll 4
  for (int i = lane; i < states.channel; i += kWarp) {
    const char* from = element_at<Cell>(states, offset_of<long long>(states, sample, channel, i, 0, 0));
    total = Statistic::merge(total, load_global<kCellBytes>(from, true));
  }
  total = merge_across_lanes<Statistic, 1>(total);
#pragma unroll
  for (int i = 0; i < Statistic::kResults; ++i)
    store_one<float>(element_at<float>(results, offset_of<long long>(results, sample, channel, i, 0, 0)),
                     Statistic::result(total, i), lane == 0);
}

}  // namespace voxfuse
