"""What a job that succeeds pays for diagnosis: its nodes' lines, traps, and the empty case."""

import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torchvision

from benchmarks.lifting import job, quiet, traces
from modelkiln.graph import origins
from modelkiln.sources.script_program import Site
from modelkiln.sources.torchscript import TorchScriptSource
from modelkiln.verify import mask_inputs
from tests import making

ROUNDS = 7
LEFT_OUT = (
    (Site, "chain", list),
    (origins, "notes", dict),
    (TorchScriptSource, "traps", list),
    (mask_inputs, "feeds", list),
)


def seconds(path, *, bare):
    with ExitStack() as patches:
        for owner, name, empty in LEFT_OUT if bare else ():
            patches.enter_context(mock.patch.object(owner, name, lambda *_, empty=empty: empty()))
        start = time.process_time()
        job(path)
        return time.process_time() - start


def main():
    quiet()
    total = Counter()
    with tempfile.TemporaryDirectory() as folder:
        scripted = making.scripted(torchvision.models.resnet18().eval(), Path(folder, "s.pt"))
        for name, path in (*traces(folder), ("resnet18, scripted", scripted)):
            pairs = [(seconds(path, bare=False), seconds(path, bare=True)) for _ in range(ROUNDS)]
            whole, bare = map(min, zip(*pairs, strict=True))
            total.update(whole=whole, bare=bare)
            print(f"{name}: {whole:.2f} s, and {bare:.2f} s without; ratio {whole / bare:.3f}")
    print(f"in all, ratio {total['whole'] / total['bare']:.3f} (the aim: under 1.05)")


if __name__ == "__main__":
    main()
