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

// Its tensor is the prologue's number `Slot`, and its operands follow that. A piece with steps adds `apply`.
template <int Index, int Slot, int Planes, int Rows, int Columns, class... Operands>
struct Piece {
  static constexpr int kIndex = Index, kSlot = Slot, kOperands = sizeof...(Operands);
  static constexpr unsigned kPlanes = Planes, kRows = Rows, kColumns = Columns;
  static constexpr bool kHasSteps = false;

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
  static constexpr int kPieces = sizeof...(Pieces), kFurtherTensors = ((1 + Pieces::kOperands) + ...) - 1;

  template <class Visit>
  static VF_DEVICE void for_each_piece(const Visit& visit) { (visit(Pieces{}), ...); }
};

using NoPrologue = Prologue<1, Zeros, Zeros, Zeros, Piece<0, 0, 1, 1, 1>>;

}  // namespace voxfuse
