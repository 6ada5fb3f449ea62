"""What the tests of diagnosis share."""

import inspect
import subprocess
import sys
import zipfile


def line_of(text, owner):
    lines, start = inspect.getsourcelines(owner)
    return next(start + index for index, line in enumerate(lines) if text in line)


def reproduced(result):
    """Runs the reproducer's script where modelkiln cannot be imported."""
    with zipfile.ZipFile(result.out / result.report.failure.reproducer) as archive:
        archive.extractall(folder := result.out / "unpacked")
    (folder / "modelkiln.py").write_text("raise SystemExit(99)")
    command = [sys.executable, "reproduce.py"]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return ended.returncode, ended.stdout + ended.stderr
