"""`cuquant.compare`: its figures on every kind of array, its refusals, and how it is shown."""

import json
import pickle
import sys
from xml.etree import ElementTree

import array_api_strict as strict
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from matplotlib import pyplot
from matplotlib.figure import Figure

import cuquant
from cuquant import SCHEMES, Rotation, Scheme, _cli, compare
from cuquant._measure import sums
from cuquant._measure.comparison import Comparison, Record

from ..support import targets

BF16 = ml_dtypes.bfloat16
SEEDED = Rotation(32, seed=1)
TABLE = Comparison(
    [
        Record("int8", None, 8.25, 0.1, 20.0),
        Record("int8", SEEDED, 8.25, 0.01, 40.0),
        Record("mxfp4", None, 4.25, 0.0, np.inf),
        Record("mxfp4", SEEDED, 4.25, np.inf, -np.inf),
    ]
)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def restored(x, scheme, **options):
    return cuquant.dequantize(cuquant.quantize(x, scheme, **options), np.float32).astype(np.float64)


def error(exact, approximate):
    return np.linalg.norm(approximate - exact.astype(np.float64)) / np.linalg.norm(exact.astype(np.float64))


def errors(table):
    return [record.relative_error for record in table]


@pytest.fixture(params=["numpy", "gpu", "jax", "jaxgpu"])
def put(request):
    with targets.get(request.param).active() as target:
        yield target.put


def test_the_names_are_read_only():
    assert SCHEMES["int8_row"] == Scheme("int8", (1, None))
    with pytest.raises(TypeError):
        SCHEMES["mine"] = Scheme()


def test_figures_worked_by_hand(put):
    # The scale is 1, so 3.5 rounds to 4.
    (record,) = compare(put(np.float32([127, 3.5, 0, 0])), schemes="int8_row", rotations=[None])
    expected = 0.5 / np.hypot(127, 3.5)
    assert record == ("int8_row", None, 16, pytest.approx(expected), pytest.approx(-20 * np.log10(expected)))


def test_the_defaults_are_the_rows_of_the_report(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CUQUANT_INTERPRET", "1")
    np.save(tmp_path / "x.npy", x := normal(8, 160))
    assert _cli.main(["report", str(tmp_path / "x.npy"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(compare(x)) == [
        (row["scheme"], rotation, row["bits_per_value"], row["relative_error"], row["snr_db"])
        for rows in zip(report["results"], report["rotated_results"], strict=True)
        for row, rotation in zip(rows, [None, Rotation(160, seed=0)], strict=True)
    ]


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float32, np.float64])
def test_an_array_and_a_product(put, dtype, monkeypatch):
    monkeypatch.setattr(sums, "_SLAB", 200)  # several slabs, the last one short
    x, weight = normal(2, 3, 128).astype(dtype)[..., ::2], normal(40, 64).astype(BF16).T
    options = {"schemes": ["nvfp4", Scheme("int8", (1, 32))], "rotations": [None, SEEDED]}
    alone, both = compare(put(x), **options), compare(put(x), weight=put(weight), **options)
    trials = [(scheme, rotation) for scheme in options["schemes"] for rotation in options["rotations"]]
    exact = x.astype(np.float64) @ weight.astype(np.float64)
    for (scheme, rotation), first, second in zip(trials, alone, both, strict=True):
        y, w = restored(x, scheme, rotation=rotation), restored(weight, scheme, axis=0, rotation=rotation)
        rel = 1e-3 if rotation else 1e-6  # a rotation's sums come in another order on a GPU
        assert first[:2] == second[:2] == (scheme, rotation)
        assert first.relative_error == pytest.approx(error(x, y), rel=rel)
        assert second.relative_error == pytest.approx(error(exact, y @ w), rel=rel)
    assert [alone[0].bits, alone[2].bits] == pytest.approx([4.5 + 32 / x.size, 9])
    assert [both[0].bits, both[2].bits] == pytest.approx([4.5 + 64 / (x.size + weight.size), 9])
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_extreme_magnitudes(put, dtype):
    def measured(power):
        x, options = put((normal(4, 32) * 2.0**power).astype(dtype)), {"schemes": "int8", "rotations": [None]}
        return errors(compare(x, **options) + compare(x, weight=x.T, **options))

    assert measured(120) == pytest.approx(measured(0), rel=1e-9)
    assert measured(-90) == pytest.approx(measured(0), rel=1e-9)
    assert min(measured(-130)) > 0.99  # subnormals, far below the smallest scale


@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_subnormals_count_in_full(put, dtype):
    x = (normal(64) * 2.0 ** np.linspace(-140, -120, 64)).astype(dtype)
    expected = ((x.astype(np.float64) - x[::-1].astype(np.float64)) ** 2).sum()
    found = sums.squared_distance(put(x), put(x[::-1].copy()), tiny=True)
    assert found == pytest.approx(expected, rel=1e-14, abs=0)


def test_zeros_are_exact(put):
    zeros = put(np.zeros((2, 32), np.float32))
    for weight in None, put(normal(32, 4)):
        assert [r[3:] for r in compare(zeros, weight=weight, schemes="fp8")] == [(0, np.inf)] * 2


def test_a_product_of_zero_can_have_an_infinite_error():
    x, weight = np.float32([127, 1.5, 3]), np.float32([[0], [127], [-63.5]])  # 2 * 127 - 3 * 64, rounded
    (record,) = compare(x, weight=weight, schemes="int8")
    assert record[3:] == (np.inf, -np.inf)


@pytest.mark.parametrize(
    ("width", "gain", "blocks"),
    [(13696, 1, [128]), (14, 1, [2]), (33, 1, []), (1, 1, []), (64, 2.0**125, [])],
)
def test_the_default_rotation_is_the_widest_that_works(width, gain, blocks):
    table = compare(normal(width) * gain, schemes="int8")
    assert [record.rotation for record in table] == [None, *(Rotation(block, 0) for block in blocks)]
    assert max(errors(table)) < 0.01


def test_choices_may_come_alone_or_from_any_iterable():
    x = normal(2, 32)
    expected = compare(x, schemes=[Scheme()], rotations=[SEEDED])
    assert compare(x, schemes=Scheme(), rotations=SEEDED) == expected
    assert compare(x, schemes=iter([Scheme()]), rotations=(SEEDED,)) == expected
    assert [record.scheme for record in compare(x, schemes=SCHEMES, rotations=[None])] == list(SCHEMES)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "make", [strict.from_dlpack, np.matrix, np.asfortranarray, lambda x: x.astype(">f8")]
)
def test_other_kinds_of_array(make):
    x, weight = normal(4, 32), normal(32, 8)
    assert compare(make(x), schemes=iter(["int8"])) == compare(x, schemes="int8")
    found = compare(x, weight=make(weight), schemes=iter(["int8"]))
    assert found == compare(x, weight=weight, schemes="int8")


@pytest.mark.parametrize(("kind", "weight_cut"), [("Auto", "d"), ("Explicit", None)])
def test_sharded_arrays(kind, weight_cut):
    kinds = (getattr(jax.sharding.AxisType, kind),)
    mesh = jax.make_mesh((2,), ("d",), kinds, devices=jax.devices("cpu")[:2])
    x, weight, options = normal(4, 64), normal(64, 8), {"schemes": "int8_row", "rotations": [None]}
    cut = jax.device_put(x, NamedSharding(mesh, PartitionSpec(None, "d")))
    cut_weight = jax.device_put(weight, NamedSharding(mesh, PartitionSpec(weight_cut)))
    assert errors(compare(cut, **options)) == pytest.approx(errors(compare(x, **options)))
    found = compare(cut, weight=cut_weight, **options)
    assert errors(found) == pytest.approx(errors(compare(x, weight=weight, **options)))


@pytest.mark.parametrize("gain", [0, 2.0**-130, 1])
def test_only_sums_leave_the_gpu(cupy, monkeypatch, gain):
    x, weight = (cupy.asarray((normal(*shape) * gain).astype(BF16)) for shape in [(8, 64), (64, 8)])
    monkeypatch.setattr("cuquant._backends.cuda.Cuda.to_numpy", lambda *_: pytest.fail("an array was copied"))
    for options in {}, {"weight": weight}:
        assert [e > 0 for e in errors(compare(x, schemes="int8", **options))] == [bool(gain)] * 2


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_values_that_are_not_finite(put, value):
    good, bad = put(normal(4, 4)), put(np.where(np.eye(4), value, 1).astype(BF16))
    with pytest.raises(ValueError, match=r"^x cannot be measured: .* NaN or infinity"):
        compare(bad)
    with pytest.raises(ValueError, match=r"^weight cannot be measured: .* NaN or infinity"):
        compare(good, weight=bad)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"x": 1.0}, TypeError, "x must be a NumPy, CuPy, JAX or DLPack array"),
        ({"x": np.arange(4)}, TypeError, "x must be float16"),
        ({"x": np.float32(1)}, ValueError, "x must have at least one axis"),
        ({"x": normal(0, 8)}, ValueError, r"x must not be empty, got shape \(0, 8\)"),
        ({"x": normal(8, 0)}, ValueError, "x must not be empty"),
        ({"x": np.full(4, 1e200)}, ValueError, "x cannot .* outside float32's range"),
        ({"x": np.full(4, 1e-200)}, ValueError, "x cannot .* outside float32's range"),
        ({"weight": normal(8, 24)}, ValueError, r"weight must have shape \(24, out\) .* got \(8, 24\)"),
        ({"weight": normal(24)}, ValueError, "weight must have shape"),
        ({"weight": normal(24, 24, 2)}, ValueError, "weight must have shape"),
        ({"weight": normal(24, 0)}, ValueError, "weight must not be empty"),
        ({"weight": np.ones((24, 2), np.int8)}, TypeError, "weight must be float16"),
        ({"schemes": ["fp8", "fp7"]}, ValueError, "one of 'fp8', .*'int8_row'.* got 'fp7'"),
        ({"schemes": 8}, TypeError, "scheme, .* got 8"),
        ({"schemes": []}, ValueError, "schemes must not be empty"),
        ({"rotations": []}, ValueError, "rotations must not be empty"),
        ({"rotations": [None, 0]}, TypeError, "rotation must be a cuquant.Rotation, got 0"),
        ({"rotations": [Rotation(16)]}, ValueError, "the widest block that works is 24"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_quantized(options, kind, message, monkeypatch):
    monkeypatch.delattr("cuquant._measure.trials.quantize")
    with pytest.raises(kind, match=message):
        compare(**{"x": normal(2, 24), **options})


def test_jax_arrays_are_neither_mixed_nor_traced():
    with pytest.raises(ValueError, match="weight must be where x is, in JAX, got an array in NumPy"):
        compare(jnp.ones(4), weight=normal(4, 4))
    with pytest.raises(jax.errors.ConcretizationTypeError):
        jax.jit(compare)(jnp.ones(4))


def test_it_prints_as_a_table():
    assert str(TABLE[:3]).splitlines() == [
        "scheme  rotation                    bits/value  rel. error      SNR",
        "int8    None                             8.250      10.00%  20.0 dB",
        "int8    Rotation(block=32, seed=1)       8.250       1.00%  40.0 dB",
        "mxfp4   None                             4.250       0.00%    exact",
    ]
    assert repr(pickle.loads(pickle.dumps(TABLE))) == str(TABLE)


def test_text_stays_text_in_the_html():
    table = Comparison([TABLE[0]._replace(scheme="<b>a & b</b>")])
    assert [
        [cell.text for cell in row] for row in ElementTree.fromstring(table._repr_html_()).iter("tr")
    ] == [
        ["scheme", "rotation", "bits/value", "rel. error", "SNR"],
        ["<b>a & b</b>", "None", "8.250", "10.00%", "20.0 dB"],
    ]


def test_the_plot_has_a_bar_for_each_record():
    ax = Figure().subplots()
    assert TABLE.plot(ax) is ax
    assert [label.get_text() for label in ax.get_yticklabels()] == ["int8, 8.25 bits", "mxfp4, 4.25 bits"]
    assert [text.get_text() for text in ax.get_legend().texts] == ["no rotation", str(SEEDED)]
    assert [bar.get_width() for bar in ax.patches] == [10, 0, 1, 0]
    assert [bar.get_center()[1] for bar in ax.patches] == pytest.approx([-0.2, 0.8, 0.2, 1.2])
    assert [text.get_text() for text in ax.texts] == ["10.00%", "0.00%", "1.00%", "inf%"]


def test_each_plot_has_a_figure_of_its_own():
    first, second = TABLE.plot().figure, TABLE[2:3].plot().figure
    second.canvas.draw()
    pyplot.close("all")
    assert first is not second


def test_a_plot_without_matplotlib_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        TABLE.plot()
