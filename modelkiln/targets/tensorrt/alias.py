"""Gives TensorRT-RTX's library the name by which its parser opens it.

The parser aborts at any plugin unless it can open `libtensorrt_rtx.so`, and the wheel has only
`libtensorrt_rtx.so.1`. A symlink would have to be on LD_LIBRARY_PATH before the process starts.
An empty library that has the first name and needs the second works in any process: the loader
finds it by that name, and finds symbols in what it needs.
"""

from __future__ import annotations

import ctypes
import os
import re
import struct
from contextlib import suppress
from pathlib import Path

_HEADER, _SEGMENT, _ENTRY, _SYMBOL = 64, 56, 16, 24
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_NEEDED, _STRTAB, _SYMTAB, _STRSZ, _SYMENT, _SONAME = 1, 5, 6, 10, 11, 14
_SHARED_OBJECT, _READ_WRITE = 3, 6


def provide(module: str) -> None:
    """Does nothing if that name opens already, or if no versioned library of it is loaded."""
    name = f"lib{module}.so"
    mapped = re.search(rf"/.*/({re.escape(name)}\.\d+)$", Path("/proc/self/maps").read_text(), re.M)
    if mapped is None:
        return
    with suppress(OSError):
        ctypes.CDLL(name, os.RTLD_NOLOAD)
        return
    with suppress(OSError), os.fdopen(os.memfd_create(name), "wb") as file:
        with Path(mapped[0]).open("rb") as real:
            file.write(_library(name, mapped[1], like=real.read(_HEADER)))
        file.flush()
        # The loader remembers this path, so it must not be one that another library may use.
        ctypes.CDLL(f"/proc/self/fd/./{file.fileno()}")


def _library(name: str, needs: str, like: bytes) -> bytes:
    """A 64-bit ELF file for the same processor as `like`, with no code and no symbols."""
    names = f"\0{name}\0{needs}\0".encode()
    dynamic = _HEADER + 3 * _SEGMENT
    symbols = dynamic + 7 * _ENTRY
    strings = symbols + _SYMBOL
    entries = {_SONAME: 1, _NEEDED: len(name) + 2, _STRTAB: strings, _STRSZ: len(names)}
    entries |= {_SYMTAB: symbols, _SYMENT: _SYMBOL, 0: 0}
    segments = [(_LOAD, 0, strings + len(names)), (_DYNAMIC, dynamic, 7 * _ENTRY), (_STACK, 0, 0)]
    header = like[:16] + struct.pack("<H", _SHARED_OBJECT) + like[18:24]
    header += struct.pack("<3QI6H", 0, _HEADER, 0, 0, _HEADER, _SEGMENT, len(segments), 0, 0, 0)
    return b"".join(
        [
            header,
            *(
                struct.pack("<2I6Q", kind, _READ_WRITE, start, start, start, size, size, 2**16)
                for kind, start, size in segments
            ),
            *(struct.pack("<2Q", *entry) for entry in entries.items()),
            bytes(_SYMBOL),
            names,
        ]
    )
