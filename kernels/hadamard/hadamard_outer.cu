// The first level alone, from global memory to global memory, for a block too wide for shared memory.
//
// Layout: the source's padded rows lie end to end (rows.cuh), and so do those of y, which is float32. A
// block's threads may span several CTAs. hadamard_rows.cu then transforms the smaller blocks in y.
#include "hadamard/rows.cuh"
#include "hadamard/transform.cuh"

template <class Config>
struct HadamardOuter {
  using Transform = ::Transform<typename Config::Transform>;
  using Level = Transform::First;
  static constexpr int UNIT = Transform::UNIT, THREADS = Transform::THREADS;  // of a block

  Source<typename Config::Source> source;
  Transform transform;
  float* y;

  DEVICE void run() const {
    u64 index = u64(blockIdx.x) * Config::THREADS + threadIdx.x;
    i64 origin = index / THREADS * UNIT;
    u32 thread = index % THREADS;
    await_previous_kernel();
    if (origin >= source.rows.positions) return;

    auto reader = [&](u32 start, bool inside) { return source.reader(origin + start, inside); };
    Line<float> block = {y + origin, 1, UNIT};
    if constexpr (Level::MMA) {
      Level::run(thread / 32, UNIT, reader, transform.table, [&](u32 position, const float* results) {
        store<Access::Aligned, 1>(block, position, encode<float, Level::RESULTS>(results));
      });
    } else {
      u32 start = Level::start(thread);
      typename Level::Values v;
      auto raw = Level::template load<UNIT>(reader(start, true));
      auto flips = Level::template flips<Signs::Before>(transform.table, thread);
      Level::transform(raw, flips, v);
      UNROLL
      for (int i = 0; i < Level::VALUES; i += Level::RUN) {
        store<Access::Aligned, 1>(block, start + Level::offset(i), encode<float, Level::RUN>(v + i));
      }
    }
  }
};
