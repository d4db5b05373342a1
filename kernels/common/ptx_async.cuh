// Asynchronous copies (cp.async and TMA), clusters, and the mbarriers that wait for the copies. The tests'
// emulator has a twin of this file for the CPU.
#pragma once
#include "common/entry.cuh"
#include "common/ptx.cuh"

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

#if __CUDA_ARCH__ >= 800
// Writes 16 bytes of shared memory: the first `bytes` from global memory, and then zeros.
template <bool THROUGH_L1>
DEVICE void copy_async(void* to, const void* from, int bytes) {
#define COPY_ASYNC(cache)                                                                                   \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), \
               "r"(bytes)                                                                                   \
               : "memory")
  if constexpr (THROUGH_L1) COPY_ASYNC("ca");
  if constexpr (!THROUGH_L1) COPY_ASYNC("cg");
}

DEVICE void copy_word_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups of copies are still in flight.
template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#endif

#if __CUDA_ARCH__ >= 900
// The address of the same place in the shared memory of the cluster's CTA with this rank.
DEVICE u32 shared_address(const void* pointer, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// This is true in one lane of the warp. The compiler knows that this lane runs alone, which it would not know
// after a test of the lane's number.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Waits for every thread of the cluster that has not exited. It orders no memory accesses, since that would
// take a microsecond.
DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Call this between initializing a barrier and the synchronization after which other threads use it.
DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// A barrier in shared memory. A phase completes when all its arrivals have been made, and all the bytes that
// they expect have landed. The next phase then begins.
struct Mbarrier {
  u64 state;

  DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  DEVICE void arrive_in_cta(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(shared_address(this, rank)) : "memory");
  }

  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once the cp.async copies that this thread has started have landed. Without .noinc, the
  // sanitizer's synccheck miscounts the arrival.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // Tells whether `await(parity)` would return at once.
  DEVICE bool has_completed(u32 parity) {
    u32 completed;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
        : "=r"(completed)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return completed;
  }

  // Waits until the latest phase of this parity has completed. A new barrier is in phase 0, and behaves as if
  // an odd phase had just completed.
  DEVICE void await(u32 parity) {
    asm volatile(
        "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Stores 16 bytes in the shared memory of the cluster's CTA with this rank, and counts them at that CTA's
// barrier. `to` and `landed` name the same places in the caller's own shared memory.
DEVICE void store_to_cta(Vector<4>* to, Vector<4> value, Mbarrier& landed, u32 rank) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          shared_address(to, rank)),
      "r"(value.words[0]), "r"(value.words[1]), "r"(value.words[2]), "r"(value.words[3]),
      "r"(shared_address(&landed, rank))
      : "memory");
}

// Lets TMA see what this thread has written to shared memory.
DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Makes a tensor map ready for `Tma`. One whole warp calls this, and then the CTA synchronizes.
//
// XLA fixes a launch before the arrays have addresses. So there the warp copies the descriptor to `draft`,
// which is 128 aligned bytes of shared memory, puts the address in, and writes it to this CTA's spare
// descriptor.
DEVICE void prepare_tensor_map(TensorMap map, [[maybe_unused]] const void* data,
                               [[maybe_unused]] void* draft) {
#ifdef UNDER_XLA
  static_cast<u32*>(draft)[threadIdx.x % 32] = map.descriptor->words[threadIdx.x % 32];
  __syncwarp();
  if (threadIdx.x % 32 == 0) {
    asm volatile(
        "tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;" ::"r"(shared_address(draft)),
        "l"(data)
        : "memory");
  }
  __syncwarp();
  await_previous_kernel();
  asm volatile(
      "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], "
      "128;" ::"l"(map.spare),
      "r"(shared_address(draft))
      : "memory");
  fence_for_tma();
#else
  asm volatile("prefetch.tensormap [%0];" ::"l"(map.descriptor));
#endif
}

// Copies boxes between shared memory and the array of a prepared tensor map. A box is some rows of 128 bytes,
// swizzled in shared memory as mma/panel.cuh says. Beyond the array, TMA reads zeros and writes nothing.
struct Tma {
  // Where in the array a box begins.
  struct Corner {
    int batch, row, byte;
  };

  const TensorDescriptor* descriptor;
  bool evict_first;  // an array that is read only once should be the first to leave L2

  DEVICE explicit Tma(TensorMap map, bool evict_first = false)
      : descriptor(map.descriptor), evict_first(evict_first) {
#ifdef UNDER_XLA
    descriptor = map.spare;
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(descriptor) : "memory");
#endif
  }

#define BOX "l"(descriptor), "r"(at.byte), "r"(at.row), "r"(at.batch)

  // Brings a box into L2. That is safe even while the previous kernel still writes the array.
  DEVICE void prefetch(Corner at) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::BOX);
  }

  // Starts loading a box, and counts its bytes at `landed`. A `multicast_mask` has a bit for the rank of each
  // CTA that gets the box, at the same place and the same barrier.
  DEVICE void load(void* to, Corner at, Mbarrier& landed, u16 multicast_mask = 0) const {
#define LOAD_BOX(option, operand, ...)                                                              \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" option \
               " [%4], [%0, {%1, %2, %3}], [%5]" operand ";" ::BOX,                                 \
               "r"(shared_address(to)), "r"(shared_address(&landed)), __VA_ARGS__                   \
               : "memory")
    // With any cache hint, even the normal one, different CTAs' reads of one line are no longer merged.
    if (multicast_mask) {
      LOAD_BOX(".multicast::cluster", ", %6", "h"(multicast_mask));
    } else if (evict_first) {
      u64 policy;
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
      LOAD_BOX(".L2::cache_hint", ", %6", "l"(policy));
    } else {
      LOAD_BOX("", "", "n"(0));
    }
  }

  // Starts storing a box. Its shared memory is in use until `await_tma_stores` says otherwise.
  DEVICE void store(const void* from, Corner at) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4]; "
        "cp.async.bulk.commit_group;" ::BOX,
        "r"(shared_address(from))
        : "memory");
  }
};

// Waits until at most PENDING of this thread's TMA stores are still reading shared memory.
template <int PENDING>
DEVICE void await_tma_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
#endif
