"""Writes the tables in docs/reference/speed.md, and its chart, from results.json. It needs no GPU."""

import re
from decimal import Decimal
from pathlib import Path

from .results import load, markdown, name_of

REFERENCE = Path(__file__).parent.parent / "docs" / "reference"
BEGIN, END = "<!-- begin: python -m benchmarks.page -->\n", "<!-- end -->\n"
SHARES = r"Share of copy: [\w-]+"
CHARTED = [
    *("FP8 1 x 128", "FP8 128 x 128", "FP8 tensor", "MXFP8", "MXFP4", "NVFP4"),
    *("Hadamard 128", "Hadamard 4096", "Hadamard 7168 (28n)", "Hadamard 32768", "rotate 11008 (order 172)"),
    *("FP8, rotation of 128", "FP8, rotation of 4096", "FP8, rotation of 7168"),
]
SLOW = [
    *("rotate 29568 (order 924)", "FP8, rotation of 11008", "NVFP4, stochastic"),
    *("RMSNorm 7168, NVFP4", "rotate in blocks of 4096, axis=0", "FP8 128 x 1, odd width"),
    *("NVFP4, stochastic, rotation of 16, axis=0", "FP8, both ways", "INT4, search"),
]
EIGHT_BITS = "fp8 x fp8_block", "int8_row x int8_row"


def products(pair, shape, *row_counts):
    return [f"{pair}, {shape}, M = {rows}" for rows in row_counts]


def generating(model, *schemes):
    return [f"{model}, {scheme}, batch 1, tokens/s" for scheme in schemes]


# For each heading: a pattern for its tables' titles, and the first cells of the rows to show.
HEADLINES = {
    "Models in CuPy": (
        "Models in CuPy.*",
        [
            *generating("Llama-3-8B", "bfloat16", "fp8_block", "int4"),
            *generating("gpt-oss-20b", "mxfp4"),
            *generating("Qwen3-30B-A3B", "int4"),
            *generating("SmolLM2-135M", "bfloat16", "int4"),
            *(f"Llama-3-8B, {scheme}, prefill of 4096, tokens/s" for scheme in ("bfloat16", "fp8_block")),
        ],
    ),
    "A model with long caches": (
        "Models in CuPy.*",
        ["Llama-3-8B, fp8_block, fp8_row cache, batch 16 with 4096 keys, ms a step"],
    ),
    "Models in JAX": ("Models in JAX.*", generating("Llama-3-8B", "fp8_block", "int4")),
    "A model's first token": (
        "A model's first token.*",
        [f"SmolLM2-135M, {scheme}, first token, s" for scheme in ("bfloat16", "int4")],
    ),
    "Attention while decoding": (
        "Attention, decoding",
        ["bfloat16, cuDNN", "bfloat16", "fp8_row", "int8_row", "nvfp4", "int4, rotated", "uint4, rotated"],
    ),
    "Attention for a prompt": (
        "Attention, prompts",
        ["bfloat16, cuDNN", "bfloat16", "fp8_row", "int4, rotated"],
    ),
    "Products": (
        "Products (of|that) .*",
        [
            *products("fp8 x fp8_block", "A", 16, 4096),
            *products("fp8 x fp8_block", "B", 1, 16, 64, 256, 4096),
            *products("fp8_row x fp8_row", "B", 16, 4096),
            *products("int8_row x int8_row", "B", 16, 4096),
            *products("fp8 x fp8", "B", 4096),
            *products("bfloat16 x int4", "A", 16),
            *products("bfloat16 x int4", "B", 16, 64, 256, 4096),
            *products("bfloat16 x mxfp4", "B", 16),
            *products("bfloat16 x nvfp4", "B", 16),
            *products("bfloat16 x fp8_block", "B", 16),
        ],
    ),
    "Products of few rows": (
        "Few rows",
        [
            *(f"bfloat16 x frozen int4, M = {rows}" for rows in (1, 8, 16, 32)),
            "bfloat16 x int4, M = 1",
            *(f"bfloat16 x frozen {w}, M = 1" for w in ("uint4", "mxfp4", "nvfp4", "fp8_block")),
            *(f"fp8 x frozen fp8_block, M = {rows}" for rows in (1, 8, 16)),
            "bfloat16 x bfloat16, M = 1",
        ],
    ),
    "A layer's chain of products": (
        "A layer's chain.*",
        [
            "bfloat16 x frozen int4",
            "fp8 x frozen fp8_block",
            "bfloat16 x frozen fp8_block",
            "bfloat16 x bfloat16",
        ],
    ),
    "Products compiled for older GPUs": (
        "Products compiled for older.*",
        [
            *(f"bfloat16 x {w}, for 8.9" for w in ("int4", "uint4", "mxfp4", "nvfp4", "bfloat16")),
            *(f"{pair}, for {arch}" for pair in EIGHT_BITS for arch in (8.9, 8.0)),
        ],
    ),
    "Products by cuBLAS, as on compute capability 10.x": (
        "Products by cuBLAS.*",
        [*products("bfloat16 x int4", "B", 256, 4096), *products("fp8 x fp8_block", "B", 256, 4096)],
    ),
    "A layer in JAX": ("A layer in JAX.*", ["B, M = 16", "B, M = 4096"]),
    "Experts": (
        "Experts' products",
        [
            *(f"{w}, group_sizes, {e}" for w in ("fp8_block", "bfloat16") for e in ("8 x 4096", "32 x 256")),
            *(f"fp8_block, masked_m, {e} of 4096" for e in ("32 x 16", "4 x 256", "128 x 4")),
        ],
    ),
    "Experts of 4 bits, by tokens": (
        "Experts of 4 bits.*",
        [f"gpt-oss-20b {part}, mxfp4" for part in ("gate and up", "down")]
        + [f"Qwen3-30B-A3B {part}, int4" for part in ("gate and up", "down")],
    ),
    "An expert layer in JAX": ("An expert layer.*", [f"Qwen3-30B-A3B, {n} tokens" for n in (16, 1024)]),
    "A Flax block of 16 rows": ("A Flax block.*", ["fp8_block", "int4"]),
    "Loading": ("Loading a model", ["bfloat16", "fp8_block", "uint4", "nvfp4"]),
    "Training": ("A gated MLP.*", ["bfloat16", "fp8", "fp8_tensor", "Flax's FP8", "int8", "mxfp8", "nvfp4"]),
    "Training experts": ("Experts, forward.*", ["jax.lax.ragged_dot", "fp8"]),
    "Share of copy": (SHARES, [*CHARTED, "INT4", "dequantize 1 x 128"]),
    "Norms, gates and round trips": (
        SHARES,
        [
            *(
                "RMSNorm 7168, FP8",
                "RMSNorm 7168, residual, FP8",
                "RMSNorm 7168, residual, rotation of 128, FP8",
            ),
            *("FP8, GELU", "fake_quantize FP8"),
        ],
    ),
    "Share of copy in the slow cases": (SHARES, SLOW),
    "Microseconds for M rows": ("Microseconds.*", ["FP8 1 x 128", "Hadamard 4096", "RMSNorm 7168, FP8"]),
    "Writing into a KV cache": ("Writing into.*", ["fp8", "nvfp4"]),
    "Host time of a warm call": ("Host time.*", ["CuPy's a + 1", "quantize, fp8", "hadamard_transform"]),
}


def picked(tables, titles, names):
    """Rows from the first table that has each name, with the run itself in place of its key."""
    found = {}
    for table in (table for title, table in tables.items() if re.fullmatch(titles, title)):
        here = [row | {"run": table["runs"][row["run"]]} for row in table["rows"]]
        found = {name_of(row): [r for r in here if name_of(r) == name_of(row)] for row in here} | found
    return [row for name in names for row in found[name]]


def peer_shares(row):
    """Best first."""
    return sorted(((row[f"{p}, %"], p) for p in row["run"]["peers"] if f"{p}, %" in row), reverse=True)


def cells(row, rows):
    """A column's figures get the same number of decimals, and the peers' shares give way to the best."""
    shown, peers = {}, peer_shares(row)
    for column, cell in row.items():
        if not isinstance(cell, str | dict):
            places = max(-Decimal(str(r.get(column, 0))).as_tuple().exponent for r in rows)
            cell = f"{cell:.{places}f}" + "%" * column.endswith(", %")
        shown[column.removesuffix(", %")] = cell
    best = {"best peer": f"{shown[peers[0][1]]} {peers[0][1]}"} if peers else {}
    return {column: shown[column] for column in shown if column not in ("run", *row["run"]["peers"])} | best


def page(tables):
    """The speed page as it should be. Rows cite their run if there are several."""
    chosen = {heading: picked(tables, *choice) for heading, choice in HEADLINES.items()}
    cited = [row["run"] for rows in chosen.values() for row in rows]
    runs = [run for i, run in enumerate(cited) if run not in cited[:i]]
    parts = [
        f"Run {i}: " * (len(runs) > 1)
        + f"{run['card']}, whose copy moves {run['copy, TB/s']:.2f} TB/s. "
        + f"Peers: {', '.join(run['peers']) or 'none'}.\n"
        + f"Versions: {', '.join(map(' '.join, run['versions'].items()))}."
        for i, run in enumerate(runs, 1)
    ]
    for heading, rows in chosen.items():
        notes = [{"run": runs.index(row["run"]) + 1} if len(runs) > 1 else {} for row in rows]
        blank = {column: "" for row in rows for column in cells(row, rows)}  # so that the run comes last
        lines = [blank | cells(row, rows) | note for row, note in zip(rows, notes, strict=True)]
        parts += [f"### {heading}", markdown(lines)]
    before, rest = (REFERENCE / "speed.md").read_text("utf-8").split(BEGIN)
    _, after = rest.split(END)
    return "\n".join([before + BEGIN, "\n\n".join(parts), "", END + after])


def bars(tables):
    """For each operation: its name, our share in bfloat16, the best peer's share, that peer, and the card."""
    for row in picked(tables, SHARES, CHARTED):
        yield name_of(row), row["bfloat16, %"], *max(peer_shares(row), default=(0, "")), row["run"]["card"]


def draw(tables):
    import matplotlib.pyplot as plt

    names, ours, theirs, peers, cards = zip(*bars(tables), strict=True)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7.5, 5.4), layout="constrained")
    for offset, shares, notes, label, colour in [
        (-0.2, ours, [""] * len(ours), "cuquant", "#1b7f5c"),
        (0.2, theirs, peers, "the best peer", "#b5b5b5"),
    ]:
        drawn = axes.barh([i + offset for i in range(len(names))], shares, 0.38, label=label, color=colour)
        labels = [
            f"{share:.0f}% {note}".strip() * (share > 0) for share, note in zip(shares, notes, strict=True)
        ]
        axes.bar_label(drawn, labels, padding=3, fontsize=8)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(0, 125), ylim=(len(names) - 0.4, -0.6), xticks=range(0, 101, 25))
    axes.set_xlabel(f"share of a plain copy's speed, % ({', '.join(dict.fromkeys(cards))}, bfloat16)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(REFERENCE / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    (REFERENCE / "speed.md").write_text(page(load()), "utf-8")
    draw(load())
