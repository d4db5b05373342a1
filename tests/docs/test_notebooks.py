"""The notebooks run, and their results bear out their prose.

After an edit, renew the outputs with `jupyter execute --inplace notebooks/NAME.ipynb`.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from ..models.makers import tensors_of, write_model
from ..support.properties import THOROUGH
from ..support.targets import need_model, need_solver_for_any_gpu, unavailable

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
# Each is evaluated after the notebook's last cell.
CLAIMS = {
    "tour": [
        "table[1].scheme == 'int8' and table[1].relative_error < 0.3 * table[0].relative_error",
        "spread[1].relative_error < spread[2].relative_error < spread[0].relative_error",
        "curves['fp8'][13] < 1.1 * curves['fp8'][0]",
        "curves['int8'][0] < 0.3 * curves['fp8'][0] and curves['int8'][4] > curves['fp8'][4]",
        "min(curves['nvfp4'][6], curves['mxfp4'][6]) > 0.95",
        "(cuquant.dequantize(loaded) == cuquant.dequantize(q)).all()",
    ],
    "why_rotate": [
        "change < 1e-5",
        "errors['mxfp4'][-1] < errors['mxfp4'][0] and errors['nvfp4'][1] > errors['nvfp4'][0]",
        "(ratios[:, :3] < 1).all() and ratios[:, 0].min() < 0.1",
        "(ratios[:, 3] > 1).all()",
        "ratios[:, 4].min() < 0.8 and ratios[:, 4].max() > 1",
        "(ratios[:, 5] > 1).sum() == 7",
    ],
    "calibration": ["all(kl[name, 'calibrated'] < 0.7 * kl[name, 'nearest'] for name in ('int4', 'nvfp4'))"],
    "training": ["final['bfloat16'] < 2.2", "abs(final['fp8'] / final['bfloat16'] - 1) < 0.01"],
    "jax_pipeline": [
        "errors['correlated'][-1] < 0.8 * errors['correlated'][0]",
        "errors['independent'][-1] > 0.99 * errors['independent'][0]",
        "list(found.values()) == [('', True)] * 2 + [('all-reduce', True)] * 2",
    ],
}
# Unless the profile is thorough. Each recipe trains for seconds, and a second layer only repeats the first.
# A real model takes minutes to calibrate, so a tiny random one stands in.
SHORTCUTS = {
    "training": {"list(cuquant.jax.RECIPES)": "['fp8']", "range(LAYERS)": "range(1)"},
    "calibration": {SMALL_MODEL: "tiny", "PASSAGES = 120": "PASSAGES = 12"},
}
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(path):
    return [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]


@each_notebook
def test_it_runs_and_its_claims_hold(path, tmp_path):
    for package in "matplotlib", "safetensors", "huggingface_hub":
        if not find_spec(package):
            unavailable(f"{package} is not installed")
    if path.stem == "why_rotate":
        need_model("distilbert/distilgpt2")
    if path.stem == "calibration":
        need_solver_for_any_gpu()
        write_model(tmp_path / "tiny", tensors_of("llama", max_position_embeddings=512))
    # As a script, which needs no Jupyter. It draws the figures, since a bad one may fail only then.
    lines = ["".join(cell["source"]) for cell in code_cells(path)]
    if not THOROUGH:
        for full, short in SHORTCUTS.get(path.stem, {}).items():
            assert sum(line.count(full) for line in lines) == 1
            lines = [line.replace(full, short) for line in lines]
    lines += ["for number in plt.get_fignums(): plt.figure(number).canvas.draw()"]
    lines += [f"assert {claim}" for claim in CLAIMS[path.stem]]
    (script := tmp_path / f"{path.stem}.py").write_text("\n".join(lines), encoding="utf-8")
    # Other tests share the cores, and idle threads spin. XLA has one for each device, or else NPROC.
    environment = os.environ | {"MPLBACKEND": "agg", "OMP_NUM_THREADS": "1", "NPROC": "1"}
    del environment["JAX_NUM_CPU_DEVICES"]
    child = subprocess.run(
        [sys.executable, script], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stdout + child.stderr


@each_notebook
def test_it_is_small_and_holds_the_outputs_of_one_clean_run(path):
    cells = code_cells(path)
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not [output for output in outputs if "ename" in output or output.get("name") == "stderr"]
    assert path.stat().st_size < 250_000
