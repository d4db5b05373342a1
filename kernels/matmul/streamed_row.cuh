// A row of b that goes from global memory straight to registers, a step at a time.
//
// A step is two spans of 64 bytes. Lane 4g + t has chunk t of each span, for rows g and g + 8 of a fragment.
// It keeps the chunk's columns together: 32 of 4 bits, 16 of 8 bits or 8 of 16 bits. Those columns take
// A_PANELS chunks of a. So the lane's chunk has as many parts, each of which decodes to one chunk of values.
#pragma once
#include "matmul/decoder.cuh"

constexpr int SPAN_CHUNKS = 4;
constexpr int SPAN_BYTES = SPAN_CHUNKS * CHUNK_BYTES;
constexpr int STEP_SPANS = STEP_BYTES / SPAN_BYTES;

// Where the rows of a and b end. The earlier cases need fewer checks.
enum class RowEnd { WithStep, WithChunk, Anywhere };

// Starts loading a chunk of a row that has so many bytes left from there. Beyond its end, there are zeros.
template <RowEnd ROW_END>
DEVICE Chunk stream_chunk(const u8* from, int bytes_left, auto read_whole) {
  if (ROW_END == RowEnd::WithStep || bytes_left >= CHUNK_BYTES) return read_whole(from);
  return ROW_END == RowEnd::WithChunk ? Chunk{} : read_bytes(from, bytes_left);
}

// A lane's part of one step of an operand that the tensor cores take as it is.
template <class B>
struct StreamedStep {
  static constexpr bool INNER_SCALES = B::INNER_SCALES;
  static constexpr float GAIN = 1;

  Chunk codes[STEP_SPANS];
  float scale;

  DEVICE void load_scales(const B& b, B::ScaleRow row, u32 step) {
    if constexpr (INNER_SCALES) scale = b.scale(row, step);
  }

  DEVICE Chunk values(int span, int /*part*/) const { return codes[span]; }
  DEVICE float inner_scale(int /*span*/) const { return scale; }
};

// The same for weights that must be decoded. If a whole span shares its scale, promotion applies that to the
// span's partial sums, which costs less than scaling each code and rounds nothing. In narrower blocks the
// four lanes have different scales, so each applies its own as it decodes.
template <class Config>
struct StreamedStep<Weights<Config>> {
  using B = Weights<Config>;
  using Decoder = ::Decoder<B>;

  static constexpr int CHUNK_COLS = B::STEP_COLS / STEP_CHUNKS;
  static constexpr int SPAN_COLS = B::STEP_COLS / STEP_SPANS;
  static constexpr int PART_COLS = CHUNK_COLS / B::A_PANELS;
  static constexpr bool NARROW_BLOCKS = B::BLOCK_WIDTH < SPAN_COLS;
  static constexpr bool INNER_SCALES = B::DECODER_SCALES && !NARROW_BLOCKS;
  static constexpr float GAIN =
      NARROW_BLOCKS ? 1 : Decoder::UNSCALED_GAIN;  // the sums must be multiplied by it

  // A lane loads all the step's blocks at once or, if they are narrow, those of each of its chunks.
  static constexpr int SCALE_LOADS = NARROW_BLOCKS ? STEP_SPANS : 1;
  static constexpr int LOAD_BLOCKS = NARROW_BLOCKS ? larger(CHUNK_COLS / B::BLOCK_WIDTH, 1) : B::STEP_BLOCKS;

  Chunk codes[STEP_SPANS];
  B::template BlockScales<LOAD_BLOCKS> blocks[SCALE_LOADS];

  DEVICE void load_scales(const B& b, B::ScaleRow row, u32 step) {
    if constexpr (B::DECODER_SCALES) {
      UNROLL
      for (int i = 0; i < SCALE_LOADS; i++) {
        u32 col = NARROW_BLOCKS ? i * SPAN_COLS + threadIdx.x % SPAN_CHUNKS * CHUNK_COLS : 0;
        blocks[i] = b.template load_scales<LOAD_BLOCKS>(row, step * B::STEP_BLOCKS + col / B::BLOCK_WIDTH);
      }
    }
  }

  DEVICE Chunk values(int span, int part) const {
    const u32* words = codes[span].words + part * 4 / B::A_PANELS;
    int block = (NARROW_BLOCKS ? part * PART_COLS : span * SPAN_COLS) / B::BLOCK_WIDTH;
    auto factors = Decoder::template factors_of<1>(blocks[NARROW_BLOCKS ? span : 0], block);
    return Decoder::template decode_eight<NARROW_BLOCKS>(words, factors);
  }

  DEVICE float inner_scale(int span) const {
    return decode(blocks[0].scales, span * SPAN_COLS / B::BLOCK_WIDTH);
  }
};

// Where a lane finds one of its rows.
template <class B, RowEnd ROW_END>
struct StreamedRow {
  using Step = StreamedStep<B>;
  static constexpr bool INNER_SCALES = Step::INNER_SCALES;
  static constexpr float GAIN = Step::GAIN;

  const u8* first_chunk;
  B::ScaleRow scales;

  DEVICE StreamedRow(const B& b, int own_batch, int row)
      : first_chunk(pinned(b.data + b.strides.offset(own_batch, row) + lane_bytes())),
        scales(b.scale_row(own_batch, row).pinned()) {}

  static DEVICE int lane_bytes() { return threadIdx.x % SPAN_CHUNKS * CHUNK_BYTES; }

  DEVICE void prefetch(u32 step) const {
    if (lane_bytes() == 0) ::prefetch(first_chunk + step * STEP_BYTES);
  }

  // Starts loading a step.
  DEVICE void load(Step& to, const B& b, u32 step) const {
    UNROLL
    for (int span = 0; span < STEP_SPANS; span++) {
      u32 byte = step * STEP_BYTES + span * SPAN_BYTES;
      to.codes[span] = stream_chunk<ROW_END>(first_chunk + step * STEP_BYTES + span * SPAN_BYTES,
                                             b.row_bytes - (byte + lane_bytes()),
                                             [](const u8* chunk) { return read_once(chunk); });
    }
    to.load_scales(b, scales, step);
  }
};
