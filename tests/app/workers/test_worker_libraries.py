"""A worker with the operator's libraries."""

import pytest

from modelkiln.contracts.plugins import Library, Plugin
from tests import extending, making
from tests.dashboard.browsing import signed_in
from tests.dashboard.staging import join
from tests.running import Service


def test_the_page_and_the_api_list_a_workers_libraries(strict, stand_in):
    plugin = Plugin(name="Warp<b>", version="2", namespace="acme", interface="V3")
    libraries = [
        Library(name="libacme.so", plugins=[plugin], operators=["acme::warp"]),
        Library(name="libold.so", error="undefined symbol: getPluginRegistry"),
    ]
    join(stand_in.backend, "extended", libraries=libraries)
    with signed_in(strict) as web:
        page = web.get("/workers").text
    for text in ("Warp&lt;b&gt;", "acme::warp", "does not load: undefined symbol"):
        assert text in page
    workers = strict.api.get("/v1/workers").json()["items"]
    [listed] = [worker["libraries"] for worker in workers if worker["pool"] == "extended"]
    assert listed == [library.model_dump() for library in libraries]


@pytest.mark.long
def test_a_worker_outlives_a_library_that_aborts(tmp_path, tensorrt):
    def node(name):
        text = f"g (float[2,4] x) => (float[2,4] y) {{ y = demo.{name}<limit=2.0>(x) }}"
        return making.onnx_file(text, tmp_path / f"{name}.onnx", domains=', "demo": 1')

    aborts = extending.compiled(extending.ABORTS, tmp_path / "libaborts.so")
    (folder := tmp_path / "service").mkdir()
    with Service(folder, plugins=f"{aborts},{extending.SOFT_CLIP}") as service:
        failure = service.convert(node("warp"))["report"]["failure"]
        assert failure["code"] == "library-failed"
        engine = service.convert(node("soft_clip"))["report"]["engine"]
        assert engine["plugins"][0]["library"] == "soft_clip.py"
        [worker] = service.api.get("/v1/workers").json()["items"]
    assert worker["live"]
    assert [bool(library["error"]) for library in worker["libraries"]] == [True, False]
