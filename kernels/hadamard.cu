// The Hadamard transform of one tile a thread block: some narrow blocks, or one wide block. The last stage
// takes a digit whose runs are far apart, which keeps global memory coalesced. FINITE results saturate.
#include "rows.cuh"
#include "transform.cuh"

struct Args {
  SourceArgs source;
  Padded<Y_ACCESS, Y_DENSE, Y_FULL> y;
  i64 scale;  // float32 bits
};

KERNEL(hadamard, const X_TYPE* x, const void* scales, const float* tensor_scale, const COUNTS_TYPE* counts,
       const u32* constants, Y_TYPE* y) {
  Source source = {x, scales, tensor_scale, counts, args.source};
  Rows rows = args.source.rows;
  i64 tile = i64(blockIdx.x) * TILE;
  Table table = {constants, TILE % SIGN_PERIOD ? u32(u64(tile) % SIGN_PERIOD) : 0};
  await_previous_kernel();

  auto reader = [&](u32 start, bool inside) { return source.reader(tile + start, inside); };
  begin_transform(reader, table, [&] {
    if (i64 ahead = tile + AHEAD * i64(TILE);
        AHEAD > 0 && threadIdx.x == 0 && ahead < rows.positions - TILE) {
      prefetch_range(x + ahead / PER_ADDRESS<X_TYPE>, TILE * BITS_OF<X_TYPE> / 8);
    }
  });
  // The plan shifts stores only where whole warps have groups.
  finish_tile(table, __uint_as_float(args.scale), [&](u32 start, const float* v) {
    auto line = args.y.line(y, rows, tile + start, tile + start < rows.positions);
    UNROLL
    for (int c = 0; c < Last::COUNT; c++) {
      const float* run = v + c * Last::RUN;
      auto pack = FINITE ? encode_finite<Y_TYPE, Last::RUN>(run) : encode<Y_TYPE, Last::RUN>(run);
      store<Y_ACCESS, smaller(Last::LANES, 32)>(line, c * Last::STRIDE, pack);
    }
  });
}
