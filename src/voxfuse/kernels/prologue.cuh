// What a convolution reads in place of a tensor: pieces that are joined along the channels or the depth, and then
// padded. Each piece is a tensor, upsampled by repetition and put through pointwise steps.
#pragma once
#include "tensor.cuh"

namespace voxfuse {

// ---- What lies outside an axis. A coordinate that stays outside reads zero. ----

struct Zeros {
  static VF_DEVICE int fold(int index, int) { return index; }
};

struct Replicate {
  static VF_DEVICE int fold(int index, int size) { return smaller(larger(index, 0), size - 1); }
};

struct Reflect {
  static VF_DEVICE int fold(int index, int size) { return index < 0 ? -index : index < size ? index : 2 * (size - 1) - index; }
};

constexpr int kEndless = 0x7fffffff;

// It is the prologue's tensor number `Slot`, and its operands follow it. A piece with steps adds `apply`.
template <int Slot, int Begin, int End, int Planes, int Rows, int Columns, class... Operands>
struct Piece {
  static constexpr int kSlot = Slot, kBegin = Begin, kOperands = sizeof...(Operands);
  static constexpr unsigned kPlanes = Planes, kRows = Rows, kColumns = Columns;
  static constexpr bool kHasSteps = false, kIsWhole = Begin == 0 && End == kEndless;

  // The first and the last piece also own the padding at their ends.
  static VF_CONSTEXPR bool owns(int index) { return (Begin == 0 || index >= Begin) & (End == kEndless || index < End); }

  static VF_DEVICE void read_operands(const Tensor* tensors, int sample, int channel, bool wanted, float* to) {
    ((*to++ = load_one<Operands>(element_at<Operands>(*tensors, offset_of<long long>(*tensors, sample, channel, 0, 0, 0)), wanted),
      ++tensors), ...);
  }
};

template <int JoinedAxis, class Depth, class Rows, class Columns, class... Pieces>
struct Prologue {
  using DepthEdge = Depth;
  using RowEdge = Rows;
  using ColumnEdge = Columns;
  static constexpr bool kJoinsChannels = JoinedAxis == 1, kHasSteps = (Pieces::kHasSteps || ...);
  static constexpr int kFurtherTensors = ((1 + Pieces::kOperands) + ...) - 1;

  template <class Visit>
  static VF_DEVICE void for_each_piece(const Visit& visit) { (visit(Pieces{}), ...); }
};

using NoPrologue = Prologue<1, Zeros, Zeros, Zeros, Piece<0, 0, kEndless, 1, 1, 1>>;

}  // namespace voxfuse
