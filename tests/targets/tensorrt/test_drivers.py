"""Each fault of the driver gets its own cause and cure, with classic TensorRT's real bindings."""

import pytest

from modelkiln.contracts.refusal import Refusal
from modelkiln.runners.gpu import Gpu, find_gpu
from modelkiln.targets.tensorrt import flavour
from modelkiln.targets.tensorrt.logger import logger_for
from tests.targets.tensorrt import classic
from tests.targets.tensorrt.classic import RELEASES, Driver

R550, R520 = Driver(cuda=12040), Driver(cuda=11080)
MISMATCHED = Driver(fails={"cuInit": 803})


def make_a_builder():
    """Gives the builder's type, or the failure."""
    found = flavour.imported()
    try:
        return type(found.builder(logger_for(found))).__name__
    except Refusal as refusal:
        return refusal.at("build")


def test_the_gpu_is_read_from_the_driver():
    assert classic.run(None, find_gpu, driver=Driver(sm=120)) == Gpu("Stand-in", 12, 0)


@pytest.mark.parametrize("release", RELEASES)
def test_a_builder_is_made_or_its_fault_is_named(release):
    assert classic.run(release, make_a_builder) == "Builder"
    for driver, code, says in [
        (R520, "driver-too-old", "driver is for CUDA 11.8"),
        (MISMATCHED, "driver-mismatch", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)"),
        (Driver(fails={"cuDevicePrimaryCtxRetain": 46}), "gpu-unavailable", "another process"),
        (Driver(fails={"cuDevicePrimaryCtxRetain": 2}), "gpu-out-of-memory", "free memory"),
    ]:
        failure = classic.run(release, make_a_builder, driver=driver)
        assert (failure.code, says in failure.cause) == (code, True), failure
        assert "CUDA initialization failure" in failure.detail
