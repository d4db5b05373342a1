// Tells Hopper's warps their tiles. Where counts decide those, one warp goes through the counts, a few tiles
// ahead of the others, and leaves each tile in a ring. So the multipliers spend no time or registers on it.
#pragma once
#include "matmul/pipeline.cuh"
#include "matmul/schedule.cuh"

struct Dealt {
  static constexpr int STAGES = 4;

  Vector<4> tiles[STAGES];
  RingBarriers<STAGES> barriers;

  DEVICE void init() { barriers.init(1, 32 * (MULTIPLIERS + SCALE_FETCHERS)); }
};

template <class Schedule>
struct Dealer {
  static constexpr int NO_BATCH = -1;  // of the last entry, which has the rows that the tiles covered

  const Schedule& schedule;
  Ring<Vector<4>, Dealt::STAGES> ring;

  DEVICE Dealer(const Schedule& schedule, Dealt& dealt)
      : schedule(schedule), ring(dealt.tiles, dealt.barriers) {}

  // One whole warp calls this. Its elected lane calls `f(tile)` for each, and then `last()`. All its lanes
  // call `found(tile)` for one that counts decided.
  DEVICE void deal(auto found, auto f, auto last) {
    if constexpr (Schedule::COUNTED) {
      Rows covered = schedule.each_tile([&](Tile tile) {
        found(tile);
        if (is_elected()) publish(tile), f(tile);
        __syncwarp();
      });
      if (is_elected()) publish({NO_BATCH, int(covered.first), 0, int(covered.end)}), last();
    } else if (is_elected()) {
      schedule.each_tile(f), last();
    }
  }

  // For the other warps, as the schedule's own.
  DEVICE Rows each_tile(auto f) {
    if constexpr (Schedule::COUNTED) {
      Tile tile = next();
      for (; tile.batch != NO_BATCH; tile = next()) f(tile);
      return {u32(tile.row), u32(tile.end)};
    } else {
      return schedule.each_tile(f);
    }
  }

  DEVICE Tile next() {
    Vector<4> entry = read_shared(&ring.await_full());
    // Told that lanes agree, the compiler keeps the tile and the loops over it out of the vector registers.
    auto word = [&](int i) { return int(__shfl_sync(~0u, entry.words[i], 0)); };
    Tile tile = {word(0), word(1), word(2), word(3)};
    ring.leave_by_lanes(ring.empty());
    return tile;
  }

  DEVICE void publish(Tile tile) {
    write_shared(&ring.await_empty(), {u32(tile.batch), u32(tile.row), u32(tile.col), u32(tile.end)});
    ring.leave_by_lanes(ring.full());
  }
};
