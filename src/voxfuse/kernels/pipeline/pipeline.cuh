// A persistent block is warp-specialised: one or two warpgroups produce, the others consume, and a pipeline of stages
// in shared memory lies between them. Each stage has a full and an empty barrier, as in CUTLASS's PipelineAsync.
#pragma once
#include "../common/ptx.cuh"

namespace voxfuse {

// This is one thread's position in the pipeline, which CUTLASS calls PipelineState.
// Shared memory holds the barriers, the resident weights, the stages and the epilogue's scratch, in that order.
template <class G>
struct Pipeline {
  static constexpr int kBarrierBytes = 256;
  static constexpr int kResidentBytes = G::resident_bytes(), kStageBytes = G::stage_bytes();
  static constexpr int kBytes = kBarrierBytes + kResidentBytes + G::kStages * kStageBytes;
  // A small stage has too few loads to hide their latency, so the producers may split into groups that each fill a
  // different stage.
  static constexpr int kGroupThreads = G::kProducers * kWarpgroup / G::kProducerGroups;
  // A barrier tells only the parity of a lap, so no group may get two laps ahead of the consumers.
  static_assert(G::kProducerGroups <= G::kStages && (2 * G::kStages + 1) * 8 <= kBarrierBytes);

  int stage = 0;
  unsigned parity = 0;

  static VF_DEVICE void init() {
    for (int i = 0; i < G::kStages; ++i) {
      init_barrier(Pipeline{i}.full_barrier(), kGroupThreads);
      init_barrier(Pipeline{i}.empty_barrier(), G::kConsumers * kWarpgroup);
    }
    init_barrier(resident_barrier(), G::kConsumers * kWarpgroup);
    fence_async_proxy();
  }

  static VF_DEVICE unsigned resident_barrier() { return shared_base() + 16 * G::kStages; }
  static VF_DEVICE unsigned resident() { return shared_base() + kBarrierBytes; }
  static VF_DEVICE unsigned scratch() { return shared_base() + kBytes; }
  VF_DEVICE unsigned full_barrier() const { return shared_base() + 16 * stage; }
  VF_DEVICE unsigned empty_barrier() const { return full_barrier() + 8; }
  VF_DEVICE unsigned data() const { return resident() + kResidentBytes + stage * kStageBytes; }

  VF_DEVICE void advance() {
    if (++stage == G::kStages) stage = 0, parity ^= 1;
  }
};

// `FencesWrites` may be cleared if neither wgmma nor a bulk copy touches a stage. Both go through the async proxy.
template <class G, bool FencesWrites = true>
struct PipelineProducer : Pipeline<G> {
  static constexpr int kFirstGroupBarrier = 12;
  int group, stages_to_skip, rank;

  VF_DEVICE explicit PipelineProducer(unsigned thread)
      : group(uniform(thread / Pipeline<G>::kGroupThreads)),
        stages_to_skip(group),
        rank(thread % Pipeline<G>::kGroupThreads) {}

  VF_DEVICE void sync_group() const {
    sync_warp();  // The pieces of a prologue may have made the warp diverge.
    sync_named(kFirstGroupBarrier + group, Pipeline<G>::kGroupThreads);
  }

  // Waits until the consumers have released the stage, as CUTLASS's producer_acquire does. It may be called again.
  VF_DEVICE void acquire() const { wait_phase(this->empty_barrier(), this->parity ^ 1); }

  // Calls fill() and commits the stage, if the next stage is this group's. fill() must call acquire() before it writes,
  // and may start its global loads before that.
  template <class Fill>
  VF_DEVICE void produce(const Fill& fill) {
    if (G::kProducerGroups == 1 || stages_to_skip-- == 0) {
      stages_to_skip = G::kProducerGroups - 1;
      fill();
      finish_copies();
      if constexpr (FencesWrites) fence_async_proxy();
      arrive(this->full_barrier());
    }
    this->advance();
  }
};

// `FencesReads` must be set if a stage is read with ldmatrix or ld.shared and refilled by a bulk copy. The barrier
// alone does not order the two proxies, so the copy could overwrite what a load has yet to read.
template <class G, bool FencesReads = false>
struct PipelineConsumer : Pipeline<G> {
  // Waits for the next stage, calls use(), and releases the stage: CUTLASS's consumer_wait and consumer_release.
  template <class Use>
  VF_DEVICE void consume(const Use& use) {
    wait_phase(this->full_barrier(), this->parity);
    use();
    if constexpr (FencesReads) fence_async_proxy();
    arrive(this->empty_barrier());
    this->advance();
  }
};

// Calls run_producer(thread) in the first warpgroups and run_consumer(consumer, thread) in the others. On Hopper the
// producers first give their spare registers to the consumers.
template <class G, class Producer, class Consumer>
VF_DEVICE void split_roles(const Producer& run_producer, const Consumer& run_consumer) {
  const int warpgroup = uniform(thread_index() / kWarpgroup), thread = unsigned(thread_index()) % kWarpgroup;
  if (thread_index() == 0) Pipeline<G>::init();
  sync_block();
  if (warpgroup < G::kProducers) {
    if constexpr (G::kProducerRegisters < G::kConsumerRegisters) release_registers<G::kProducerRegisters>();
    run_producer(G::kProducers == 1 ? thread : thread_index());
  } else {
    if constexpr (G::kProducerRegisters < G::kConsumerRegisters) claim_registers<G::kConsumerRegisters>();
    run_consumer(warpgroup - G::kProducers, thread);
  }
}

}  // namespace voxfuse
