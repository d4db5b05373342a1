// Multiplies codes by their scales. Packs are sized for the output, which is most of the traffic.
#include "blocks.cuh"

using In = Tiled<CODES_TYPE, CODES_ACCESS, CODES_TRANSPOSED>;
using Out = Tiled<Y_TYPE, Y_ACCESS, Y_TRANSPOSED>;

struct Args {
  Shape shape;
  Grid grid;
  Strides codes, scales, y;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    dequantize(const In::Element* codes, const float* scales, Out::Element* y, Args args) {
  Place at = thread_place(args.grid[team_index()]);
  await_previous_kernel();

  PerBlock<float> scale[THREAD_PACKS];
  UNROLL
  for (int p = 0; p < THREAD_PACKS; p++) {
    each_block([&](int r, int i) {
      Block block(at, r, p * PACK_STRIDE + i);
      scale[p](r, i) = block.exists(args.shape) ? read<float>(scales + block.offset(args.scales)) : 0;
    });
  }
  auto fragment = In::load(codes, args.codes, args.shape, at);

  auto scaled = [&](float code, int r, int p, int i) {
    return saturate<Out::Element>(multiply(code, scale[p](r, i)));
  };
  Out::store(y, args.y, args.shape, at, convert<Out::Element>(fragment, scaled));
}
