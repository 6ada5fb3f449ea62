"""Follows a page as its reader would, in a folder that stands for a clone after `make install`.

| A block | Is |
| --- | --- |
| that starts with a comment such as `# spec.yaml` | saved as that file |
| of `sh` or `python` | run, in one shell whose variables and functions last |
| with `# keeps running` | started in a terminal of its own, and waited for until it is ready |
| with `# exits with N` | expected to; with `… if`, it may also succeed |
| with `# needs a GPU` | run over the stand-ins for TensorRT's runtime and for trtexec |
| of `text` | lines that the last command must have printed, in which `…` is any text |
"""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from modelkiln import Report
from tests.bundles.test_device import order_of
from tests.docs.pages import FENCE
from tests.running import ROOT, environment, eventually
from tests.servers import free_port
from tests.validate.conftest import Gpu

BIN = Path(sys.executable).parent
READY = re.compile("Listening|is ready|Serving HTTP")


class Reader:
    def __init__(self, folder, **urls):
        """`urls` take the place of the servers that the page makes up."""
        self.folder, self._urls, self._terminals = folder, urls, ExitStack()
        self._ports = {"8000": str(free_port()), "9000": str(free_port())}
        self._own = folder / ".reader"
        self._own.mkdir()
        (self._own / "state").write_text("")
        shutil.copy(ROOT / "Makefile", folder)
        shutil.copytree(ROOT / "examples", folder / "examples")
        (folder / ".venv").symlink_to(BIN.parent)
        quickstart = folder / "examples/quickstart.py"
        quickstart.write_text(self._adapted(quickstart.read_text()))
        self._environment = environment(port=self._ports["8000"]) | {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._terminals.close()

    def follow(self, page):
        printed = ""
        for language, text in FENCE.findall(self._adapted(page)):
            if file := re.match(r"# (\w+\.\w+)\n", text):
                (self.folder / file[1]).write_text(text)
            elif language == "text":
                for line in text.splitlines():
                    assert re.search(".*".join(map(re.escape, line.split("…"))), printed), printed
            elif "# keeps running" in text:
                self.start(text)
            else:
                assert language in ("sh", "python"), f"nothing uses this block: {text}"
                printed = self.run(text if language == "sh" else f"python - <<'END'\n{text}END")

    def run(self, commands):
        state, status = self._own / "state", re.search(r"# exits with (\d)( if)?", commands)
        if "# needs a GPU" in commands:
            commands = f"(\nPATH={self._stand_ins(commands)}:$PATH\n{commands}\n)"
        script = f"trap '{{ export -p; declare -f; }} > {state}' EXIT\n{commands}"
        with self._shell(script, subprocess.PIPE) as shell:
            printed = shell.communicate()[0]
        allowed = {int(status[1]), *([0] if status[2] else [])} if status else {0}
        assert shell.returncode in allowed, f"{commands}\n{printed}"
        return printed

    def start(self, command):
        log = self._own / f"{len(list(self._own.iterdir()))}.log"
        command = command.replace("make run", "make --old-file=install run")
        with log.open("w") as file:
            shell = self._terminals.enter_context(self._shell(command, file))
        self._terminals.callback(os.killpg, shell.pid, signal.SIGTERM)
        eventually(lambda: shell.poll() is not None or READY.search(log.read_text()))
        assert shell.poll() is None, log.read_text()

    def _shell(self, script, output):
        return subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", f". {self._own}/state\n{script}"],
            cwd=self.folder,
            env=self._environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def _adapted(self, text):
        for name, url in self._urls.items():
            text = re.sub(f"(MODELKILN_{name.upper()})=.*", rf"\1='{url}'", text)
        return re.sub(r"\b[89]000\b", lambda port: self._ports[port[0]], text)

    def _stand_ins(self, commands):
        """A folder of programs. Each engine is the stand-in's, for the model converted last."""
        newest = max(self.folder.glob("out/*/report.json"), key=lambda file: file.stat().st_mtime)
        inputs = Report.model_validate_json(newest.read_bytes()).inputs
        engine = Gpu().engine(order_of(newest.with_name("model.onnx"), *inputs))
        for name in (".reader/engine", *re.findall(r'"(\w+\.engine)"', commands)):
            (self.folder / name).write_bytes(engine)
        python = f'PYTHONPATH={ROOT} exec {sys.executable} -m tests.docs.without_gpu "$@"'
        trtexec = (
            f'echo "[TensorRT v100300]"; [ "$1" = --help ] || cp {self._own}/engine model.engine'
        )
        for name, script in {"python": python, "python3": python, "trtexec": trtexec}.items():
            (self._own / name).write_text(f"#!/bin/sh\n{script}\n")
            (self._own / name).chmod(0o755)
        return self._own
