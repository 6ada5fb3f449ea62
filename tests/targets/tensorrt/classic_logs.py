"""What classic TensorRT logs when a build fails, in the forms that NVIDIA's issue threads show.

Each line begins with its severity. The sizes and the layers' names are made up.
"""

from contextlib import contextmanager

import pytest

from modelkiln.contracts.requests import ConvertRequest
from modelkiln.pipeline import loop
from modelkiln.targets.tensorrt import flavour
from modelkiln.targets.tensorrt.logger import logger_for

SEVERITIES = {"E": "ERROR", "W": "WARNING", "V": "VERBOSE"}
BUILD = "IBuilder::buildSerializedNetwork: "
NODE = "Could not find any implementation for node {ForeignNode[/a/Mul.../a/Add]}"
NEXT_LAYER = ["V =============== Computing costs for {ForeignNode[/a/Mul.../a/Add]}"]
NO_TACTIC = [f"E {BUILD}Error Code 10: Internal Error ({NODE}.)"]
NO_WORKSPACE = [
    f"E {BUILD}Error Code 4: Internal Error ({NODE} due to insufficient workspace. See verbose log "
    "for requested sizes.)"
]
ALLOCATION = [
    "E [defaultAllocator.cpp::allocate::31] Error Code 1: Cuda Runtime (out of memory)",
    "W Requested amount of GPU memory (9000000000 bytes) could not be allocated. There may not be "
    "enough free memory for allocation to succeed.",
]
# NVIDIA/TensorRT 4258, on 10.3.
SKIPPED_FOR_MEMORY = [
    *ALLOCATION,
    "E Error Code: 9: Skipping tactic 0x0000000000000000 due to exception [tunable_graph.cpp:"
    "create:117] autotuning: User allocator error allocating 9000000000-byte buffer",
]
PAST_THE_LIMIT = [
    "W UNSUPPORTED_STATE: Skipping tactic 0 due to insufficient memory on requested size of "
    "9000000000 detected for tactic 0x0000000000000000."
]
# ultralytics/ultralytics 22271, on a Jetson.
ONLY_WARNINGS = [
    "W Tactic Device request: 600MB Available: 302MB. Device memory is insufficient to use tactic.",
    *PAST_THE_LIMIT,
]
# NVIDIA/TensorRT 4028 and 4658.
HARMLESS = [
    "E Error Code: 9: Skipping tactic 0xfe80445f7bb61a99 due to exception "
    "Assertion vol == 1 failed."
]
# NVIDIA/TensorRT 3748.
MYELIN = [
    "E 9: Skipping tactic 0x0000000000000000 due to exception "
    "[autotuner.cpp:get_best_tactics:1520] Autotuner: no tactics to implement operation:\n"
    f"  12: corrltn: {'conv_output-(bf16[1,64,32,32][]so[], mem_prop=0) | ' * 12}\n"
    "     | n_groups: 64  lpad: {1, 1}"
]
RANKS = [
    f"E {BUILD}Error Code 4: API Usage Error (IConditionalOutputLayer /If_OutputLayer: Must have "
    "inputs with equal ranks. In lowerShapes at /_src/optimizer/conditionalOutputNode.cpp:144)"
]
FULL_GPU = [*NEXT_LAYER, *SKIPPED_FOR_MEMORY, *NO_TACTIC]


def say(found, lines):
    for line in lines:
        logger_for(found).log(getattr(found.api.ILogger.Severity, SEVERITIES[line[0]]), line[2:])


@contextmanager
def failing_builder(lines_for):
    """The installed builder fails with `lines_for(config)`, if any. Gives each build's config."""
    found, configs = flavour.installed()[-1], []
    real = found.api.Builder.build_serialized_network

    def build(builder, network, config):
        configs.append(config)
        if lines := lines_for(config):
            return say(found, lines)
        return real(builder, network, config)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(found.api.Builder, "build_serialized_network", build)
        yield configs


def with_a_full_gpu(_converter, folder, spec):
    with failing_builder(lambda _: FULL_GPU):
        request = ConvertRequest(model=folder / "model.pt", folder=folder, spec=spec)
        return loop.convert(request, lambda message: None)
