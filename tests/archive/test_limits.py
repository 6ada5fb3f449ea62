"""Each limit on an upload's size, and the archive reader on any bytes."""

import bz2
import gzip
import io
import lzma
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.settings import JobLimits
from modelkiln import Limits
from modelkiln.archive import sizes
from modelkiln.archive.upload import open_upload
from modelkiln.contracts.codes import Code
from modelkiln.contracts.limits import IN_FORCE
from modelkiln.contracts.parsing import SpecError, SpecLimits, read_fields
from modelkiln.contracts.refusal import Refusal
from tests import making
from tests.archive.test_containers import split_onnx, tarred, zipped
from tests.making import FREE_X
from tests.spec_text import parse_spec

CAPS = {"seconds": 30, "memory": 15 * 10**8}
MANY = {str(number): b"" for number in range(101)}


def assert_names(result, setting, number):
    failure = result.report.failure
    assert failure.code == "too-large", failure
    assert number in failure.cause
    assert f"MODELKILN_{setting}" in failure.hints[-1]


@pytest.mark.parametrize(
    ("content", "setting", "number"),
    [
        (zipped(MANY), "MAX_MEMBERS", "100 files"),
        (gzip.compress(tarred(MANY)), "MAX_MEMBERS", "100 files"),
        (zipped({"a": bytes(2 * 10**6)}), "MAX_UNPACKED", "1,000,000 bytes"),
        (gzip.compress(bytes(10**6)) * 3000, "MAX_UNPACKED", "1,000,000 bytes"),
        (
            zipped({"m/data.pkl": bytes(2 * 10**6), "m/constants.pkl": b""}),
            "MAX_UNPACKED",
            "1,000,000 bytes",
        ),
    ],
    ids=["zip's members", "tar's members", "zip", "3 GB of gzip", "torchscript"],
)
def test_an_upload_past_a_limit(convert, tmp_path, content, setting, number):
    (tmp_path / "upload").write_bytes(content)
    limits = Limits(members=100, unpacked_bytes=10**6, **CAPS)
    assert_names(convert(tmp_path / "upload", limits=limits), setting, number)


@pytest.mark.parametrize(
    ("arrays", "setting", "number"),
    [
        ({"x": np.zeros([10**5, 4])}, "MAX_UNPACKED", "1,000,000 bytes"),
        ({f"{n}/x": np.zeros([2, 4]) for n in range(101)}, "MAX_MEMBERS", "100 files"),
        ({"x": np.zeros([101, 2, 4])}, "MAX_MEMBERS", "100 samples"),
    ],
)
def test_samples_past_a_limit(convert, linear, tmp_path, arrays, setting, number):
    np.savez_compressed(samples := tmp_path / "s.npz", **arrays)
    limits = Limits(members=100, unpacked_bytes=10**6, **CAPS)
    assert_names(convert(linear, FREE_X, samples=samples, limits=limits), setting, number)


def test_an_input_may_reach_its_limit_but_not_pass_it(convert, linear):
    assert convert(linear, FREE_X, limits=Limits(input_elements=32, **CAPS)).code is None
    result = convert(linear, FREE_X, limits=Limits(input_elements=31, **CAPS))
    assert_names(result, "MAX_ELEMENTS", "32 elements; the limit is 31")


def test_a_shape_from_the_file_has_the_limit_too(convert, tmp_path):
    text = "g (float[100000, 100000] x) => (float[100000, 100000] y) { y = Relu(x) }"
    result = convert(making.onnx_file(text, tmp_path / "m.onnx"), limits=Limits(**CAPS))
    assert_names(result, "MAX_ELEMENTS", "2,147,483,647")


def test_an_artifact_past_the_limit(convert, linear):
    assert_names(convert(linear, limits=Limits(file_bytes=100, **CAPS)), "MAX_FILE", "100 bytes")


def test_each_setting_reaches_its_limit(monkeypatch):
    names = ["job_processes", "max_file", "max_unpacked", "max_members", "max_elements"]
    for value, name in enumerate([*names, "max_log", "max_dump", "max_spec", "max_spec_depth"], 11):
        monkeypatch.setenv(f"MODELKILN_{name.upper()}", str(value))
    loaded = JobLimits(job_seconds=8, job_memory=9, diagnosis_seconds=10)
    assert (loaded.limits, loaded.spec_limits) == (Limits(*range(8, 18)), SpecLimits(18, 19))


@pytest.mark.parametrize("form", ['{"a": %s}', "a: %s"])
def test_a_specs_size_and_nesting(form):
    limits = SpecLimits(bytes=100, depth=5)
    assert read_fields(form % "[[[[1]]]]", limits) == {"a": [[[[1]]]]}
    with pytest.raises(SpecError, match=r"5 levels \(MODELKILN_MAX_SPEC_DEPTH"):
        read_fields(form % "[[[[[1]]]]]", limits)
    with pytest.raises(SpecError, match=r"100 bytes \(MODELKILN_MAX_SPEC\)"):
        read_fields(form % ("1" * 100), limits)


ALIASES = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(20))


@pytest.mark.parametrize(
    "text",
    ['{"a":' + "[" * 10**6, "a: " + "- " * 10**5, "a0: &a0 x\n" + ALIASES, '{"a":' + "9" * 10**6],
    ids=["json", "yaml", "aliases", "digits"],
)
def test_a_spec_made_to_be_costly_is_refused_in_little_memory(text):
    tracemalloc.start()
    try:
        with pytest.raises(SpecError):
            parse_spec(text)
        assert tracemalloc.get_traced_memory()[1] < 5 * 10**7
    finally:
        tracemalloc.stop()


SPECS = [
    b'{"inputs": [{"name": "x", "shape": [1, 3], "max_shape": [4, 3], "dtype": "int32"}],'
    b' "constants": {"k": [1.5, null]}, "opset": 18, "tolerance": {"atol": 1e-3}}',
    b"inputs:\n- &i {name: x, shape: 1x3, axes: [n, null]}\n- <<: *i\n  name: !!str y\n"
    b"constants: {k: [1, 'a']}\ntarget: onnx\nlabels: {a: b}\n",
]


@st.composite
def damaged(draw, wholes, pieces):
    data = bytearray(draw(wholes))
    for _ in range(draw(st.integers(0, 4))):
        at, piece = draw(st.integers(0, len(data))), draw(pieces)
        data[at : at + draw(st.sampled_from([len(piece), len(piece), 0, 3, 10**6]))] = piece
    return bytes(data)


WORDS = [*(bytes([c]) for c in b"[]{}\"'-:,\n&*!?x0.\\"), b"1e999", b"9" * 30, b"null", b"\\ud800"]


@settings(max_examples=600)
@given(damaged(st.sampled_from(SPECS), st.sampled_from(WORDS) | st.binary(max_size=3)))
def test_a_damaged_spec_is_read_or_refused_by_field(text):
    try:
        spec = parse_spec(text)
    except SpecError as error:
        errors = error.errors
    else:
        assert parse_spec(spec.model_dump_json()) == spec
        return
    assert errors
    assert all(0 < len(f"{e.field}{e.message}".encode()) < 2000 for e in errors)


def packed(method):
    def pack(files):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
            for name, content in files.items():
                archive.writestr(zipfile.ZipInfo(name), content, method)
        return buffer.getvalue()

    return pack


NAMES = st.sampled_from(
    ["m.onnx", "a/m.pt", "../up", "/root", "a", "a/b", "a\\..\\..\\c", "é\n", ".", "w" * 300]
    + [f"m/{name}" for name in ("data.pkl", "constants.pkl", "archive_format", "version")]
)
CONTENTS = st.sampled_from([split_onnx("w")[0], bytes(200_000), b"\x80\x02}.", b""])
PACKS = st.sampled_from([tarred, *map(packed, (0, 8, 12, 14))])
WRAPS = st.sampled_from(
    [bytes, bytes, lambda data: gzip.compress(data, mtime=0), bz2.compress, lzma.compress]
)
PIECES = st.sampled_from([b"\xff" * 4, bytes(4), b"\xff\xff\xff\x7f", b"7" * 11]) | st.binary(
    max_size=4
)
ARCHIVES = st.builds(
    lambda pack, files: pack(files), PACKS, st.dictionaries(NAMES, CONTENTS, max_size=4)
)
UPLOADS = damaged(
    st.builds(lambda wrap, data: wrap(data), WRAPS, damaged(ARCHIVES, PIECES)), PIECES
)


@settings(max_examples=400)
@given(UPLOADS | damaged(ARCHIVES, PIECES) | ARCHIVES)
def test_any_archive_gives_a_model_or_a_clear_refusal_and_stays_in_its_folder(content):
    token = IN_FORCE.set(Limits(unpacked_bytes=500_000, members=3))
    with tempfile.TemporaryDirectory() as top:
        (upload := Path(top, "upload")).write_bytes(content)
        scratch, refusal = Path(top, "a/b/scratch"), None
        try:
            assert open_upload(upload, scratch, sidecars=False).path.is_relative_to(top)
        except Refusal as error:
            refusal = error
        finally:
            IN_FORCE.reset(token)
        written = [path for path in Path(top).rglob("*") if not path.is_dir() and path != upload]
        assert all(path.is_relative_to(scratch) and not path.is_symlink() for path in written)
        assert sum(path.stat().st_size for path in written) <= 2 * 500_000
    if refusal:
        assert refusal.code != Code.UNCLASSIFIED
        assert refusal.hints
        assert 0 < len(refusal.cause.encode()) < 2000


def test_raising_the_setting_makes_room_for_a_file_that_packs_very_well():
    token = IN_FORCE.set(Limits(unpacked_bytes=128 * 1024**3))
    try:
        assert sizes.allowance(10**6) == 4 * 1024**3
    finally:
        IN_FORCE.reset(token)
