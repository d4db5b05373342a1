"""Estimates the time of Hopper's kernel. benchmarks/fit_tiles.py fits the constants to a GPU's times."""

from typing import NamedTuple

LHS_ROWS = 128  # of the MMA's lhs, in every tile


class Work(NamedTuple):
    """What a product asks of the GPU, once it is divided into tiles."""

    rhs_rows: int  # of the MMA's rhs, in a tile
    decoded_panels: int  # how many panels of a meet a step of decoded weights; 0 if nothing is decoded
    splits: int  # of K
    multicasts: bool
    waves: int  # how many tiles each multiprocessor takes in turn
    steps: int  # that a CTA takes in each tile
    wave_efficiency: float  # the share of the multiprocessors that the average wave keeps busy
    loaded_share: float  # of a tile's rows, which the CTA loads itself and does not get by multicast
    dram_bytes: float  # of the operands, read once each
    delays_next_kernel: bool  # the grid fills over half the GPU, so the next one cannot start beside it


class CostModel(NamedTuple):
    """A GPU's constants. Times are in microseconds, and "per row" means for each of a tile's rhs rows."""

    load_per_row: float  # to load one step of a row from L2. Here the lhs's rows count too
    mma_per_row: float  # the tensor cores' time for one step
    decode_per_panel: float  # to decode the weights that meet one panel of a
    decode_per_row: float  # what each row of that panel adds
    decoded_mma_per_row: float  # the tensor cores' time for that panel
    l2_contention: float  # a step is longer by this share when every multiprocessor loads all its own rows
    store_per_row: float  # a tile's epilogue and stores
    split_wave_launch: float  # with split-K, each wave after the first must start new CTAs
    reduction_latency: float  # to add up split-K's accumulators, however few
    reduction_per_row: float  # what each row of each split adds to that
    multicast_setup: float  # for the CTAs of a cluster to wait for one another
    next_kernel_delay: float  # what the next kernel loses if it cannot start early
    dram_bytes_per_microsecond: float
    overlap_exponent: float  # at 1 the times of the mainloop and DRAM add up, and at infinity one hides

    def microseconds(self, work: Work) -> float:
        """Estimate the kernel's time, leaving out what all ways to divide a product have in common."""
        store = self.store_per_row * work.rhs_rows
        between_waves = store
        reduction = 0.0
        if work.splits > 1:
            between_waves += self.split_wave_launch
            reduction = self.reduction_latency + self.reduction_per_row * work.rhs_rows * work.splits

        mainloop = work.waves * work.steps * self._step_microseconds(work) + (work.waves - 1) * between_waves
        dram = work.dram_bytes / self.dram_bytes_per_microsecond
        # The two overlap, though not perfectly.
        exponent = self.overlap_exponent
        overlapped: float = (mainloop**exponent + dram**exponent) ** (1 / exponent)

        delay = self.next_kernel_delay if work.delays_next_kernel else 0
        setup = self.multicast_setup if work.multicasts else 0
        return delay + overlapped + reduction + store + setup

    def _step_microseconds(self, work: Work) -> float:
        """A step waits for its panels to be loaded or decoded, or else for the tensor cores."""
        if work.decoded_panels:
            decode = self.decode_per_panel + self.decode_per_row * work.rhs_rows
            mma = self.decoded_mma_per_row * work.rhs_rows
            alone = work.decoded_panels * max(decode, mma)
        else:
            load = self.load_per_row * (LHS_ROWS + work.rhs_rows)
            mma = self.mma_per_row * work.rhs_rows
            alone = max(load, mma)
        return alone * (1 + self.l2_contention * work.wave_efficiency * work.loaded_share)


# These were fitted to 23 layers at 3 to 3000 rows, where the model chooses within 3% of the best.
H100 = CostModel(
    load_per_row=0.0016,
    mma_per_row=0.0025,
    decode_per_panel=0.157,
    decode_per_row=0.001,
    decoded_mma_per_row=0.002,
    l2_contention=0.17,
    store_per_row=0.0137,
    split_wave_launch=3.2,
    reduction_latency=0.73,
    reduction_per_row=0.0046,
    multicast_setup=0.2,
    next_kernel_delay=0.8,
    dram_bytes_per_microsecond=3e6,
    overlap_exponent=5,
)
