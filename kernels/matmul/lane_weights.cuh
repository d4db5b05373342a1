// A lane's four rows of b in mma_sync.cu. They go from global memory straight to registers, stage by stage.
//
// A stage has 4 x CHUNKS chunks of each row, of which lane 4g + t has CHUNKS neighbours. As in
// streamed_row.cuh, it keeps their columns together, and they meet PARTS chunks of a. The lane's rows are 4g
// to 4g + 3 of the warp's 32, so that its results lie side by side. Rows 2f and 2f + 1 of them are in
// fragment f.
#pragma once
#include "matmul/streamed_row.cuh"

constexpr int LANE_ROWS = 4, WARP_FRAGMENTS = LANE_ROWS / 2;

// Of an operand that the tensor cores take as it is. A stage is a whole step.
template <class B>
struct LaneStage {
  static constexpr int CHUNKS = STEP_SPANS, PARTS = CHUNKS;
  static constexpr float GAIN = 1;
  static constexpr int SCALED_ROWS = !B::INNER_SCALES ? 0 : B::UNIFORM_SCALES ? 1 : LANE_ROWS;

  Chunk codes[LANE_ROWS][CHUNKS];
  float scales[larger(SCALED_ROWS, 1)];

  DEVICE void load_scales(const B& b, int row, B::ScaleRow scale_row, u32 step) {
    if (row < SCALED_ROWS) scales[row] = b.scale(scale_row, step);
  }

  // An MMA wants two rows' words in turn. Left to itself, the compiler would rearrange them for each MMA.
  DEVICE Chunk values(int row, int part) const {
    const u32* words = codes[row][part].words;
    return {held(words[0]), held(words[1]), held(words[2]), held(words[3])};
  }

  DEVICE float inner_scale(int row) const { return scales[SCALED_ROWS > 1 ? row : 0]; }
};

// Of weights that must be decoded. A stage is half a step, which already meets one or two panels of a.
// A weight meets so many rows of a that scaling it costs less than promotion would.
template <class Config>
struct LaneStage<Weights<Config>> {
  using B = Weights<Config>;
  using Decoder = ::Decoder<B>;
  static constexpr int CHUNKS = 1, PARTS = B::A_PANELS, PART_WORDS = 4 / PARTS;
  // The decoded values are too small by this factor.
  static constexpr float GAIN = B::DECODER_SCALES ? 1 : Decoder::UNSCALED_GAIN;
  static constexpr int LANE_COLS = B::STEP_COLS / STEP_CHUNKS, PART_COLS = LANE_COLS / PARTS;
  static constexpr int LANE_BLOCKS = larger(LANE_COLS / B::BLOCK_WIDTH, 1);

  Chunk codes[LANE_ROWS][CHUNKS];
  B::template BlockScales<LANE_BLOCKS> blocks[LANE_ROWS];

  DEVICE void load_scales(const B& b, int row, B::ScaleRow scale_row, u32 number) {
    u32 col = (number * SPAN_CHUNKS + threadIdx.x % SPAN_CHUNKS) * LANE_COLS;
    if constexpr (B::DECODER_SCALES)
      blocks[row] = b.template load_scales<LANE_BLOCKS>(scale_row, col / B::BLOCK_WIDTH);
  }

  DEVICE Chunk values(int row, int part) const {
    auto factors = Decoder::template factors_of<1>(blocks[row], part * PART_COLS / B::BLOCK_WIDTH);
    const u32* words = codes[row][0].words + part * PART_WORDS;
    return Decoder::template decode_eight<B::DECODER_SCALES>(words, factors);
  }
};

// Where a lane finds its rows. It keeps the addresses of only the first, since registers are short.
template <class B, RowEnd ROW_END>
struct LaneWeights {
  using Stage = LaneStage<B>;
  static constexpr int CHUNKS = Stage::CHUNKS, STAGE_BYTES = CHUNKS * SPAN_BYTES;

  const u8* first_chunk;
  B::ScaleRow first_scales;
  int last_row;  // of the four. Those beyond the array stand for it, and their results are never stored

  static DEVICE int lane_bytes() { return threadIdx.x % SPAN_CHUNKS * CHUNKS * CHUNK_BYTES; }

  DEVICE LaneWeights(const B& b, int batch, int first_row) {
    int own_batch = b.own_batch(batch), row = smaller(first_row, b.rows - 1);
    first_chunk = b.data + b.strides.offset(own_batch, row) + lane_bytes();
    first_scales = b.scale_row(own_batch, row);
    last_row = b.rows - 1 - row;
  }

  // Starts loading the stage with this number along K. Two chunks share their sector through the L1 cache.
  DEVICE void load(Stage& to, const B& b, u32 number) const {
    const u8* from = pinned(first_chunk + number * STAGE_BYTES);
    int bytes_left = b.row_bytes - (number * STAGE_BYTES + lane_bytes());
    auto read_whole = [](const u8* chunk) { return CHUNKS == 1 ? read_once(chunk) : read<Chunk>(chunk); };
    typename B::ScaleRow scales = first_scales.here();
    UNROLL
    for (int row = 0; row < LANE_ROWS; row++) {
      UNROLL
      for (int i = 0; i < CHUNKS; i++)
        to.codes[row][i] =
            stream_chunk<ROW_END>(from + i * CHUNK_BYTES, bytes_left - i * CHUNK_BYTES, read_whole);
      to.load_scales(b, row, scales, number);
      if (row < last_row) from += b.strides.row, scales = scales.next(b.scales);
    }
  }
};
