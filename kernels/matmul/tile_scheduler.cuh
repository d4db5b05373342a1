// Gives the warps of Hopper's kernel their tiles.
//
// Without counts, each warp works its tiles out from the schedule. With counts, the TMA warp alone goes
// through them, and passes each tile to the other warps in a queue. It runs a few tiles ahead, so the
// consumers spend no time or registers on the counts.
#pragma once
#include "matmul/warp_roles.cuh"
#include "mma/pipeline.cuh"

// The queue, in shared memory.
struct TileQueue {
  static constexpr int STAGES = 4;

  Vector<4> tiles[STAGES];
  PipelineBarriers<STAGES> barriers;

  DEVICE void init() { barriers.init(1, CONSUMER_THREADS + SCALE_THREADS); }
};

template <class Schedule>
struct TileScheduler {
  // The queue's last entry has this batch. Its `row` and `end_row` are the rows that the grid's tiles cover.
  static constexpr int NO_MORE_TILES = -1;

  const Schedule& schedule;
  Pipeline<Vector<4>, TileQueue::STAGES> queue;

  DEVICE TileScheduler(const Schedule& schedule, TileQueue& shared)
      : schedule(schedule), queue(shared.tiles, shared.barriers) {}

  // The whole TMA warp calls this. Its elected lane calls `load(tile)` for each tile, and at last `finish()`.
  // With counts, all its lanes first call `prefetch(tile)`.
  DEVICE void produce_tiles(auto prefetch, auto load, auto finish) {
    if constexpr (Schedule::HAS_COUNTS) {
      RowRange covered = schedule.each_tile([&](Tile tile) {
        prefetch(tile);
        if (is_elected()) {
          push(tile);
          load(tile);
        }
        __syncwarp();
      });
      if (is_elected()) {
        push({NO_MORE_TILES, int(covered.first), 0, int(covered.end)});
        finish();
      }
    } else if (is_elected()) {
      schedule.each_tile(load);
      finish();
    }
  }

  // Every other warp calls this. It does what the schedule's own `each_tile` does.
  DEVICE RowRange each_tile(auto work) {
    if constexpr (Schedule::HAS_COUNTS) {
      Tile tile = pop();
      while (tile.batch != NO_MORE_TILES) {
        work(tile);
        tile = pop();
      }
      return {u32(tile.row), u32(tile.end_row)};
    } else {
      return schedule.each_tile(work);
    }
  }

  DEVICE void push(Tile tile) {
    Vector<4>& entry = queue.await_empty();
    write_shared(&entry, {u32(tile.batch), u32(tile.row), u32(tile.col), u32(tile.end_row)});
    queue.commit();
  }

  DEVICE Tile pop() {
    Vector<4> entry = read_shared(&queue.await_full());
    // The shuffle tells the compiler that the lanes agree. It then keeps the tile, and the loops that depend
    // on it, in uniform registers.
    auto word = [&](int i) { return int(__shfl_sync(~0u, entry.words[i], 0)); };
    Tile tile = {word(0), word(1), word(2), word(3)};
    queue.release();
    return tile;
  }
};
