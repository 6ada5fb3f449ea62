"""The model of examples/, saved ahead of time because this process has no torch.

scripts/save_example.py writes it.
"""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

MODEL = Path(__file__).with_name("classifier.pt")
SHA256 = hashlib.sha256(MODEL.read_bytes()).hexdigest()
SPEC: dict[str, Any] = json.loads(Path(__file__).with_name("spec.json").read_text())
