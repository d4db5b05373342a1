// Adds up the partial sums of the tiles that mma_sync.cu divided, and applies the epilogue. See stream_k.cuh.
//
// Layout: the partial sums are (slots, a tile's rows, its columns). A CTA takes a few rows of one tile, and
// each thread four columns of one of those.
#include "matmul/output.cuh"
#include "matmul/stream_k.cuh"
#include "matmul/weights.cuh"

template <class Config>
struct AddPieces {
  using A = Operand<typename Config::A>;
  using B = OperandOrWeights<typename Config::B>;
  using Out = Output<typename Config::Out>;
  using Accumulator = Accumulation<A, B, Config::FITS_INT32>::Accumulator;
  using Epilogue = ::Epilogue<A, B, USED<typename Config::Bias>>;
  static_assert(sizeof(Epilogue) <= Config::SHARED_BYTES);

  static constexpr int THREAD_COLS = 4, ROW_THREADS = B::TILE_ROWS / THREAD_COLS;
  static constexpr int CTA_ROWS = Config::THREADS / ROW_THREADS, TILE_CTAS = A::TILE_ROWS / CTA_ROWS;
  static constexpr int AT_ONCE = 4;  // pieces whose loads are in flight together

  A a;
  B b;
  Bias<typename Config::Bias> bias;
  Out out;
  Schedule<A::TILE_ROWS, B::TILE_ROWS, typename Config::Schedule> schedule;
  StreamK stream_k;
  const Accumulator* partial_sums;

  DEVICE void run() const {
    let_next_kernel_start();
    u32 divided_tile = blockIdx.x / TILE_CTAS;
    int first_row = blockIdx.x % TILE_CTAS * CTA_ROWS;
    int row = first_row + threadIdx.x / ROW_THREADS, col = threadIdx.x % ROW_THREADS * THREAD_COLS;
    Tile tile = schedule.tile_of(stream_k.whole_tiles + divided_tile);
    RowRange slots = stream_k.slots_of(divided_tile, schedule.steps);
    await_previous_kernel(/*let_next_start=*/false);
    if (tile.row + first_row >= tile.end_row) return;
    bool is_live = tile.row + row < tile.end_row;

    Epilogue& epilogue = *shared_memory<Epilogue>();
    epilogue.fill(a, b, bias, tile, threadIdx.x, Config::THREADS);
    Accumulator totals[THREAD_COLS] = {};
    for (u32 first = slots.first; is_live && first < slots.end; first += AT_ONCE) {
      Vector<THREAD_COLS> pieces[AT_ONCE] = {};
      UNROLL
      for (int i = 0; i < AT_ONCE; i++) {
        const Accumulator* from = partial_sums + ((first + i) * A::TILE_ROWS + row) * B::TILE_ROWS + col;
        if (first + i < slots.end) pieces[i] = read<Vector<THREAD_COLS>>(from);
      }
      // The order is fixed, so that results can be reproduced.
      UNROLL
      for (int n = 0; n < AT_ONCE * THREAD_COLS; n++) {
        int i = n % THREAD_COLS;
        totals[i] = add(totals[i], bit_cast<Accumulator>(pieces[n / THREAD_COLS].words[i]));
      }
    }
    if constexpr (!Epilogue::IS_EMPTY) __syncthreads();
    out.store_four(totals, epilogue, tile, row, col, b.rows);
  }
};
