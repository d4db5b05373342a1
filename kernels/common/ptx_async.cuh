// Copies that run behind a thread's back, and the barriers that wait for them. It has a twin, as ptx.cuh has.
#pragma once
#include "common/entry.cuh"
#include "common/ptx.cuh"

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

#if __CUDA_ARCH__ >= 800
// Writes 16 bytes of shared memory: the first `bytes` from global memory, and then zeros.
DEVICE void copy_async(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(bytes)
               : "memory");
}

DEVICE void copy_word_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// All of this thread's groups of copies but the newest PENDING.
template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#endif

#if __CUDA_ARCH__ >= 900
DEVICE u32 shared_address(const void* pointer, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// True in one lane of the warp. Unlike after a test of its number, the compiler then knows that it is alone.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Of all its CTAs. It orders no memory, which would take a microsecond. Threads that have ended count.
DEVICE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Between a barrier's init and the meeting after which others may use it.
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// A phase ends when so many threads have arrived, and the bytes that they expect have landed.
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

  // When this thread's cp.async copies so far have landed. Without .noinc, synccheck miscounts it.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  DEVICE bool has_ended(u32 parity) {
    u32 ended;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
        : "=r"(ended)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return ended;
  }

  // For the end of the latest phase with this parity. The one before the first counts as odd.
  DEVICE void await(u32 parity) {
    asm volatile(
        "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// To this place, and this barrier, in the CTA with this rank.
DEVICE void send(Vector<4>* to, Vector<4> value, Mbarrier& landed, u32 rank) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          shared_address(to, rank)),
      "r"(value.words[0]), "r"(value.words[1]), "r"(value.words[2]), "r"(value.words[3]),
      "r"(shared_address(&landed, rank))
      : "memory");
}

// Lets the copy engine see what this thread has written to shared memory.
DEVICE void fence_for_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// One warp calls this, and then the CTA meets. XLA fixes a launch before the arrays have addresses, so there
// the descriptor is completed now, in shared memory of which `draft` is aligned to 128 bytes.
DEVICE void prepare(TensorMap map, [[maybe_unused]] const void* data, [[maybe_unused]] void* draft) {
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
  fence_for_copy_engine();
#else
  asm volatile("prefetch.tensormap [%0];" ::"l"(map.descriptor));
#endif
}

// A thread's way to a prepared map. A box's rows are swizzled in shared memory as matmul/panel.cuh says.
// Beyond the array it reads zeros and writes nothing.
struct Boxes {
  struct Corner {
    int batch, row, byte;
  };

  const TensorDescriptor* descriptor;
  bool once;  // what is read once is the first to leave L2

  DEVICE explicit Boxes(TensorMap map, bool once = false) : descriptor(map.descriptor), once(once) {
#ifdef UNDER_XLA
    descriptor = map.spare;
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(descriptor) : "memory");
#endif
  }

#define BOX "l"(descriptor), "r"(at.byte), "r"(at.row), "r"(at.batch)

  // Into L2, which is safe whatever the previous kernel still writes.
  DEVICE void prefetch(Corner at) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::BOX);
  }

  // With `ranks`, to the same place and barrier in each CTA whose rank has a bit there.
  DEVICE void load(void* to, Corner at, Mbarrier& landed, u16 ranks = 0) const {
#define LOAD_BOX(option, operand, ...)                                                              \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" option \
               " [%4], [%0, {%1, %2, %3}], [%5]" operand ";" ::BOX,                                 \
               "r"(shared_address(to)), "r"(shared_address(&landed)), __VA_ARGS__                   \
               : "memory")
    // With any cache hint, even the normal one, neighbours' reads of one line are no longer merged.
    if (ranks) {
      LOAD_BOX(".multicast::cluster", ", %6", "h"(ranks));
    } else if (once) {
      u64 policy;
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
      LOAD_BOX(".L2::cache_hint", ", %6", "l"(policy));
    } else {
      LOAD_BOX("", "", "n"(0));
    }
  }

  DEVICE void store(const void* from, Corner at) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4]; "
        "cp.async.bulk.commit_group;" ::BOX,
        "r"(shared_address(from))
        : "memory");
  }
};

// Until all of this thread's boxes but the newest PENDING have left shared memory.
template <int PENDING>
DEVICE void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
#endif
