"""Saves the model of examples/ for the dashboard to offer. Run it when that model changes."""

import io
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
TARGET = ROOT / "app/dashboard/example"

if __name__ == "__main__":
    model = TARGET / "classifier.pt"
    subprocess.run([sys.executable, ROOT / "examples/small_model.py", model], check=True)
    with (
        zipfile.ZipFile(io.BytesIO(model.read_bytes())) as saved,
        zipfile.ZipFile(model, "w") as kept,
    ):
        for member in saved.infolist():
            if not member.filename.endswith(".debug_pkl"):  # these name the saver's own folders
                kept.writestr(zipfile.ZipInfo(member.filename), saved.read(member))
    shutil.copy(ROOT / "examples/spec.json", TARGET)
