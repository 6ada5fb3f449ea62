"""The inputs that transformers' models take, by the names that all of its architectures share.

A config says what an input holds, and seldom how it is laid out. So each function gives the layouts
that are in use, the likeliest first, and the model itself says which one it takes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from modelkiln.sources.arrays import type_name
from modelkiln.sources.base import DynamicAxis, KnownInput
from modelkiln.sources.pretrained.calls import Call

BATCH = DynamicAxis("batch_size", 1, 1, 8)
MASK = {"values": "mask"}
Layout = list[KnownInput]

_USUAL_TOKENS, _MOST_TOKENS, _USUAL_SIDE = 128, 512, 224
_SAMPLES_A_SECOND, _FRAMES_A_SECOND, _USUAL_SECONDS, _MOST_SECONDS = 16_000, 100, 2, 10
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length")


@dataclass(frozen=True)
class Modalities:
    call: Call
    preprocessor: Mapping[str, Any]

    def layouts(self) -> Iterator[Layout]:
        """Those of its main input alone, and then those of a text and an image together."""
        takes = self.call.parameters
        main = self.call.module.main_input_name
        names = [main] if isinstance(main, str) else list(main)
        for name in dict.fromkeys((*names, *_OF)):
            if name in takes and name in _OF:
                yield from _OF[name](self)
        if {"input_ids", "pixel_values"} <= takes:
            for batch in (replace(BATCH, name="image_batch_size"), BATCH):
                yield from (text + image for text in self.text() for image in self.image(batch))

    @property
    def float_type(self) -> str:
        return type_name(next(p for p in self.call.model.parameters() if p.is_floating_point()))

    def stated(self, *names: str, part: str = "") -> Any:
        """Gives the first of those settings that the config has, or its part of that name."""
        config = self.call.model.config
        parts = [own for key in config.sub_configs if part in key if (own := getattr(config, key))]
        found = (getattr(each, name, None) for name in names for each in (*parts, config))
        return next((value for value in found if value and value != -1), None)

    def most_positions(self, side: str) -> int | None:
        """Gives the longest sequence of the encoder or of the decoder, if the config has one."""
        own = f"max_{'source' if side == 'encoder' else 'target'}_positions"
        part = side if any(side in key for key in self.call.model.config.sub_configs) else "text"
        most = self.stated(own, f"max_{side}_position_embeddings", *_POSITIONS, part=part)
        # Past this, some rotary embeddings change their frequencies with the length.
        rope = self.stated("rope_parameters", part=part) or {}
        if rope.get("rope_type") == "longrope":
            most = rope.get("original_max_position_embeddings", most)
        return int(most) if most else None

    def tokens(self, name: str, axis: DynamicAxis, module: Any) -> KnownInput:
        size = self.stated("vocab_size", part="text") or self.stated("num_hash_buckets")
        with suppress(NotImplementedError, AttributeError):
            size = module.get_input_embeddings().num_embeddings
        return KnownInput(name, "int64", (BATCH, axis), {"low": 0, "high": (size or 2) - 1})

    def text(self) -> Iterator[Layout]:
        most = min(self.most_positions("encoder") or _MOST_TOKENS, _MOST_TOKENS)
        axis = DynamicAxis("sequence_length", min(_USUAL_TOKENS, most), 1, most)
        layout = [self.tokens("input_ids", axis, self.call.module), *self._mask(axis)]
        kinds = self.stated("type_vocab_size", part="text")
        if "token_type_ids" in self.call.parameters and isinstance(kinds, int) and kinds > 1:
            bounds = {"low": 0, "high": kinds - 1}
            layout.append(KnownInput("token_type_ids", "int64", (BATCH, axis), bounds))
        yield layout

    def image(self, batch: DynamicAxis = BATCH) -> Iterator[Layout]:
        channels = self.stated("num_channels", part="vision") or 3
        crops = self.preprocessor.get("do_center_crop", True) and self.preprocessor.get("crop_size")
        sizes = (crops, self.preprocessor.get("size"), self.stated("image_size", part="vision"))
        frames = self.stated("num_frames", part="vision")
        for size in dict.fromkeys(filter(None, map(_sides, (*sizes, _USUAL_SIDE)))):
            sides = [
                DynamicAxis(n, s, s, s) for n, s in zip(("height", "width"), size, strict=True)
            ]
            for between in ([frames, channels], [channels])[not frames :]:
                yield [KnownInput("pixel_values", self.float_type, (batch, *between, *sides))]

    def waveform(self) -> Iterator[Layout]:
        rate = self.preprocessor.get("sampling_rate") or _SAMPLES_A_SECOND
        axis = DynamicAxis("num_samples", _USUAL_SECONDS * rate, 1, _MOST_SECONDS * rate)
        for between in ((), (self.stated("audio_channels") or 1,)):
            item = KnownInput("input_values", self.float_type, (BATCH, *between, axis))
            yield [item, *self._mask(axis, is_optional=True)]
        if (bins := self.stated("num_mel_bins")) and (frames := self.stated("max_length")):
            yield [KnownInput("input_values", self.float_type, (BATCH, frames, bins))]

    def spectrogram(self) -> Iterator[Layout]:
        names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
        bins = self.stated(*names) or self.preprocessor.get("feature_size") or 80
        seconds = (_USUAL_SECONDS, _MOST_SECONDS)
        usual, most = (each * _FRAMES_A_SECOND for each in seconds)
        axis = DynamicAxis("num_frames", usual, 1, most)
        for shape in ((axis, bins), (bins, axis)):
            item = KnownInput("input_features", self.float_type, (BATCH, *shape))
            yield [item, *self._mask(axis, is_optional=True)]
        positions = self.most_positions("encoder")  # one for two frames, after a strided layer
        for frames in filter(None, (self.preprocessor.get("nb_max_frames"), 2 * (positions or 0))):
            yield [KnownInput("input_features", self.float_type, (BATCH, bins, frames))]

    def _mask(self, axis: DynamicAxis, *, is_optional: bool = False) -> Layout:
        """A model of audio that was trained without one must not be given one."""
        is_given = not is_optional or self.preprocessor.get("return_attention_mask")
        has_mask = is_given and "attention_mask" in self.call.parameters
        return [KnownInput("attention_mask", "int64", (BATCH, axis), MASK)] if has_mask else []


_OF: dict[str, Any] = {
    "input_ids": Modalities.text,
    "pixel_values": Modalities.image,
    "input_values": Modalities.waveform,
    "input_features": Modalities.spectrogram,
}
NAMES = tuple(_OF)


def _sides(size: Any) -> tuple[int, int] | None:
    if isinstance(size, dict):
        edge = size.get("shortest_edge")
        size = [size.get("height") or edge, size.get("width") or edge]
    height, width = (size[0], size[-1]) if isinstance(size, list | tuple) and size else (size, size)
    return (
        (height, width) if all(type(side) is int and side > 0 for side in (height, width)) else None
    )
