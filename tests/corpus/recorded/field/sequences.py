"""Speech, text and time series, with caches, masks and state.

Where a case widens `tolerance`, it is for what bf16 must lose.
"""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from recording import case, described, maker, record
from registry import Input
from torch import Tensor, nn


def speech(length: int, level: float) -> Tensor:
    """A voice's harmonics in syllables, over a room's hiss, at 16 kHz. Its peak is `level`."""
    time = torch.arange(length) / 16000
    phase = 2 * math.pi * (130 * time + 2 * torch.sin(9 * time))
    voice = sum(torch.sin(k * phase + 6 * torch.rand(())) / k**1.5 for k in range(1, 25))
    sound = voice * torch.sin(20 * time + 0.5).clamp(min=0) + 0.003 * torch.randn(length)
    return (sound / sound.abs().max() * level)[None]


def mel_filters(bins: int, bands: int) -> Tensor:
    edges = 700 * (torch.linspace(0.03, math.log(1 + 8000 / 700), bands + 2).exp() - 1)
    hertz = torch.linspace(0, 8000, bins)[:, None]
    rising = (hertz - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - hertz) / (edges[2:] - edges[1:-1])
    return torch.minimum(rising, falling).clamp(min=0)


def fourier_rows(size: int) -> Tensor:
    angles = torch.arange(size // 2 + 1.0).outer(torch.arange(size)) % size * 2 * math.pi / size
    return (torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(size))[:, None]


@case(
    "pcm_speaker_embedding",
    Input("pcm", [1, 4000], min_shape=[1, 1600], max_shape=[1, 8000]),
    spec={"precision": "fp16"},
)
class PcmSpeakerEmbedding(nn.Module):
    """Takes samples at their 16-bit scale, as front ends in Kaldi's manner do."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fourier", fourier_rows(128))
        self.register_buffer("mels", mel_filters(65, 16))
        self.frames, self.out = nn.Conv1d(16, 24, 3), nn.Linear(48, 16)

    def forward(self, pcm: Tensor) -> Tensor:
        real, imaginary = F.conv1d(pcm[:, None], self.fourier, stride=80).chunk(2, 1)
        bands = (self.mels.t() @ (real**2 + imaginary**2)).clamp(min=1.0).log()
        x = self.frames(bands - bands.mean(2, keepdim=True)).relu()
        return F.normalize(self.out(torch.cat([x.mean(2), x.std(2)], 1)))

    @staticmethod
    def calls():
        return [(speech(n, level).round(),) for n, level in ((4000, 3000), (7777, 24000))]


@case(
    "log_mel_encoder",
    Input("audio", [1, 16000], low=-1, high=1, min_shape=[1, 8000], max_shape=[1, 160000]),
    how="trace",
    spec={"precision": "fp16"},
)
class LogMelEncoder(nn.Module):
    """A log-mel front end with a floor under its peak. It is heavy, so it gets few tests."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(400))
        self.register_buffer("mels", mel_filters(201, 40).t() / 40)
        self.first, self.second = nn.Conv1d(40, 192, 3, 1, 1), nn.Conv1d(192, 192, 3, 2, 1)

    def forward(self, audio: Tensor) -> Tensor:
        spectrum = torch.stft(audio, 400, 160, window=self.window, return_complex=True)
        logs = (self.mels @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        logs = (torch.maximum(logs, logs.max() - 8) + 4) / 4
        return F.gelu(self.second(F.gelu(self.first(logs))))

    @staticmethod
    def calls():
        padded = F.pad(speech(9000, 0.1), (0, 7000))
        return [(speech(16000, 0.6),), (padded,), (speech(12000, 0.01),)]


@case(
    "running_mean_wake_word",
    Input("bands", [1, 20], low=-20, high=20),
    spec={"precision": "fp16", "state": "explicit"},
)
class RunningMeanWakeWord(nn.Module):
    """Takes a slow running mean off each frame of log energies. The calls span 15 seconds."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.full((1, 20), -9.0))
        self.register_buffer("hidden", torch.zeros(1, 16))
        self.cell, self.out = nn.GRUCell(20, 16), nn.Linear(16, 3)

    def forward(self, bands: Tensor) -> Tensor:
        self.mean = 0.998 * self.mean + 0.002 * bands
        self.hidden = self.cell(bands - self.mean, self.hidden)
        return self.out(self.hidden)

    @staticmethod
    def calls():
        room = torch.linspace(-6, -12, 20)
        return [(room + 0.5 * torch.randn(1, 20) + 3 * (n % 200 < 30),) for n in range(1500)]


@case("chunked_conformer", Input("chunk", [1, 4, 16]), spec={"state": "explicit"})
class ChunkedConformer(nn.Module):
    """Attention over a cache that grows to 24 frames, a causal convolution, and a position."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("memory", torch.zeros(1, 0, 16))
        self.register_buffer("tail", torch.zeros(1, 16, 4))
        self.register_buffer("rates", 100.0 ** -(torch.arange(8) / 8))
        self.position = 0
        self.query, self.pairs = nn.Linear(16, 16), nn.Linear(16, 32)
        self.conv, self.norm = nn.Conv1d(16, 16, 5, groups=16), nn.LayerNorm(16)

    def forward(self, chunk: Tensor) -> Tensor:
        angles = (torch.arange(4) + self.position)[:, None] * self.rates
        x = self.norm(chunk) + torch.cat([angles.sin(), angles.cos()], 1)
        self.position += 4
        seen = torch.cat([self.memory, x], 1)
        self.memory = seen[:, -24:]
        keys, values = self.pairs(seen).chunk(2, 2)
        x = x + F.scaled_dot_product_attention(self.query(x), keys, values)
        frames = torch.cat([self.tail, x.transpose(1, 2)], 2)
        self.tail = frames[:, :, -4:]
        return x + F.silu(self.conv(frames)).transpose(1, 2)

    @staticmethod
    def calls():
        return [(torch.randn(1, 4, 16) * 3 - 8,) for _ in range(400)]


def cache(name: str) -> Input:
    return Input(
        name,
        [2, 2, 12, 8],
        min_shape=[1, 2, 0, 8],
        max_shape=[2, 2, 496, 8],
        axes=["batch", None, "past", None],
    )


@case(
    "grouped_query_decoder",
    Input("ids", [2, 4], "int64", 0, 499, [1, 1], [2, 16], axes=["batch", "new"]),
    Input("mask", [2, 16], "int64", 0, 1, [1, 1], [2, 512], ["batch", "past + new"], values="mask"),
    cache("keys"),
    cache("values"),
    spec={"precision": "fp16"},
)
class GroupedQueryDecoder(nn.Module):
    """Rotary positions counted from the mask, for prompts that are padded on the left."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.project = nn.Embedding(500, 32), nn.Linear(32, 64, bias=False)
        self.words.weight.data *= 0.02
        self.mix = nn.Linear(32, 32, bias=False)
        self.register_buffer("rates", 10000.0 ** -(torch.arange(4) / 4))

    def normed(self, x: Tensor) -> Tensor:
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()

    def turned(self, x: Tensor, angles: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    def forward(self, ids: Tensor, mask: Tensor, keys: Tensor, values: Tensor):
        past, x = keys.size(2), self.words(ids)
        angles = (mask.cumsum(1) - 1).clamp(min=0)[:, None, past:, None] * self.rates
        heads = self.project(self.normed(x)).unflatten(2, [8, 8]).transpose(1, 2)
        q, k, v = heads.split([4, 2, 2], 1)
        keys, values = torch.cat([keys, self.turned(k, angles)], 2), torch.cat([values, v], 2)
        places = torch.arange(mask.size(1))
        visible = (places <= places[past:, None]) & (mask[:, None, None] == 1)
        scores = self.turned(q, angles) @ keys.repeat_interleave(2, 1).transpose(2, 3) / 8**0.5
        weights = (scores + (~visible).float() * -3.4028234663852886e38).softmax(-1)
        x = x + self.mix((weights @ values.repeat_interleave(2, 1)).transpose(1, 2).flatten(2))
        return self.normed(x) @ self.words.weight.t(), keys, values

    @staticmethod
    def calls():
        made = []
        for past, new in ((0, 9), (9, 1), (480, 1), (300, 16)):
            mask = torch.ones(2, past + new, dtype=torch.int64)
            mask[1, :5] = 0
            made.append((torch.randint(500, (2, new)), mask, *torch.randn(2, 2, 2, past, 8) * 0.6))
        return made


class BucketedReranker(nn.Module):
    """An encoder layer whose attention has a learned bias for each logarithmic distance."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.bias = nn.Embedding(1000, 16), nn.Embedding(32, 2)
        self.project, self.out = nn.Linear(16, 48), nn.Linear(16, 1)

    def forward(self, ids: Tensor, attention_mask: Tensor):
        places = torch.arange(ids.size(1))
        apart = places[None] - places[:, None]
        far = 8 + ((apart.abs().float() / 8).log() / math.log(128 / 8) * 8).long()
        buckets = (apart > 0) * 16 + torch.where(apart.abs() < 8, apart.abs(), far.clamp(max=15))
        bias = self.bias(buckets).permute(2, 0, 1) + (1.0 - attention_mask[:, None, None]) * -1e4
        x = self.words(ids)
        q, k, v = self.project(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
        kept = attention_mask[..., None]
        pooled = (x * kept).sum(1) / kept.sum(1).clamp(min=1)
        return self.out(pooled), pooled


@maker
def bucketed_reranker(stem: Path) -> None:
    def pairs(*lengths: int):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        return torch.randint(1, 1000, mask.shape) * mask, mask

    model = BucketedReranker().eval()
    free = {0: torch.export.Dim("batch", max=4), 1: torch.export.Dim("tokens", min=2, max=160)}
    program = torch.export.export(model, pairs(24, 9), dynamic_shapes=[free, free])
    torch.export.save(program, f"{stem}.pt2")
    inputs = [
        Input(name, [2, 24], "int64", min_shape=[1, 2], max_shape=[4, 160])
        for name in ("ids", "attention_mask")
    ]
    calls = [pairs(17), pairs(160, 65, 33, 4), pairs(129, 128)]
    record(stem, described(inputs, precision="bf16"), model, calls, tolerance=0.1)


@case(
    "nucleus_filter",
    Input("logits", [2, 2000], min_shape=[1, 2000], max_shape=[4, 2000]),
    Input("history", [2, 20], "int64", 0, 1999, [1, 1], [4, 128]),
    Input("temperature", [1], low=0.1, high=2),
)
class NucleusFilter(nn.Module):
    """A penalty on repeats, a temperature, and the fewest words that hold 90% of the chance."""

    def forward(self, logits: Tensor, history: Tensor, temperature: Tensor) -> Tensor:
        used = logits.gather(1, history)
        logits = logits.scatter(1, history, torch.where(used < 0, used * 1.2, used / 1.2))
        ordered, order = (logits / temperature).sort(1, descending=True)
        chances = ordered.softmax(1)
        dropped = chances.cumsum(1) - chances > 0.9
        dropped = dropped.scatter(1, order, dropped)
        return (logits / temperature).masked_fill(dropped, -math.inf).softmax(1)

    @staticmethod
    def calls():
        return [
            (torch.randn(rows, 2000) * 3, torch.randint(40, (rows, 60)), torch.tensor([heat]))
            for rows, heat in ((1, 0.7), (4, 1.0), (2, 0.2))
        ]


@case(
    "ctc_line_reader",
    Input(
        "columns", [2, 30, 12], min_shape=[1, 4, 12], max_shape=[4, 80, 12], axes=["n", "t", None]
    ),
    Input("widths", [2], "int64", 1, None, [1], [4], ["n"], values="lengths", into="t"),
)
class CtcLineReader(nn.Module):
    """A packed two-way LSTM, with greedy CTC decoding and each line's confidence."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(12, 16, batch_first=True, bidirectional=True)
        self.letters = nn.Linear(32, 11)
        self.letters.weight.data *= 20

    def forward(self, columns: Tensor, widths: Tensor):
        packed = nn.utils.rnn.pack_padded_sequence(columns, widths, True, False)
        x, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], True, 0.0, columns.size(1))
        chance, best = self.letters(x).log_softmax(2).max(2)
        inside = torch.arange(x.size(1)) < widths[:, None]
        kept = inside & (best != 0) & (best != F.pad(best, (1, 0))[:, :-1])
        text = torch.zeros(x.size(0), x.size(1) + 1, dtype=torch.int64)
        text = text.scatter(1, kept.cumsum(1) * kept, best * kept)[:, 1:]
        return text, kept.sum(1), ((chance * inside).sum(1) / widths).exp()

    @staticmethod
    def calls():
        return [
            (torch.randn(len(widths), 40, 12).repeat_interleave(2, 1), torch.tensor(widths))
            for widths in ([80], [12, 80, 12, 1], [33, 50])
        ]


@case(
    "wrist_pulse",
    Input("light", [1, 256], low=0, high=262143),
    spec={"target": "executorch"},
)
class WristPulse(nn.Module):
    """A pulse of a few hundred counts rides on an optical sensor's large steady reading."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(256))
        self.register_buffer("rates", torch.arange(7.0, 36) * 25 * 60 / 256)
        self.quality = nn.Sequential(nn.Conv1d(1, 4, 9, 4), nn.GELU(), nn.Conv1d(4, 1, 9, 4))

    def forward(self, light: Tensor):
        x = (light - light.mean(1, keepdim=True)) / (light.std(1, keepdim=True) + 1e-3)
        power = torch.fft.rfft(x * self.window).abs()[:, 7:36] ** 2
        share = power / (power.sum(1, keepdim=True) + 1e-6)
        return (share * self.rates).sum(1), self.quality(x[:, None]).mean(2).sigmoid()

    @staticmethod
    def calls():
        time = torch.arange(256) / 25
        return [
            ((steady + size * torch.sin(rate * time) + 8 * torch.randn(1, 256)).round(),)
            for steady, size, rate in ((90000, 400, 7.0), (210000, 60, 15.0))
        ]


class PatchForecaster(nn.Module):
    """Normalises each series by its own mean and spread, and forecasts the change from its end."""

    def __init__(self) -> None:
        super().__init__()
        self.patches, self.out = nn.Conv1d(1, 16, 16, 8), nn.Linear(16 * 11, 24)

    def forward(self, series: Tensor) -> Tensor:
        mean = series.mean(1, keepdim=True)
        spread = (series.var(1, keepdim=True, unbiased=False) + 1e-5).sqrt()
        x = F.gelu(self.patches(((series - mean) / spread)[:, None]))
        return self.out(x.flatten(1)) * spread


@maker
def patch_forecaster(stem: Path) -> None:
    model, day = PatchForecaster().eval(), torch.sin(torch.arange(96) * math.pi / 12)
    levels = ((20, 5), (230, 2), (50, 0.05))  # a room's warmth, and the mains' volts and hertz
    calls = [(level + swing * (day + 0.3 * torch.randn(4, 96)),) for level, swing in levels]
    free = {"series": {0: "batch"}}
    torch.onnx.export(
        model, calls[0], f"{stem}.onnx", input_names=["series"], dynamic_axes=free, dynamo=False
    )
    series = Input("series", [4, 96], min_shape=[1, 96], max_shape=[32, 96])
    record(stem, described([series], precision="bf16"), model, calls, tolerance=0.1)


@case(
    "kalman_box_tracker",
    Input("box", [4], low=0, high=1920),
    Input("seen", [], "bool"),
    spec={"state": "explicit"},
)
class KalmanBoxTracker(nn.Module):
    """One track at a steady speed, which coasts through frames with no detection."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("covariance", torch.eye(8) * 1e4)
        self.register_buffer("motion", torch.eye(8) + torch.diag(torch.ones(4), 4))

    def forward(self, box: Tensor, seen: Tensor):
        mean = self.motion @ self.mean
        covariance = self.motion @ self.covariance @ self.motion.t() + 0.01 * torch.eye(8)
        if bool(seen):
            gain = covariance[:, :4] @ torch.linalg.inv(covariance[:4, :4] + 4 * torch.eye(4))
            mean = mean + gain @ (box - mean[:4])
            covariance = covariance - gain @ covariance[:4]
        self.mean, self.covariance = mean, covariance
        return mean[:4], mean[4:], covariance.diagonal()[:4].sqrt()

    @staticmethod
    def calls():
        start, speed = torch.tensor([300.0, 500, 80, 190]), torch.tensor([6, -1.5, 0.2, 0.4])
        return [(start + n * speed + torch.randn(4), torch.tensor(n % 40 < 30)) for n in range(150)]
