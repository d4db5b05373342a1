// Fills the last wave of a grid: its tiles' steps are laid end to end, and each of its CTAs takes an equal
// share.
//
// The first `whole_tiles` CTAs have a tile each. The other tiles form gangs, whose members lie above one
// another. A gang is divided as one tile would be, and each share has a CTA for each member. Those read the
// same steps of b at the same time, and so find them in the L2 cache.
//
// A share meets one or two gangs. For its piece of each, a CTA leaves partial sums in that member's slot
// share + gang, which no other piece has. add_pieces.cu then adds up each tile's.
#pragma once
#include "matmul/schedule.cuh"

struct Piece {
  Tile tile;
  StepRange steps;
  int slot;  // or -1, if it has all the tile's steps
};

struct StreamK {
  u32 whole_tiles;
  u32 log2_gang;      // of how many tiles it has
  u32 divided_steps;  // of all the gangs together
  u32 share_steps;    // no more than a tile has
  u32 member_slots;   // that serve one tile of each gang

  DEVICE u32 member_of(u32 index) const { return index & ((1 << log2_gang) - 1); }

  DEVICE void each_piece(const auto& schedule, auto work) const {
    bool is_whole = blockIdx.x < whole_tiles;
    u32 share = (blockIdx.x - whole_tiles) >> log2_gang, member = member_of(blockIdx.x - whole_tiles);
    u32 step = is_whole ? 0 : share * share_steps;
    u32 end = is_whole ? schedule.steps : smaller(step + share_steps, divided_steps);
    u32 first_tile = is_whole ? blockIdx.x : whole_tiles + member, first_slot = member * member_slots + share;
    ROLLED
    do {
      u32 number = step / schedule.steps, start = number * schedule.steps;  // of the gang
      u32 piece_end = smaller(end, start + schedule.steps);
      work(Piece{schedule.tile_of(first_tile + (number << log2_gang)),
                 {int(step - start), int(piece_end - start)},
                 is_whole ? -1 : int(first_slot + number)});
      step = piece_end;
    } while (step < end);
  }

  // The slots of a tile, which is counted from the first that is divided.
  DEVICE RowRange slots_of(u32 tile, u32 tile_steps) const {
    u32 number = tile >> log2_gang, first_slot = member_of(tile) * member_slots + number;
    u32 first_share = number * tile_steps / share_steps;
    u32 last_share = ((number + 1) * tile_steps - 1) / share_steps;
    return {first_slot + first_share, first_slot + last_share + 1};
  }
};
