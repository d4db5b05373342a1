// Fills the last wave of a grid: its tiles' steps are laid end to end, and each of its CTAs takes an equal
// share.
//
// The first `whole_tiles` CTAs have a tile each. A later one has a piece of each tile that its share meets,
// which is one or two. For a piece it leaves partial sums in the slot share + tile, counted from the first
// that is divided. No other piece has that slot. add_pieces.cu then adds up each tile's.
#pragma once
#include "matmul/schedule.cuh"

struct Piece {
  Tile tile;
  StepRange steps;
  int slot;  // or -1, if it has all the tile's steps
};

struct StreamK {
  u32 whole_tiles;
  u32 divided_steps;  // of all the other tiles together
  u32 share_steps;    // no more than a tile has

  DEVICE void each_piece(const auto& schedule, auto work) const {
    bool is_whole = blockIdx.x < whole_tiles;
    u32 share = blockIdx.x - whole_tiles;
    u32 step = is_whole ? 0 : share * share_steps;
    u32 end = is_whole ? schedule.steps : smaller(step + share_steps, divided_steps);
    ROLLED
    do {
      u32 tile = step / schedule.steps, tile_start = tile * schedule.steps;
      u32 piece_end = smaller(end, tile_start + schedule.steps);
      work(Piece{schedule.tile_of(is_whole ? blockIdx.x : whole_tiles + tile),
                 {int(step - tile_start), int(piece_end - tile_start)},
                 is_whole ? -1 : int(share + tile)});
      step = piece_end;
    } while (step < end);
  }

  // The slots of a tile, which is counted from the first that is divided.
  DEVICE RowRange slots_of(u32 tile, u32 tile_steps) const {
    return {tile * tile_steps / share_steps + tile, ((tile + 1) * tile_steps - 1) / share_steps + tile + 1};
  }
};
