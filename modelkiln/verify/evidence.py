"""What a failed `verify` leaves in the job's folder, for the child that looks into it."""

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np

from modelkiln.graph.feeds import Array, Feed


def candidate(job: Path) -> Path:
    """Holds the graph that is being verified."""
    return job / "scratch/candidate"


def float32_folder(job: Path) -> Path:
    return job / "scratch/float32"


def before_lowering(job: Path) -> Path:
    """The verified graph in float32, which is the published one unless that was lowered."""
    file = float32_folder(job) / "model.onnx"
    return file if file.exists() else job / "model.onnx"


def leave(folder: Path, feed: Feed, wanted: Array | None) -> None:
    np.savez(folder / "feed.npz", *feed.values())
    if wanted is not None:
        np.save(folder / "wanted.npy", wanted)


def keep_candidate(job: Path) -> None:
    """Later rounds must not replace the graph of the failure that is reported."""
    if candidate(job).exists():
        shutil.rmtree(job / "scratch/lost", ignore_errors=True)
        candidate(job).rename(job / "scratch/lost")


def failed(job: Path) -> Path:
    return lost if (lost := job / "scratch/lost").exists() else candidate(job)


def feed_in(folder: Path, names: list[str]) -> Feed | None:
    if not (folder / "feed.npz").exists():
        return None
    with np.load(folder / "feed.npz") as arrays:
        return {name: arrays[f"arr_{index}"] for index, name in enumerate(names)}


def wanted_in(folder: Path) -> Array:
    wanted: Array = np.load(folder / "wanted.npy")
    return wanted
