// The frame of a persistent block: one warpgroup loads, the others consume, and a ring of stages lies between.
#pragma once
#include "ptx.cuh"

namespace voxfuse {

// Shared memory is [barriers][resident data][stages][scratch].
template <class G>
struct Ring {
  static constexpr int kBarrierBytes = 256;
  static constexpr int kResidentBytes = G::resident_bytes(), kStageBytes = G::stage_bytes();
  static constexpr int kBytes = kBarrierBytes + kResidentBytes + G::kStages * kStageBytes;
  // To keep enough loads in flight when a stage is small, the loaders form teams that take the stages in turn.
  static constexpr int kTeamThreads = kWarpgroup / G::kLoadTeams;
  // A team that waits for a stage must not run two laps ahead of the consumers.
  static_assert(G::kLoadTeams <= G::kStages && (2 * G::kStages + 1) * 8 <= kBarrierBytes);

  int stage = 0;
  unsigned parity = 0;

  static VF_DEVICE void init() {
    for (int i = 0; i < G::kStages; ++i) {
      init_barrier(Ring{i}.filled(), kTeamThreads);
      init_barrier(Ring{i}.drained(), G::kConsumers * kWarpgroup);
    }
    init_barrier(resident_filled(), G::kConsumers * kWarpgroup);
    fence_async_proxy();
  }

  static VF_DEVICE unsigned resident_filled() { return shared_base() + 16 * G::kStages; }
  static VF_DEVICE unsigned resident() { return shared_base() + kBarrierBytes; }
  static VF_DEVICE unsigned scratch() { return shared_base() + kBytes; }
  VF_DEVICE unsigned filled() const { return shared_base() + 16 * stage; }
  VF_DEVICE unsigned drained() const { return filled() + 8; }
  VF_DEVICE unsigned data() const { return resident() + kResidentBytes + stage * kStageBytes; }

  VF_DEVICE void advance() {
    if (++stage == G::kStages) stage = 0, parity ^= 1;
  }
};

template <class G>
struct RingWriter : Ring<G> {
  static constexpr int kFirstTeamBarrier = 12;
  int team, turns_to_wait, rank;

  VF_DEVICE explicit RingWriter(unsigned thread)
      : team(uniform(thread / Ring<G>::kTeamThreads)), turns_to_wait(team), rank(thread % Ring<G>::kTeamThreads) {}

  VF_DEVICE void sync_team() const {
    sync_warp();  // pieces may have split the warp
    sync_named(kFirstTeamBarrier + team, Ring<G>::kTeamThreads);
  }

  // Returns once the consumers have left the stage. It may be called again.
  VF_DEVICE void await_room() const { wait_phase(this->drained(), this->parity ^ 1); }

  // Calls fill() if the next stage is this team's. That must await room before it writes.
  template <class Fill>
  VF_DEVICE void write(const Fill& fill) {
    if (G::kLoadTeams == 1 || turns_to_wait-- == 0) {
      turns_to_wait = G::kLoadTeams - 1;
      fill();
      finish_copies();
      fence_async_proxy();
      arrive(this->filled());
    }
    this->advance();
  }
};

// `FencesReads` must be set if a stage is read with ldmatrix or ld.shared and refilled by a bulk copy. The barrier
// alone does not order the two proxies, so the copy could overwrite what a load has yet to read.
template <class G, bool FencesReads = false>
struct RingReader : Ring<G> {
  template <class Use>
  VF_DEVICE void read(const Use& use) {
    wait_phase(this->filled(), this->parity);
    use();
    if constexpr (FencesReads) fence_async_proxy();
    arrive(this->drained());
    this->advance();
  }
};

// Calls produce(thread) in the first warpgroup and consume(consumer, thread) in the others.
template <class G, class Produce, class Consume>
VF_DEVICE void split_roles(const Produce& produce, const Consume& consume) {
  const int warpgroup = uniform(thread_index() / kWarpgroup), thread = unsigned(thread_index()) % kWarpgroup;
  if (thread_index() == 0) Ring<G>::init();
  sync_block();
  if (warpgroup == 0) {
    if constexpr (G::kLoaderRegisters < G::kConsumerRegisters) release_registers<G::kLoaderRegisters>();
    produce(thread);
  } else {
    if constexpr (G::kLoaderRegisters < G::kConsumerRegisters) claim_registers<G::kConsumerRegisters>();
    consume(warpgroup - 1, thread);
  }
}

}  // namespace voxfuse
