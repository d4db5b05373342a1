// A ring of stages in shared memory, which producers fill and consumers use.
//
// Each stage has two mbarriers. A producer waits until the stage is empty, fills it, and arrives at `full`. A
// consumer waits until it is full, uses it, and arrives at `empty`. Every thread goes round the ring at its
// own pace, and the phase that it waits for flips each time round.
#pragma once
#include "common/ptx_async.cuh"

template <int STAGES>
struct PipelineBarriers {
  Mbarrier full[STAGES], empty[STAGES];

  // It takes so many arrivals to fill a stage, and so many to empty it.
  DEVICE void init(u32 producer_arrivals, u32 consumer_arrivals) {
    UNROLL
    for (int i = 0; i < STAGES; i++) {
      full[i].init(producer_arrivals);
      empty[i].init(consumer_arrivals);
    }
  }
};

// One thread's place in a pipeline.
template <class Stage, int STAGES>
struct Pipeline {
  Stage* stages;
  PipelineBarriers<STAGES>* barriers;
  u32 index = 0, phase = 0;

  DEVICE Pipeline(Stage (&stages)[STAGES], PipelineBarriers<STAGES>& barriers)
      : stages(stages), barriers(&barriers) {}

  DEVICE Stage& stage() const { return stages[index]; }
  DEVICE Mbarrier& full_barrier() const { return barriers->full[index]; }
  DEVICE Mbarrier& empty_barrier() const { return barriers->empty[index]; }

  DEVICE void advance() {
    index++;
    if (index == STAGES) {
      index = 0;
      phase ^= 1;
    }
  }

  // A producer waits for the consumers of the previous time round. The first time, it does not wait.
  DEVICE Stage& await_empty() const {
    empty_barrier().await(phase ^ 1);
    return stage();
  }

  // A producer waits until every stage that it has filled is released.
  DEVICE void drain() {
    for (int i = 0; i < STAGES; i++) {
      await_empty();
      advance();
    }
  }

  // This thread has written its part of the stage, and moves on. Every thread that writes must arrive for
  // itself: the sanitizer's racecheck does not let one lane arrive for the others.
  DEVICE void commit() {
    full_barrier().arrive();
    advance();
  }

  DEVICE bool is_full() const { return full_barrier().has_completed(phase); }

  DEVICE Stage& await_full() const {
    full_barrier().await(phase);
    return stage();
  }

  // This thread is done with the stage, and moves on.
  DEVICE void release() {
    empty_barrier().arrive();
    advance();
  }

  // The whole warp is done with the stage, and moves on. It arrives once, so the barrier must count warps.
  DEVICE void release_as_warp() {
    Mbarrier& barrier = empty_barrier();
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier.arrive();
    advance();
  }
};
