// The order of work that a block's producer and consumers both follow. It is a static persistent tile scheduler, as
// in CUTLASS: a block keeps one tile of the weights, and takes every `persistent_blocks`-th work tile.
#pragma once
#include "../common/arguments.cuh"

namespace voxfuse {

// A work tile is a patch of rows and columns of one sample, over a run of output planes.
struct WorkTile {
  int sample, index_in_sample, first_row, first_column, first_plane, end_plane;
};

// Returns which tile of the weights this block keeps. In the convolution that is its N tile.
template <class G>
VF_DEVICE int block_weight_tile() { return block_index() % G::kWeightTiles; }

template <class G, class Body>
VF_DEVICE void for_each_work_tile(const Sizes& sizes, const Body& body) {
  const unsigned down = sizes.tiles.rows, across = sizes.tiles.columns;
  const unsigned per_sample = unsigned(sizes.tiles.depth) * down * across;
  for (unsigned at = block_index() / G::kWeightTiles; at < unsigned(sizes.samples) * per_sample;
       at += sizes.persistent_blocks) {
    const unsigned index = at % per_sample;
    const int first_plane = index / across / down * int(sizes.run_planes);
    body(WorkTile{int(at / per_sample), int(index), int(index / across % down * G::Input::kTileRows),
              int(index % across * G::Input::kTileColumns), first_plane,
              smaller(first_plane + int(sizes.run_planes), int(sizes.output.depth))});
  }
}

}  // namespace voxfuse
