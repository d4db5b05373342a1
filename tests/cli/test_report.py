"""The figures of `cuquant report`, and how it behaves as a process. On a GPU, these run there."""

import io
import json
import os
import re
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import cuquant
from cuquant import _cli
from cuquant._backends.probe import why_no_gpu
from cuquant._formats.schemes import SCHEMES
from cuquant._measure import cost, sums, survey
from cuquant._measure.hardware import Device

STAND_IN = Device(np, "a stand-in GPU")  # takes the GPU's path, with NumPy's arrays


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def python(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    return subprocess.run([sys.executable, *map(str, arguments)], check=False, **options)


def without(modules, *arguments):
    block = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    return python("-c", f"{block}; from cuquant._cli import main; sys.exit(main())", *arguments)


@pytest.fixture
def report(capsys):
    def run(*arguments):
        assert _cli.main(["report", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


@pytest.fixture
def saved(tmp_path):
    def save(**tensors):
        save_file(tensors, tmp_path / "model.safetensors")
        return tmp_path / "model.safetensors"

    return save


def test_figures_worked_by_hand(report, saved):
    # Every scale is 1, so 0.25 rounds to 0 and 3.5 to 4.
    rows = {"exact": [127, 1, 2, 3], "better": [127, 0.25, 0, 0], "worse": [127, 3.5, 0, 0]}
    path = saved(**{name: np.array([row], np.float32) for name, row in rows.items()})
    (result,) = report(path, "--scheme", "int8")["results"]
    signal, noise = sum(v * v for row in rows.values() for v in row), 0.25**2 + 0.5**2
    assert result["values"] == 12
    assert result["bits_per_value"] == 8 + 32 / 4
    assert result["relative_error"] == pytest.approx((noise / signal) ** 0.5)
    assert result["snr_db"] == pytest.approx(10 * np.log10(signal / noise))
    assert [t["name"] for t in result["tensors"]] == ["worse", "better", "exact"]
    assert result["tensors"][0]["relative_error"] == pytest.approx(0.5 / np.hypot(127, 3.5))
    assert result["tensors"][2]["snr_db"] is None


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_every_scheme_by_default(report, saved, dtype, monkeypatch):
    monkeypatch.setattr(sums, "_SLAB", 50_000)  # several slabs, the last one short
    x = normal(256, 512).astype(dtype)
    results = {result["scheme"]: result for result in report(saved(w=x))["results"]}
    assert list(results) == list(SCHEMES)
    for scheme, block in {"fp8": 128, "fp8_block": 128 * 128, "fp8_row": 512, "fp8_tensor": x.size}.items():
        assert results[scheme]["bits_per_value"] == 8 + 32 / block
    for scheme, result in results.items():
        wide, back = x.astype(np.float64), cuquant.dequantize(cuquant.quantize(x, scheme), np.float32)
        assert result["relative_error"] == pytest.approx(np.linalg.norm(back - wide) / np.linalg.norm(wide))


def test_rows_of_zeros_do_not_set_a_tensors_scale(report, saved, monkeypatch):
    x = normal(64, 128) * np.float32(1e-4)
    x[:32] = 0
    arguments = saved(w=x), "--scheme", "nvfp4", "fp8_tensor"
    whole = [result["relative_error"] for result in report(*arguments)["results"]]
    monkeypatch.setattr(survey, "_SLAB", 1024)
    assert [result["relative_error"] for result in report(*arguments)["results"]] == pytest.approx(whole)


@pytest.mark.parametrize("spelling", ["--scheme int8 fp8", "--scheme int8 --scheme fp8 int8"])
def test_schemes_can_be_listed_or_repeated(report, saved, spelling):
    results = report(saved(w=normal(2, 8)), *spelling.split())["results"]
    assert [result["scheme"] for result in results] == ["int8", "fp8"]


def test_the_source_may_follow_the_schemes(report, saved):
    path = saved(w=normal(2, 8))
    assert report("--scheme", "int8", path)["source"] == str(path)


def test_options_need_no_command(capsys):
    assert _cli.main(["--json", "--scheme", "int8"]) == 0
    assert [result["hadamard"] for result in json.loads(capsys.readouterr().out)["results"]] == [False, True]


def test_the_bare_command_leads_with_which_format_to_take(capsys, monkeypatch):
    monkeypatch.setattr("cuquant._measure.dataset._TOKENS", 128)
    assert _cli.main([]) == 0
    heading, _, *rows, next_step = capsys.readouterr().out.split("\n\n")[0].splitlines()
    assert heading.startswith("Which format to take")
    assert [row.split()[-2:] for row in rows] == [
        ["fp8_block", "8.002"],
        ["nvfp4", "4.500"],
        ["int4", "4.125"],
    ]
    assert "cuquant generate" in next_step
    assert _cli.main(["--scheme", "int8"]) == 0
    assert capsys.readouterr().out.startswith("built-in")


def test_a_file_beside_the_model_is_listed(report, tmp_path):
    for name in "model", "extra":
        save_file({"w": normal(2, 8)}, tmp_path / f"{name}.safetensors")
    assert [entry["name"] for entry in report(tmp_path)["passed_over"]] == ["extra.safetensors"]


def test_unknown_scheme_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["report", "--scheme", "fp7"])
    assert "fp8_block" in capsys.readouterr().err


def test_extreme_values(report, saved):
    x = normal(4, 128)
    tensors = {"huge": x * 2.0**125, "tiny": x * 2.0**-100, "subnormal": x * 2.0**-140, "zero": x * 0}
    for result in report(saved(plain=x, **tensors))["results"]:
        errors = {tensor["name"]: tensor["relative_error"] for tensor in result["tensors"]}
        assert errors["huge"] == pytest.approx(errors["tiny"], rel=1e-14)
        assert errors["huge"] == pytest.approx(errors["plain"])
        assert 0.99 < errors["subnormal"] <= 1  # far below the smallest scale
        assert errors["zero"] == 0


def test_hadamard_helps_int8_and_not_fp8(report):
    first, second = report("--scheme", "int8", "fp8", "fp8_tensor"), report("--scheme", "int8")
    snr = {(result["scheme"], result["hadamard"]): result["snr_db"] for result in first["results"]}
    assert snr["int8", True] > snr["int8", False] + 10
    assert snr["fp8", True] < snr["fp8", False]
    assert snr["fp8_tensor", True] == pytest.approx(snr["fp8_tensor", False], abs=0.5)
    assert [result["snr_db"] for result in second["results"]] == [snr["int8", False], snr["int8", True]]


def test_a_file_is_measured_after_a_rotation_too(report, saved):
    x = normal(8, 576)
    (result,) = report(saved(w=x), "--scheme", "mxfp4")["rotated_results"]
    back = cuquant.fake_quantize(x, "mxfp4", rotation=cuquant.Rotation(seed=0))
    assert result["bits_per_value"] == 4.25
    assert result["relative_error"] == pytest.approx(np.linalg.norm(back - x) / np.linalg.norm(x), rel=1e-3)


def test_text(saved, capsys, monkeypatch):
    monkeypatch.setenv("CUQUANT_INTERPRET", "1")
    path = saved(w=np.array([[127, 3.5]], np.float32), zero=np.zeros((1, 2), np.float32), bias=normal(4))
    assert _cli.main(["report", str(path), "--scheme", "int8"]) == 0
    out, err = capsys.readouterr()
    lines = [" ".join(line.split()) for line in out.splitlines() if line]
    assert lines[:2] == [
        f"{path}: 2 tensors, 4 values",
        "Computed by the NumPy reference, because CUQUANT_INTERPRET=1 is set.",
    ]
    assert lines[3].startswith("int8 24.000 0.39% 48.1 dB ")
    assert lines[4].startswith("int8 after Hadamard 24.000 ")
    assert lines[5:7] + lines[8:] == [
        "Worst tensors:",
        "int8 0.39% 48.1 dB w",
        "Passed over 1 tensor:",
        "vector 1 bias",
    ]
    assert not err


def test_the_gpu_is_used_where_there_is_one(report, saved):
    result = report(saved(w=normal(2, 8)))
    assert result["why_no_gpu"] == why_no_gpu()
    assert ("reference" in result["device"]) == bool(why_no_gpu())


def test_a_gpu_times_the_commonest_layer(cupy, report, saved, capsys):
    path = saved(up=normal(4096, 4096), other=normal(64, 128))
    result = report(path, "--scheme", "fp8_block")
    assert result["layer_shape"] == [4096, 4096]
    for row in result["results"] + result["rotated_results"]:
        assert list(row["layer_speed_ups"]) == ["16", "4096"]
        assert all(0 < gain < np.inf for gain in row["layer_speed_ups"].values())
    assert _cli.main(["report", str(path), "--scheme", "fp8_block"]) == 0
    assert re.search(r"16 rows  4096 rows\n.*x +[\d.]+x\n.*\n.* 4096 x 4096 ", capsys.readouterr().out)


def test_no_layer_is_timed_without_a_gpu(report, saved, monkeypatch):
    monkeypatch.setenv("CUQUANT_INTERPRET", "1")
    result = report(saved(w=normal(4, 128)), "--scheme", "fp8")
    assert result["layer_shape"] is result["results"][0]["layer_speed_ups"] is None


def test_a_mismatch_ends_the_report(saved, capsys, monkeypatch):
    arguments = ["report", str(saved(w=normal(2, 2, 128))), "--scheme", "int8"]  # no matrix, so no layer
    monkeypatch.setattr(_cli.report, "choose_device", lambda: STAND_IN)
    assert _cli.main(arguments) == 0
    assert "a stand-in GPU; samples match the reference" in capsys.readouterr().out

    monkeypatch.setattr(cost, "quantize", lambda x, scheme, **_: cuquant.quantize(-x, scheme))
    assert _cli.main(arguments) == 1
    out, err = capsys.readouterr()
    assert not out
    assert err.startswith("cuquant: w: MISMATCH between a stand-in GPU and the reference in int8")


def test_memory_is_a_small_multiple_of_one_tensor(report, saved, monkeypatch):
    monkeypatch.setenv("CUQUANT_INTERPRET", "1")
    monkeypatch.setattr(sums, "_SLAB", 1 << 18)
    x = normal(512, 512)
    path = saved(**{f"w{i}": x for i in range(16)})
    tracemalloc.start()
    try:
        report(path, "--scheme", "int8")
        assert tracemalloc.get_traced_memory()[1] < 8 * x.nbytes
    finally:
        tracemalloc.stop()


def test_progress_goes_to_a_terminal_on_stderr(report, saved, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    report(saved(w=normal(4, 128)))
    assert "/512" in terminal.getvalue()


def test_importing_the_library_leaves_out_the_command_and_the_extras():
    modules = python("-c", "import sys, cuquant; print(*sys.modules)").stdout.split()
    assert "cuquant" in modules
    extras = {"cupy", "jax", "matplotlib", "torch", "safetensors", "huggingface_hub", "tqdm"}
    assert not {"cuquant._cli", *extras} & set(modules)


def test_without_the_extras(tmp_path, saved, monkeypatch, capsys):
    monkeypatch.delenv("CUQUANT_INTERPRET", raising=False)
    extras = ["cupy", "tqdm", "safetensors", "huggingface_hub"]
    plain = without(extras, "--scheme", "int8")
    assert (plain.returncode, plain.stderr) == (0, "")
    assert "int8 after Hadamard" in plain.stdout
    assert "because CuPy is not installed (pip install" in plain.stdout

    # That process showed that the command starts without them. The rest needs no process of its own.
    for module in extras[1:]:
        monkeypatch.setitem(sys.modules, module, None)
    np.save(tmp_path / "x.npy", normal(8))
    assert _cli.main(["report", str(tmp_path / "x.npy")]) == 0
    for source in saved(w=normal(2, 8)), "some/model":
        assert _cli.main(["report", str(source)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith(f"cuquant: {source}: ")
        assert line.endswith("pip install 'cuquant[models]'")


def test_a_closed_pipe_is_quiet(saved):
    read, write = os.pipe()
    os.close(read)
    done = python("-m", "cuquant", "report", saved(w=normal(2, 8)), stdout=write)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, "")


def test_ctrl_c_is_quiet(capsys, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(cost, "quantize", interrupt)
    assert _cli.main([]) == 130
    assert capsys.readouterr() == ("", "")


def test_a_real_model_by_name(capsys):
    status = _cli.main(["report", "sentence-transformers/all-MiniLM-L6-v2", "--scheme", "fp8", "--json"])
    out, err = capsys.readouterr()
    if status and "the request to Hugging Face failed" in err and "CI" not in os.environ:
        pytest.skip(err.strip())
    assert status == 0, err
    document = json.loads(out)
    (result,) = document["results"]
    # Six layers of six matrices, three embeddings and the pooler.
    assert len(result["tensors"]) == 40
    assert result["values"] == 6 * 12 * 384**2 + (30522 + 512 + 2 + 384) * 384
    assert result["bits_per_value"] == 8.25
    assert result["relative_error"] == pytest.approx(0.0256, abs=0.001)
    assert {"name": "embeddings.position_ids", "reason": "integer"} in document["passed_over"]
    assert {"name": "pooler.dense.bias", "reason": "vector"} in document["passed_over"]
