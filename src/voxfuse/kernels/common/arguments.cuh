// The one argument that every launch takes. This is the only description of its layout: codegen/arguments.py reads
// the fields of `Sizes` from this file, and generates each kernel's indices into `tensors`.
#pragma once
#include "tensor.cuh"

namespace voxfuse {

// Sizes arrive at run time, so that one kernel serves every batch and volume. Each field is made of 64-bit words.
struct Sizes {
  long long samples;
  Extent input;
  Extent output;
  long long piece_ends[3];      // Each piece of a prologue but the last ends here, along the joined axis.
  Extent tiles;                 // A sample has this many work tiles in depth, down and across.
  long long run_planes;         // A work tile spans this many output planes.
  long long persistent_blocks;  // This many blocks share each tile of the weights.
};

template <int Tensors>
struct Arguments {
  Sizes sizes;
  Tensor tensors[Tensors];
};

}  // namespace voxfuse
