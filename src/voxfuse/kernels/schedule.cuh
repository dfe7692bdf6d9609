// A kernel's arguments, and the order of work that its loaders and consumers both follow.
#pragma once
#include "tensor.cuh"

namespace voxfuse {

// Sizes arrive at run time, so that one kernel serves every batch and volume.
struct Sizes {
  long long samples;
  Extent input, output;
  long long seams[3];     // where each piece of the input ends
  Extent tiles;           // depth runs, then tiles down and across
  long long run_planes;   // output planes in a depth run
  long long workers;      // blocks that share a part
};

// Tensors are the input, the weight, a workspace, those that the kernel adds, then the rest of the prologue's.
template <int Tensors>
struct Arguments {
  Sizes sizes;
  Tensor tensors[Tensors];

  template <class Tile>
  VF_DEVICE const Tensor* further() const { return tensors + Tensors - Tile::Prologue::kFurtherTensors; }
};
constexpr int kInput = 0, kWeight = 1, kWorkspace = 2;

// One tile of one sample, over a run of output planes.
struct Item {
  int sample, index_in_sample, site_row, site_column, first_plane, end_plane;
};

template <class G>
VF_DEVICE int block_part() { return block_index() % G::kParts; }

template <class G, class Body>
VF_DEVICE void for_each_item(const Sizes& sizes, const Body& body) {
  const unsigned down = sizes.tiles.rows, across = sizes.tiles.columns;
  const unsigned per_sample = unsigned(sizes.tiles.depth) * down * across;
  for (unsigned at = block_index() / G::kParts; at < unsigned(sizes.samples) * per_sample; at += sizes.workers) {
    const unsigned index = at % per_sample;
    const int first_plane = index / across / down * int(sizes.run_planes);
    body(Item{int(at / per_sample), int(index), int(index / across % down * G::Input::kSiteRows),
              int(index % across * G::Input::kSiteColumns), first_plane,
              smaller(first_plane + int(sizes.run_planes), int(sizes.output.depth))});
  }
}

}  // namespace voxfuse
