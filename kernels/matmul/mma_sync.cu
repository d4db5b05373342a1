// out = a @ b.T by cp.async and mma.sync, for GPUs that have no wgmma.
//
// Layout: a is (batch, M, K) and b is (batch, N, K), in rows that are aligned to 16 bytes. A CTA computes
// tiles of up to 128 rows of a. Each of its warps has all those rows, and 32 rows of b, the MMA's lhs.
//
// No two warps need the same rows of b, so those go straight to registers (lane_weights.cuh), and each weight
// is decoded once. That leaves all the shared memory, and its bandwidth, to a pipeline of a's panels. All the
// threads both load and multiply: in each round they multiply one stage, and start loading the next stage of
// b and the one of a that is STAGES - 1 ahead.
//
// A dense product's last wave is divided along K (stream_k.cuh). Experts' live tiles are taken in turn.
#include "matmul/lane_weights.cuh"
#include "matmul/output.cuh"
#include "matmul/panel_loader.cuh"
#include "matmul/stream_k.cuh"
#include "mma/tensor_cores.cuh"

template <class Config>
struct MmaSync {
  using A = Operand<typename Config::A>;
  using B = OperandOrWeights<typename Config::B>;
  using Out = Output<typename Config::Out>;
  using Schedule = ::Schedule<A::TILE_ROWS, B::TILE_ROWS, typename Config::Schedule>;
  using LaneWeights = ::LaneWeights<B, Config::ROW_END>;
  using LaneStage = LaneWeights::Stage;
  using TensorCores = ::TensorCores<typename B::MmaType, typename A::MmaType, Config::NATIVE_MMA>;
  using Accumulation = ::Accumulation<A, B, Config::FITS_INT32>;
  using Accumulator = Accumulation::Accumulator;

  static constexpr int THREADS = Config::THREADS, STAGES = Config::STAGES;
  static constexpr int OCTET = 8, OCTETS = A::TILE_ROWS / OCTET;  // an MMA takes so many rows of a
  // The octets are multiplied in runs, of which those with no live row are skipped. That branch also keeps
  // the compiler from reading all the octets ahead, for which there are no registers.
  static constexpr int RUN_OCTETS = 4, RUNS = OCTETS / RUN_OCTETS;
  // So many of a run's chunks of a are read during the run before. Decoding leaves registers for fewer.
  static constexpr int READ_AHEAD = Config::B::DECODED ? 2 : RUN_OCTETS;
  // After a barrier the tensor cores are idle, so copies that the next round does not need wait till last.
  static constexpr bool STARTS_LAST = STAGES > 2 && __CUDA_ARCH__ >= 800;
  static constexpr int PARTS = LaneStage::PARTS, A_PANELS = PARTS * SPAN_CHUNKS / STEP_CHUNKS;  // in a stage
  static constexpr int STEP_STAGES = STEP_BYTES / LaneWeights::STAGE_BYTES;
  static constexpr float GAIN = LaneStage::GAIN * TensorCores::GAIN;
  static_assert(B::TILE_ROWS == THREADS / 32 * OCTET * LANE_ROWS && STAGES >= 2);

  // Of one octet. Each fragment's four are laid out as common/ptx_mma.cuh says.
  template <class T>
  using OctetSums = T[WARP_FRAGMENTS][4];

  struct Shared {
    Panel<A::TILE_ROWS> a_panels[STAGES][A_PANELS];
    alignas(8) float a_scales[STAGES][A::INNER_SCALES ? A::TILE_ROWS : 2];
    Epilogue<A, B, USED<typename Config::Bias>> epilogue;
    // With counts, these wait here while a tile is multiplied, for which every register is needed.
    Tile live_tile;
    u32 next_job;
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);

  A a;
  B b;
  Bias<typename Config::Bias> bias;
  Out out;
  Schedule schedule;
  StreamK stream_k;
  Accumulator* partial_sums;

  // The first of this lane's four rows of b, in the tile.
  static DEVICE int lane_col() { return (threadIdx.x / 32 * 32 + lane_here()) / SPAN_CHUNKS * LANE_ROWS; }

  DEVICE void run() const {
    Shared& shared = *shared_memory<Shared>();
    await_previous_kernel();
    if constexpr (Schedule::HAS_COUNTS) {
      out.zero_outside(compute_live_tiles(shared), a.rows, b.rows, THREADS);
    } else {
      stream_k.each_piece(schedule, [&](Piece piece) {
        compute_piece(shared, piece);
        __syncthreads();  // before the next piece overwrites what is shared
      });
    }
  }

  // Returns the rows that the grid's tiles cover. Scanning the counts anew for each tile saves registers.
  DEVICE RowRange compute_live_tiles(Shared& shared) const {
    for (u32 job = schedule.first_job();;) {
      Tile tile = {};
      RowRange covered = schedule.find_live_tile(job, tile);
      if (tile.end_row == 0) return covered;
      if (threadIdx.x == 0) {
        write_shared(&shared.live_tile, tile);
        write_shared(&shared.next_job, job + schedule.clusters());
      }
      compute_piece(shared, {tile, {0, int(schedule.steps)}, /*slot=*/-1});
      job = read_shared(&shared.next_job);
      __syncthreads();
    }
  }

  DEVICE void compute_piece(Shared& shared, Piece piece) const {
    Tile tile = piece.tile;
    StepRange steps = schedule.ranges.steps_of(tile.batch, piece.steps);
    int first = steps.first * STEP_STAGES;
    int end = smaller<int>(steps.end * STEP_STAGES, (b.row_bytes - 1u) / LaneWeights::STAGE_BYTES + 1);

    LaneWeights b_rows(b, tile.batch, tile.col + lane_col());
    PanelLoader<A::TILE_ROWS, A_PANELS, THREADS> a_loader(a, tile.batch, tile.row, tile.end_row);
    // The first threads each bring the inner scale of one row of a.
    bool has_a_scale = A::INNER_SCALES && threadIdx.x < A::TILE_ROWS;
    auto a_scale_row = a.scale_row(a.own_batch(tile.batch), smaller<int>(tile.row + threadIdx.x, a.rows - 1));
    float a_scale;
    auto start_a = [&](int number, int stage) {
      if (number < end) a_loader.start(shared.a_panels[stage], number);
      if (number < end && has_a_scale) a_scale = a.scale(a_scale_row, number);
      commit_panels();
    };
    auto finish_a = [&](int number, int stage) {
      if (number < end) a_loader.finish(shared.a_panels[stage]);
      if (number < end && has_a_scale) write_shared(shared.a_scales[stage] + threadIdx.x, a_scale);
    };

    // Fill the pipeline.
    LaneStage b_stage;
    b_rows.load(b_stage, b, first);
    UNROLL
    for (int stage = 0; stage < STAGES - 1; stage++) {
      start_a(first + stage, stage);
      finish_a(first + stage, stage);
    }
    if (piece.slot < 0) shared.epilogue.fill(a, b, bias, tile, threadIdx.x, THREADS);

    OctetSums<Accumulator> sums[OCTETS] = {};
    u32 lane = threadIdx.x % 32;
    u32 first_place = held(place_in_stage<A::TILE_ROWS>(lane / SPAN_CHUNKS, lane % SPAN_CHUNKS * PARTS));
    int stage = 0, free_stage = STAGES - 1;
    ROLLED
    for (int number = first; number < end; number++) {
      // After this, the round's stage has landed, and the previous round's is free.
      await_panels</*PENDING=*/STAGES - 2>();
      if (!STARTS_LAST) start_a(number + STAGES - 1, free_stage);
      StageOfA of_a = {reinterpret_cast<const u8*>(shared.a_panels[stage]), first_place,
                       shared.a_scales[stage], tile.end_row - tile.row};
      // The last round loads its own stage again, which saves a branch.
      auto reload = [&] { b_rows.load(b_stage, b, smaller(number + 1, end - 1)); };
      if constexpr (Accumulation::PROMOTES) {
        multiply_and_promote(sums, b_stage, of_a, reload);
      } else {
        multiply_stage(sums, b_stage, of_a, reload);
      }
      if (STARTS_LAST) start_a(number + STAGES - 1, free_stage);
      finish_a(number + STAGES - 1, free_stage);
      free_stage = stage;
      stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
    if constexpr (Schedule::HAS_COUNTS) piece.tile = read_shared(&shared.live_tile);
    store_sums(sums, shared, piece);
  }

  // A stage of a, as one lane reads it.
  struct StageOfA {
    const u8* panels;
    u32 first_place;  // of the chunk that meets the lane's first part of b, in row g
    const float* scales;
    int live_rows;

    // The swizzle is an exclusive or, so the place of any other chunk is one more.
    DEVICE Chunk read(int octet, int part) const {
      const u8* in_first_octet = panels + (first_place ^ part * CHUNK_BYTES);
      return read_shared(reinterpret_cast<const Chunk*>(in_first_octet + octet * OCTET * STEP_BYTES));
    }

    DEVICE bool has_run(int run) const {
      return run == 0 || (run < RUNS && run * RUN_OCTETS * OCTET < live_rows);
    }
  };

  template <class Partial>
  static DEVICE void multiply_part(OctetSums<Partial>& sums, const Chunk (&lhs)[LANE_ROWS], Chunk rhs) {
    UNROLL
    for (int word = 0; word < 4; word += 2) {
      UNROLL
      for (int f = 0; f < WARP_FRAGMENTS; f++)
        TensorCores::multiply(sums[f], lhs[2 * f], lhs[2 * f + 1], rhs, word);
    }
  }

  // `reload()` starts loading the next stage of b. It comes as soon as a copy of this one has registers.
  static DEVICE void multiply_stage(OctetSums<Accumulator> (&sums)[OCTETS], LaneStage of_b, StageOfA of_a,
                                    auto reload) {
    constexpr int PARTS_AT_ONCE = Config::B::DECODED ? 1 : PARTS;
    Chunk lhs[PARTS_AT_ONCE][LANE_ROWS], rhs[RUN_OCTETS];
    UNROLL
    for (int i = 0; i < READ_AHEAD; i++) rhs[i] = of_a.read(i, /*part=*/0);
    UNROLL
    for (int part = 0; part < PARTS; part++) {
      if (part % PARTS_AT_ONCE == 0) take_parts(lhs, of_b, part);
      if (part == 0) reload();
      UNROLL
      for (int run = 0; run < RUNS; run++) {
        if (!of_a.has_run(run)) break;
        // Each chunk of a gives way to the one that the next run needs.
        bool stays_in_part = of_a.has_run(run + 1);
        int next_octet = stays_in_part ? (run + 1) * RUN_OCTETS : 0;
        int next_part = stays_in_part ? part : (part + 1) % PARTS;
        UNROLL
        for (int i = READ_AHEAD; i < RUN_OCTETS; i++) rhs[i] = of_a.read(run * RUN_OCTETS + i, part);
        UNROLL
        for (int i = 0; i < RUN_OCTETS; i++) {
          multiply_part(sums[run * RUN_OCTETS + i], lhs[part % PARTS_AT_ONCE], rhs[i]);
          if (i < READ_AHEAD && (run + 1 < RUNS || part + 1 < PARTS))
            rhs[i] = of_a.read(next_octet + i, next_part);
        }
      }
    }
  }

  template <int COUNT>
  static DEVICE void take_parts(Chunk (&lhs)[COUNT][LANE_ROWS], const LaneStage& of_b, int first) {
    UNROLL
    for (int i = 0; i < COUNT * LANE_ROWS; i++)
      lhs[i / LANE_ROWS][i % LANE_ROWS] = of_b.values(i % LANE_ROWS, first + i / LANE_ROWS);
  }

  // A whole step of b is in registers, so the partial sums of one octet are complete before the next begins.
  static DEVICE void multiply_and_promote(OctetSums<float> (&sums)[OCTETS], LaneStage of_b, StageOfA of_a,
                                          auto reload) {
    Chunk lhs[PARTS][LANE_ROWS];
    take_parts(lhs, of_b, 0);
    reload();
    UNROLL
    for (int octet = 0; octet < OCTETS; octet++) {
      if (octet % RUN_OCTETS == 0 && !of_a.has_run(octet / RUN_OCTETS)) break;
      OctetSums<typename Accumulation::Partial> partials = {};
      UNROLL
      for (int part = 0; part < PARTS; part++) multiply_part(partials, lhs[part], of_a.read(octet, part));
      RhsScales<A, 4> a_scales;
      a_scales.load([&](int row) { return read_shared(of_a.scales + octet * OCTET + row); });
      UNROLL
      for (int f = 0; f < WARP_FRAGMENTS; f++) {
        LhsScales<B> b_scales = {of_b.inner_scale(2 * f), of_b.inner_scale(2 * f + 1)};
        promote(sums[octet][f], partials[f], b_scales, a_scales);
      }
    }
  }

  DEVICE void store_sums(const OctetSums<Accumulator> (&sums)[OCTETS], Shared& shared, Piece piece) const {
    int lane = lane_here(), col = lane_col();
    UNROLL
    for (int n = 0; n < 2 * OCTETS; n++) {
      int octet = n / 2, row = octet * OCTET + lane % SPAN_CHUNKS * 2 + n % 2;
      Accumulator four[LANE_ROWS];
      UNROLL
      for (int i = 0; i < LANE_ROWS; i++) {
        four[i] = sums[octet][i / 2][i % 2 * 2 + n % 2];
        if constexpr (GAIN != 1) four[i] = multiply(four[i], GAIN);
      }
      if (piece.slot < 0) {
        out.store_four(four, shared.epilogue, piece.tile, row, col, b.rows);
      } else if (piece.tile.row + row < piece.tile.end_row) {
        Vector<4> words = {bit_cast<u32>(four[0]), bit_cast<u32>(four[1]), bit_cast<u32>(four[2]),
                           bit_cast<u32>(four[3])};
        write(partial_sums + (piece.slot * A::TILE_ROWS + row) * B::TILE_ROWS + col, words);
      }
    }
  }
};
