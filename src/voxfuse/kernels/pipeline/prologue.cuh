// A prologue is what a convolution reads in place of a tensor: pieces that are joined along the channels or the depth,
// and then padded. Each piece is a tensor, upsampled by repetition and put through pointwise expressions.
#pragma once
#include "../common/tensor.cuh"

namespace voxfuse {

// ---- The padding modes map a coordinate into its axis. One that stays outside reads zero. ----

struct Zeros {
  static VF_DEVICE int fold(int index, int) { return index; }
};

struct Replicate {
  static VF_DEVICE int fold(int index, int size) { return smaller(larger(index, 0), size - 1); }
};

struct Reflect {
  static VF_DEVICE int fold(int index, int size) { return index < 0 ? -index : index < size ? index : 2 * (size - 1) - index; }
};

// A piece reads the prologue's tensor number `TensorIndex`, and its operands follow that one. For a piece with
// expressions, the generated code derives a type that adds `apply`. If it sets `kPaired`, a *partner* of the piece's
// own shape lies between the piece and those operands, and `apply` takes it as the first operand.
template <int Index, int TensorIndex, int Planes, int Rows, int Columns, class... Operands>
struct Piece {
  static constexpr int kIndex = Index, kTensor = TensorIndex, kOperands = sizeof...(Operands);
  static constexpr unsigned kPlanes = Planes, kRows = Rows, kColumns = Columns;
  static constexpr bool kHasExprs = false, kPaired = false;

  static VF_DEVICE void read_operands(const Tensor* tensors, int sample, int channel, bool wanted, float* to) {
    ((*to++ = load_one<Operands>(
          element_at<Operands>(*tensors, offset_of<long long>(*tensors, sample, channel, 0, 0, 0)), wanted),
      ++tensors),
     ...);
  }
};

template <int JoinedAxis, class Depth, class Rows, class Columns, class... Pieces>
struct Prologue {
  using DepthEdge = Depth;
  using RowEdge = Rows;
  using ColumnEdge = Columns;
  static constexpr bool kJoinsChannels = JoinedAxis == 1, kHasExprs = (Pieces::kHasExprs || ...);
  static constexpr int kPieces = sizeof...(Pieces), kSides = 1 + (Pieces::kPaired || ...);

  template <class Visit>
  static VF_DEVICE void for_each_piece(const Visit& visit) { (visit(Pieces{}), ...); }
};

using NoPrologue = Prologue<1, Zeros, Zeros, Zeros, Piece<0, 0, 1, 1, 1>>;

}  // namespace voxfuse
