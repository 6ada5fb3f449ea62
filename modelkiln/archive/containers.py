"""Unpacks a zip, a tar or a compressed file. Only plain files are written, inside one folder."""

from __future__ import annotations

import bz2
import gzip
import lzma
import re
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal

from modelkiln.archive import sizes
from modelkiln.archive.kind import ZIP_DAMAGE, ZIP_MAGIC, is_first_torch_format
from modelkiln.archive.wrong import zips
from modelkiln.archive.wrong.advice import damaged, quoted, with_code
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal

Form = Literal["zip", "tar", "gzip", "bzip2", "xz"]

_STREAMS: dict[Form, tuple[bytes, Callable[[Path], Any]]] = {
    "gzip": (rb"\x1f\x8b\x08", gzip.open),
    "bzip2": (rb"BZh[1-9]1AY&SY", bz2.open),
    "xz": (rb"\xfd7zXZ\0", lzma.open),
}
_DAMAGE = (*ZIP_DAMAGE, tarfile.TarError, OverflowError)
_CHUNK_BYTES = 1024**2
_ENCRYPTED, _UTF_8 = 0x1, 0x800
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_MOST_PART_BYTES, _MOST_NAME_BYTES = 255, 1024
_UNDECODED = re.compile("[\udc80-\udcff]")
"""Bytes of a name that are not UTF-8. They are spelt out, so that two names stay two."""
_UNPACK_IT = "Unpack it yourself, and upload the model alone."


@dataclass(frozen=True)
class Unpacked:
    files: dict[str, Path]
    links: list[str]
    """Left out, with anything else that is no plain file."""


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    """As declared, or 0. What is written is counted too."""
    open: Callable[[], IO[bytes] | None] | None


def form_of(suspect: Suspect) -> Form | None:
    """None also for a format that only happens to be a zip or a tar, such as a checkpoint."""
    head = suspect.head
    if head.startswith(ZIP_MAGIC):
        return None if zips.recognise(suspect) else "zip"
    if head[257:262] == b"ustar":
        return None if is_first_torch_format(head) else "tar"
    return next((form for form, (magic, _) in _STREAMS.items() if re.match(magic, head)), None)


def unpack(suspect: Suspect, form: Form, folder: Path, most_bytes: int) -> Unpacked:
    return _Unpacking(suspect, form, folder, most_bytes).run()


@dataclass
class _Unpacking:
    suspect: Suspect
    form: Form
    folder: Path
    most_bytes: int
    written: int = 0

    def run(self) -> Unpacked:
        found = Unpacked({}, [])
        for member in self._members():
            name = _inside(member.name)
            if not name or _is_litter(name):
                continue
            if member.open is None:
                found.links.append(name)
            else:
                found.files[name] = self._write(member, name)
        return found

    def _write(self, member: _Member, name: str) -> Path:
        self._check_room(member.size)
        lengths = [len(part) for part in name.encode().split(b"/")]
        if max(lengths) > _MOST_PART_BYTES or sum(lengths) + len(lengths) > _MOST_NAME_BYTES:
            raise self._refusal(f"has a name that is too long: {quoted(name)}.")
        path = self.folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                for chunk in self._chunks(member):
                    self._check_room(len(chunk))
                    self.written += file.write(chunk)
        except (FileExistsError, NotADirectoryError):
            raise self._refusal(f"has two entries for {quoted(name)}.") from None
        return path

    def _check_room(self, size: int) -> None:
        if self.written + size > self.most_bytes:
            raise sizes.too_many_bytes(self.suspect.subject, self.most_bytes)

    # These two are generators so that an error in writing, such as a full disk, is not damage.
    def _chunks(self, member: _Member) -> Iterator[bytes]:
        assert member.open is not None
        with self._reading():
            source = member.open()
            assert source is not None
            with source:
                yield from iter(partial(source.read, _CHUNK_BYTES), b"")

    def _members(self) -> Iterator[_Member]:
        with self._reading():
            if self.form == "zip":
                yield from self._of_zip()
            elif self.form == "tar":
                yield from self._of_tar()
            else:
                name = PurePosixPath(self.suspect.name("model.gz")).stem.lstrip(".") or "model"
                yield _Member(name, 0, partial(_STREAMS[self.form][1], self.suspect.path))

    def _of_zip(self) -> Iterator[_Member]:
        with zipfile.ZipFile(self.suspect.path) as archive:
            sizes.check_members(self.suspect.subject, len(archive.infolist()))
            for info in archive.infolist():
                if info.flag_bits & _ENCRYPTED:
                    raise self._refusal("is locked with a password.")
                if info.compress_type not in _ZIP_METHODS:
                    raise self._refusal("uses a rare compression, such as Deflate64.")
                is_link = stat.S_ISLNK(info.external_attr >> 16)
                name = "" if info.filename.endswith(("/", "\\")) else _zip_name(info)
                yield _Member(
                    name, info.file_size, None if is_link else partial(archive.open, info)
                )

    def _of_tar(self) -> Iterator[_Member]:
        with self.suspect.path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for count, _ in enumerate(archive, 1):
                sizes.check_members(self.suspect.subject, count)
            for info in archive:
                read = partial(archive.extractfile, info) if info.isfile() else None
                yield _Member("" if info.isdir() else info.name, info.size, read)
            file.seek(archive.offset)
            if any(file.read(tarfile.BLOCKSIZE)):  # tarfile takes a broken header for the end
                raise tarfile.ReadError("a header is cut short or damaged")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            what = f"starts as an archive ({self.form}), but is cut short or damaged."
            raise damaged(self.suspect, what, detail=error) from error

    def _refusal(self, what: str) -> Refusal:
        return Refusal(
            Code.UNRECOGNISED_FILE,
            f"{self.suspect.subject} is an archive that {what}",
            _UNPACK_IT,
            with_code(
                "For an ONNX file with external data, pack just those files:",
                "tar -cf model.tar model.onnx model.onnx.data",
            ),
        )


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write UTF-8 without saying so."""
    if not info.flag_bits & _UTF_8:
        with suppress(UnicodeError):
            return info.filename.encode("cp437").decode()
    return info.filename


def _inside(name: str) -> str:
    """As unzip does, drops whatever would lead out of the folder."""
    name = _UNDECODED.sub(lambda byte: f"%{ord(byte[0]) & 0xFF:02X}", name)
    name = "".join(c if c.isprintable() else "_" for c in name).replace("\\", "/")
    return "/".join(part for part in name.split("/") if part not in ("", ".", ".."))


def _is_litter(name: str) -> bool:
    *folders, last = name.split("/")
    return last.startswith("._") or bool({"__MACOSX", ".git", ".ipynb_checkpoints"} & {*folders})
