"""Plans kernels/matmul/few_rows.cu, the product that streams b through registers.

A grid does best if its warps just fill the GPU, with the same work for every multiprocessor. If they fill
less, CTAs pile up on the multiprocessors that the previous kernel leaves first. If they need a little more, a
second wave leaves most multiprocessors idle. So the rule counts a multiprocessor's fragments of b, and
then gives each as many warps along K as the registers and shared memory have room for.
"""

from typing import Any, NamedTuple

from ..._formats.dtypes import BFLOAT16
from ..._formats.schemes import Scheme, element_of
from ..._integers import align, ceil_div
from ..._launch import REGISTER_FILE, WARP, Gpu, Plan, reads
from ..._launch.entry import fast_divmod
from ..._launch.views import View
from ..._spec import VECTOR_BYTES, Spec
from . import hopper
from .arguments import STEP_BYTES, Product, has_mma, suits_mma
from .fusion import Fusion

_OCTET = 8  # an MMA takes so many rows of a
_FRAGMENT_ROWS = 16  # and so many of b
_MOST_ROWS = 2 * _OCTET
_MOST_EXPERTS = 512  # a lane holds a 32nd of the group sizes in registers

_MOST_CTAS = 16  # every GPU's multiprocessors can hold so many
_HEADER_BYTES = 768  # of shared memory, for what comes before the teams' rows
_SHARE_OF_SHARED = 0.66  # the rest of it is the L1 cache, which holds the loads that are in flight

# For warps that work alone. A CTA with fewer is too slow, so a grid takes several waves instead.
_LEAST_K_WARPS_IN_ONE_WAVE, _LEAST_K_WARPS_IN_WAVES, _MOST_K_WARPS = 5, 4, 16
_MOST_EXPERT_K_WARPS = 8  # an expert's CTAs load nothing until they have found it, so more must overlap
_MOST_TEAMS = 15  # each has a numbered barrier
_USUAL_TEAM, _LARGEST_TEAM = 4, 5  # in warps. The larger is for a CTA that fills a multiprocessor
_TEAMS_IN_WAVES = 2  # in a CTA, where they need several waves
_LEAST_FILL = 0.6  # of a multiprocessor's room for warps


class Pipeline(NamedTuple):
    """What one warp holds."""

    rows: int  # of a
    stages: int  # steps in flight
    registers: int  # that a thread needs for those

    def team_row_bytes(self, product: Product) -> int:
        """A team has so much shared memory for each row of a."""
        return self.stages * product.a_panels * STEP_BYTES

    def resident_warps(self, gpu: Gpu, product: Product, team: int) -> int:
        """Count the warps that a multiprocessor has room for."""
        registers = self.registers + gpu.more_registers
        by_registers = REGISTER_FILE // (WARP * registers) // 4 * 4  # each scheduler has a quarter
        teams = int(_SHARE_OF_SHARED * gpu.shared_bytes) // (self.rows * self.team_row_bytes(product))
        return min(by_registers, teams * team)


# A warp that works alone waits for no other, so one stage is enough.
_ALONE = Pipeline(_OCTET, stages=1, registers=64)
_IN_TEAMS = Pipeline(_OCTET, stages=2, registers=96)
_TWO_OCTETS_IN_TEAMS = Pipeline(2 * _OCTET, stages=2, registers=128)


class WarpLayout(NamedTuple):
    """How the CTAs divide a product, and their warps a tile."""

    pipeline: Pipeline
    cols: int  # of the result, in a tile
    k_warps: int

    @property
    def n_warps(self) -> int:
        return ceil_div(self.cols, _FRAGMENT_ROWS)

    @property
    def warps(self) -> int:
        return self.n_warps * self.k_warps

    def shared_bytes(self, product: Product, rows: int) -> int:
        """The size of the kernel's `Shared`, with only so many rows of a."""
        partial_sums = align(4 * self.n_warps * _FRAGMENT_ROWS, STEP_BYTES)
        return _HEADER_BYTES + rows * self.k_warps * max(self.pipeline.team_row_bytes(product), partial_sums)


def takes(gpu: Gpu, product: Product) -> bool:
    """Whether the tensor cores take the product's type, and it has few enough rows for this to be fastest."""
    dtype, rows = product.a.view.dtype, product.a.rows
    if product.is_empty or product.ranges or not suits_mma(gpu, dtype):
        return False
    hopper_takes_it = hopper.takes(gpu, product)
    if product.grouped:
        # Every row has CTAs, and those of all but a group's first are wasted.
        most_rows_per_expert = 0.5 if hopper_takes_it else 2
        return product.batches <= _MOST_EXPERTS and rows <= most_rows_per_expert * product.batches
    if hopper_takes_it and rows > _OCTET:
        # Hopper's kernel is a few percent faster on wide layers, but a chain of products that has both
        # kernels is much slower than one with either. So it gets only those that would take several waves.
        resident = _TWO_OCTETS_IN_TEAMS.resident_warps(gpu, product, _USUAL_TEAM)
        return rows <= _MOST_ROWS and _fragments_per_multiprocessor(gpu, product) <= resident
    return rows <= _MOST_ROWS


def fuses(fusion: Fusion) -> bool:
    """This kernel takes any gate and residual, and a norm that it `normalizes`."""
    return True


def normalizes(gpu: Gpu, a: Spec, weight: View, b: Scheme | None) -> bool:
    """Whether the kernel can apply a norm to a plain a. A warp must stage a step of all its rows at once."""
    if not (a.size and a.dtype == weight.dtype == BFLOAT16 and has_mma(gpu, BFLOAT16)):
        return False
    rows = a.shape[-2]
    step_bytes = STEP_BYTES * (2 * element_of(b).per_byte if b else 1)
    return weight.is_aligned(VECTOR_BYTES // BFLOAT16.itemsize) and rows * step_bytes <= WARP * VECTOR_BYTES


def launch(plan: Plan, product: Product) -> None:
    """Add the kernel's launch to the plan."""
    gpu, counts, dtype = plan.gpu, product.counts, product.a.view.dtype
    layout, fusion = choose_layout(gpu, product), product.fusion
    if fusion.gate:  # a tile holds each gate with its up
        layout = layout._replace(cols=align(layout.cols, 2))
    pipeline = layout.pipeline
    tiles_across = ceil_div(product.b.rows, layout.cols)
    # Hopper's mma.sync widens FP8 to float16 itself, and takes more instructions for that than the kernel.
    widens_anyway = gpu.arch == 90 and dtype.itemsize == 1 and dtype.kind != "i"

    config = {
        "STAGES": pipeline.stages,
        "CONSTANT_B": product.constant_b and not counts,
        "NATIVE_MMA": has_mma(gpu, dtype) and not widens_anyway,
        "ROW_END": product.row_end,
        "ONE_BATCH": product.batches == 1 and not product.grouped,
        "GROUPED": product.grouped,
        "LANE_BATCHES": ceil_div(product.batches, WARP) if product.grouped else 0,
        "SHARED_BYTES": layout.shared_bytes(product, pipeline.rows),
    }
    arguments: dict[str, Any] = {
        "a": product.a_part(pipeline.rows),
        "b": product.b_part(layout.n_warps * _FRAGMENT_ROWS),
        "norm": fusion.norm.part() if fusion.norm else None,
        "mask": counts.as_mask() if counts else None,
        "batches": product.batches,
        "steps": product.steps,
        "tiles_across": fast_divmod(tiles_across),
        "tile_cols": layout.cols,
    }
    if counts and counts.first_row:
        arguments["first_row"] = reads(counts.first_row.slot)
    product.launch(
        plan,
        "few_rows",
        config,
        arguments,
        ctas=tiles_across * (product.a.rows if product.grouped else product.batches),
        threads=WARP * layout.warps,
        shared_bytes=layout.shared_bytes(product, min(product.a.rows, pipeline.rows)),
        min_ctas=min(pipeline.resident_warps(gpu, product, layout.n_warps) // layout.warps, _MOST_CTAS),
        arch_specific=gpu.arch == 90,  # which lets XLA's back end make all its shared memory static
    )


def choose_layout(gpu: Gpu, product: Product) -> WarpLayout:
    """Have warps share their rows of a, once those have more bytes in a step than a fragment of b has."""
    rows = product.a.rows
    if product.grouped:
        return _in_waves(gpu, product, _MOST_EXPERT_K_WARPS)
    if rows > _OCTET:
        return _in_teams(gpu, product, _TWO_OCTETS_IN_TEAMS)
    if rows * product.a_panels > _FRAGMENT_ROWS:
        return _in_teams(gpu, product, _IN_TEAMS)

    fragments = _fragments_per_multiprocessor(gpu, product)
    k_warps = _ALONE.resident_warps(gpu, product, team=1) // fragments
    if k_warps < _LEAST_K_WARPS_IN_ONE_WAVE:
        return _in_waves(gpu, product, _MOST_K_WARPS)
    if product.steps < k_warps:  # the GPU will not be full, so more CTAs would only add work
        return WarpLayout(_ALONE, _FRAGMENT_ROWS, min(product.steps, _MOST_K_WARPS))
    cols = _even_cols(gpu, product, team=1, ctas_per_multiprocessor=fragments)
    return WarpLayout(_ALONE, cols, min(k_warps, _MOST_K_WARPS))


def _in_waves(gpu: Gpu, product: Product, most_k_warps: int) -> WarpLayout:
    """Short waves even out best, so a warp takes about two steps."""
    resident = _ALONE.resident_warps(gpu, product, team=1)
    wanted = min(max(ceil_div(product.steps, 2), _LEAST_K_WARPS_IN_WAVES), most_k_warps, resident)
    resident_ctas = resident // wanted
    k_warps = resident // resident_ctas  # the CTAs share out the warps that would be left over
    return WarpLayout(_ALONE, _FRAGMENT_ROWS, min(k_warps, _MOST_K_WARPS, product.steps))


def _in_teams(gpu: Gpu, product: Product, pipeline: Pipeline) -> WarpLayout:
    fragments = _fragments_per_multiprocessor(gpu, product)
    # A multiprocessor's CTAs usually run together. But if its fragments are a few too many for two warps
    # each, one each would leave nearly half the room empty. CTAs that each fill it then take turns.
    fill = fragments / pipeline.resident_warps(gpu, product, _USUAL_TEAM)
    in_turn = fragments <= _LARGEST_TEAM or 0.5 < fill < _LEAST_FILL
    ctas = ceil_div(fragments, _LARGEST_TEAM if in_turn else _USUAL_TEAM)  # for each multiprocessor
    cols = _even_cols(gpu, product, ceil_div(fragments, ctas), ctas)
    team = ceil_div(cols, _FRAGMENT_ROWS)
    resident_teams = pipeline.resident_warps(gpu, product, team) // team
    if in_turn:
        k_warps = resident_teams
    elif ctas <= resident_teams:
        k_warps = resident_teams // ctas
    else:
        k_warps = min(_TEAMS_IN_WAVES, resident_teams)
    return WarpLayout(pipeline, cols, min(k_warps, _MOST_TEAMS if team > 1 else _MOST_K_WARPS, product.steps))


def _fragments_per_multiprocessor(gpu: Gpu, product: Product) -> int:
    return ceil_div(product.batches * ceil_div(product.b.rows, _FRAGMENT_ROWS), gpu.multiprocessors)


def _even_cols(gpu: Gpu, product: Product, team: int, ctas_per_multiprocessor: int) -> int:
    """Choose the width of tile that gives every multiprocessor the same number of CTAs."""
    if team * ctas_per_multiprocessor == 1:  # the GPU has more multiprocessors than b has fragments
        return _FRAGMENT_ROWS
    tiles_across = max(ctas_per_multiprocessor * gpu.multiprocessors // product.batches, 1)
    return min(ceil_div(product.b.rows, tiles_across), team * _FRAGMENT_ROWS)
