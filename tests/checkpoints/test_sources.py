"""What `cuquant report` reads, passes over and refuses. Nothing here reaches the network."""

import json
import pickle
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.errors
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from cuquant import _cli
from cuquant._measure import survey

X = np.random.default_rng(0).standard_normal((6, 200)).astype(np.float16).astype(np.float32)
INDEX = "model.safetensors.index.json"
SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Works in an empty folder, beside a hub whose one repository is owner/model.

    Each commit is a folder, and the main branch is at `remote`.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUQUANT_INTERPRET", "1")
    state = SimpleNamespace(asked=[], downloaded=[], reachable=True, branches={"main": "remote"})
    state.before_download = lambda: None

    def commit_of(revision):
        return state.branches.get(revision or "main", revision)

    def snapshot_of(revision):
        return Path(commit_of(revision).replace("remote", "snapshot"))

    def resolve_revision(name, revision):
        state.asked.append(name)
        if not state.reachable:
            raise ConnectionError("no route\nand more")
        if name != "owner/model":
            raise hub_error(huggingface_hub.errors.RepositoryNotFoundError, 401)
        if not Path(commit_of(revision)).is_dir():
            raise hub_error(huggingface_hub.errors.RevisionNotFoundError, 404)
        return SimpleNamespace(resolved=commit_of(revision))

    def list_repo_files(name, revision=None):
        commit = Path(commit_of(revision))
        return [path.relative_to(commit).as_posix() for path in commit.rglob("*.*")]

    def hf_hub_download(name, file, revision=None):
        state.before_download()
        state.downloaded.append(file)
        link = snapshot_of(revision) / file
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(tmp_path / commit_of(revision) / file)
        return str(link)

    def snapshot_download(name, revision, allow_patterns, local_files_only):
        return snapshot_of(revision).resolve(strict=True)

    for function in resolve_revision, list_repo_files, hf_hub_download, snapshot_download:
        monkeypatch.setattr(huggingface_hub, function.__name__, function)
    return state


def hub_error(kind, status, message="Client Error"):
    return kind(message, response=SimpleNamespace(status_code=status, headers={}, request=None))


@pytest.fixture
def read(capsys):
    """The relative error of each tensor, and the reason for each one passed over."""

    def run(source):
        assert _cli.main(["report", source, "--scheme", "int8", "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        errors = {tensor["name"]: tensor["relative_error"] for tensor in report["results"][0]["tensors"]}
        return errors, {tensor["name"]: tensor["reason"] for tensor in report["passed_over"]}

    return run


@pytest.fixture
def refusal(capsys):
    def run(source):
        assert _cli.main(["report", source]) == 1
        out, err = capsys.readouterr()
        assert not out
        (line,) = err.splitlines()
        return line.removeprefix("cuquant: ")

    return run


def sharded(folder, weight_map=SHARDS):
    Path(folder).mkdir()
    for name, shard in SHARDS.items():
        save_file({name: X}, Path(folder, shard))
    Path(folder, INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return Path(folder)


def cut(path, size):
    Path(path).write_bytes(Path(path).read_bytes()[:size])


def test_what_is_passed_over(read):
    unfit = {
        "e4m3": (X.astype(ml_dtypes.float8_e4m3fn), "already float8"),
        "e5m2": (X.astype(ml_dtypes.float8_e5m2), "already float8"),
        "ids": (X.astype(np.int64), "integer"),
        "bytes": (np.ones((2, 2), np.uint8), "integer"),
        "mask": (X > 0, "bool"),
        "complex": (X.astype(np.complex64), "dtype C64"),
        "none": (X[:0], "empty"),
        "number": (np.array(1.0, np.float32), "scalar"),
        "bias": (X[0], "vector"),
        "nan": (np.where(X > 2, np.nan, X).astype(ml_dtypes.bfloat16), "NaN or infinity"),
        "inf": (np.where(X > 2, -np.inf, X), "NaN or infinity"),
        "huge": (X.astype(np.float64) * 1e200, "outside float32's range"),
        "tiny": (X.astype(np.float64) * 1e-200, "outside float32's range"),
    }
    save_file({"w": X, **{name: x for name, (x, _) in unfit.items()}}, "m.safetensors")
    errors, passed_over = read("m.safetensors")
    assert list(errors) == ["w"]
    assert passed_over == {name: reason for name, (_, reason) in unfit.items()}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", ">f2", ">f4", "<f8", ">f8"])
def test_npy_layouts_agree(read, dtype, order):
    np.save("plain.npy", X)
    np.save("odd.npy", X.astype(dtype, order))
    assert read("odd.npy")[0]["odd.npy"] == read("plain.npy")[0]["plain.npy"] > 0


def test_a_lone_vector_is_measured(read):
    np.save("v.npy", np.array([127, 3.5]))
    assert read("v.npy") == ({"v.npy": pytest.approx(0.5 / np.hypot(127, 3.5))}, {})


@pytest.mark.parametrize(
    ("x", "reason"),
    [(X[:0], "empty"), (X[0, 0], "scalar"), (X > 0, "bool"), (X.astype(ml_dtypes.bfloat16), "bfloat16")],
)
def test_nothing_to_measure(refusal, x, reason):
    np.save("x.npy", x)
    assert refusal("x.npy").startswith("x.npy: nothing to measure")
    assert reason in refusal("x.npy")


@pytest.mark.parametrize("size", [0, 5, 40, -1])
@pytest.mark.parametrize("name", ["x.npy", "x.safetensors"])
def test_cut_files(refusal, name, size):
    np.save("x.npy", X)
    save_file({"w": X}, "x.safetensors")
    cut(name, size)
    assert refusal(name).startswith(f"{name}: is cut short")


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize("name", ["x.npy", "x.safetensors", "x.bin", "x.pt", "x.txt", "objects.npy"])
def test_pickles_are_never_loaded(refusal, name):
    Path(name).write_bytes(pickle.dumps(Trap()))
    np.save("objects.npy", np.array([Trap()]))
    assert refusal(name).startswith(f"{name}: ")
    assert not Path("unpickled").exists()


def test_a_git_lfs_pointer(refusal):
    Path("m.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert "git lfs pull" in refusal("m.safetensors")


@pytest.mark.parametrize("source", ["m", f"m/{INDEX}"])
def test_an_index_chooses_the_files(read, source):
    save_file({"other": X}, sharded("m") / "consolidated.safetensors")
    assert set(read(source)[0]) == {"a", "b"}


def test_shards_with_no_index(read, refusal):
    (sharded("m") / INDEX).unlink()
    assert set(read("m")[0]) == {"a", "b"}
    save_file({"a": X}, "m/twin.safetensors")
    assert f"twin.safetensors: a is also in {SHARDS['a']}" in refusal("m")
    Path("m", SHARDS["b"]).unlink()
    assert refusal("m") == "m: has only 1 of the shards model-*-of-00002.safetensors"


@pytest.mark.parametrize(
    ("weight_map", "problem"),
    [
        ({"a": "gone.safetensors"}, "gone.safetensors: is missing"),
        ({"a": "../outside.safetensors"}, "outside its folder"),
        ({"a": "/outside.safetensors"}, "outside its folder"),
        ({"a": "pytorch_model.bin"}, "not a .safetensors file"),
        ({"c": SHARDS["a"]}, "lacks c"),
        ({"a": 1}, "weight_map"),
        ([], "weight_map"),
        ({}, "nothing to measure: passed over 2 (file beside"),
    ],
)
def test_bad_indexes(refusal, weight_map, problem):
    save_file({"a": X}, "outside.safetensors")
    sharded("m", weight_map)
    assert problem in refusal("m")


@pytest.mark.parametrize("file", [SHARDS["b"], INDEX])
def test_a_cut_file_is_found_before_any_work(refusal, monkeypatch, file):
    monkeypatch.setattr(_cli.report, "survey", lambda *arguments: pytest.fail("the work began"))
    cut(sharded("m") / file, -1)
    assert refusal("m").startswith(f"{Path('m', file)}: is cut short")


@pytest.mark.parametrize("source", ["remote", "owner/model"])
@pytest.mark.parametrize(
    ("file", "problem"),
    [
        ("pytorch_model.bin", "has only pickle weights (pytorch_model.bin)"),
        ("config.json", "has no .safetensors files"),
        ("unet/model.safetensors", "has weights only in subfolders"),
    ],
)
def test_models_without_usable_weights(refusal, hub, source, file, problem):
    Path("remote", file).parent.mkdir(parents=True)
    Path("remote", file).touch()
    assert refusal(source).startswith(f"{source}: {problem}")
    assert not hub.downloaded


@pytest.mark.parametrize("name", ["x.npy", "a/x.safetensors", "./model", "/no/model", "a/b/c", "here/model"])
def test_a_mistyped_path_never_reaches_the_hub(refusal, hub, name):
    Path("here").mkdir()
    assert refusal(name).startswith(f"{name}: no such file or folder")
    assert not hub.asked


def test_a_name_found_nowhere(refusal, hub):
    assert refusal("modle").startswith("modle: no such file or folder, and Hugging Face has no such model")
    hub.reachable = False
    assert refusal("modle").endswith(
        "no such file or folder, and the request to Hugging Face failed (no route)"
    )


def test_only_the_index_and_its_shards_are_downloaded(read, hub):
    sharded("remote")
    for other in "pytorch_model.bin", "consolidated.safetensors", "config.json":
        Path("remote", other).touch()
    online = read("owner/model")
    assert set(online[0]) == {"a", "b"}
    assert hub.downloaded == ["config.json", INDEX, *SHARDS.values()]
    hub.reachable = False
    assert read("owner/model") == online


@pytest.mark.parametrize("shape", [(700, 96), (3, 300, 96), (5, 2, 40, 96)], ids=str)
@pytest.mark.parametrize("file", ["w.safetensors", "w.npy"])
def test_slabs_give_the_figures_of_the_whole(capsys, monkeypatch, shape, file):
    x = (
        np.random.default_rng(0).standard_normal(shape, np.float32)
        * np.linspace(1, 9, shape[-2], dtype="f4")[:, None]
    )
    save_file({"w": x}, "w.safetensors")
    np.save("w.npy", np.asfortranarray(x))

    def figures():
        assert _cli.main(["report", file, "--json", "--scheme", "fp8_block", "fp8_tensor", "nvfp4"]) == 0
        report = json.loads(capsys.readouterr().out)
        rows = report["results"] + report["rotated_results"]
        return [row[key] for row in rows for key in ("values", "bits_per_value", "relative_error")]

    whole = figures()
    monkeypatch.setattr(survey, "_SLAB", 12_000)
    assert figures() == pytest.approx(whole, 1e-9)


def test_memory_does_not_grow_with_a_tensor(read, monkeypatch):
    monkeypatch.setattr(survey, "_SLAB", 1 << 14)
    save_file({"w": (big := np.ones((16384, 64), np.float32))}, "w.safetensors")
    read("w.safetensors")  # which imports
    tracemalloc.start()
    try:
        read("w.safetensors")
        assert tracemalloc.get_traced_memory()[1] < big.nbytes / 2
    finally:
        tracemalloc.stop()
