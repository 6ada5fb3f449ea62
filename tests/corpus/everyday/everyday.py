"""Everyday models with their pre- and post-processing: images, audio, text, graphs, rankings and
time series.
"""

import math
from enum import Enum
from typing import NamedTuple

import torch
from registry import Input, case
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import ops


@case(
    "letterbox_gray_canvas",
    Input("frame", [90, 160, 3], "uint8", 0, 255, [24, 24, 3], [240, 320, 3]),
)
class LetterboxGrayCanvas(nn.Module):
    """Fits a BGR frame on a square gray canvas, and returns what is needed to map boxes back."""

    def __init__(self) -> None:
        super().__init__()
        self.side = 96
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, frame: Tensor) -> tuple[Tensor, float, tuple[int, int]]:
        assert frame.dim() == 3 and frame.size(2) == 3, "expected an HWC frame"
        height, width = frame.shape[:2]
        image = frame.flip(-1).permute(2, 0, 1).float()
        ratio = min(self.side / height, self.side / width, 1.0)
        new_height, new_width = int(round(height * ratio)), int(round(width * ratio))
        if ratio < 1.0:
            image = F.interpolate(
                image[None], size=[new_height, new_width], mode="bilinear", align_corners=False
            )[0]
        top, left = (self.side - new_height) // 2, (self.side - new_width) // 2
        canvas = image.new_full([3, self.side, self.side], 114.0)
        canvas[:, top : top + new_height, left : left + new_width] = image
        canvas.div_(255).sub_(self.mean).div_(self.std)
        return canvas.unsqueeze(0), ratio, (left, top)


class Detections(NamedTuple):
    boxes: Tensor
    scores: Tensor
    labels: Tensor


@case(
    "two_level_anchor_detector",
    Input("image", [1, 3, 64, 96], "float32", 0, 1, [1, 3, 32, 32], [1, 3, 128, 128]),
)
class TwoLevelAnchorDetector(nn.Module):
    """Decodes two levels of anchors in place, then suppresses overlaps class by class."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList([nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 8, 3, 2, 1)])
        self.head = nn.Conv2d(8, 2 * 8, 1)
        nn.init.normal_(self.head.weight, std=1.5)
        self.strides = [8, 16]
        self.register_buffer(
            "anchors", torch.tensor([[[10.0, 13.0], [16.0, 30.0]], [[30.0, 61.0], [62.0, 45.0]]])
        )

    def decode(self, raw: Tensor, level: int) -> Tensor:
        _, _, rows, columns = raw.shape
        y = raw.view(2, 8, rows, columns).permute(0, 2, 3, 1).contiguous().sigmoid()
        grid_y, grid_x = torch.meshgrid([torch.arange(rows), torch.arange(columns)], indexing="ij")
        grid = torch.stack([grid_x, grid_y], 2).to(y.dtype)
        y[..., 0:2] = (y[..., 0:2] * 2 - 0.5 + grid) * self.strides[level]
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * self.anchors[level].view(2, 1, 1, 2)
        return y.view(-1, 8)

    def forward(self, image: Tensor) -> Detections:
        x = image * 2 - 1
        levels: list[Tensor] = []
        for level, stage in enumerate(self.stages):
            x = F.silu(stage(x))
            levels.append(self.decode(self.head(x), level))
        rows = torch.cat(levels)
        scores, labels = (rows[:, 5:] * rows[:, 4:5]).max(1)
        confident = scores > 0.45
        boxes = ops.box_convert(rows[confident, :4], "cxcywh", "xyxy")
        boxes = ops.clip_boxes_to_image(boxes, (image.size(2), image.size(3)))
        scores, labels = scores[confident], labels[confident]
        keep = ops.batched_nms(boxes, scores, labels, 0.5)[:20]
        return Detections(boxes[keep], scores[keep], labels[keep])


@case(
    "mirrored_pose_heatmaps",
    Input("crops", [2, 3, 64, 48], min_shape=[1, 3, 32, 24], max_shape=[4, 3, 96, 72]),
)
class MirroredPoseHeatmaps(nn.Module):
    """Averages heatmaps with those of the mirror image, and refines each peak by a quarter of a
    pixel.
    """

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 8, 7, 4, 3),
            nn.BatchNorm2d(8),
            nn.Tanh(),
            nn.ConvTranspose2d(8, 5, 4, 2, 1),
        )
        self.pairs = [(1, 2), (3, 4)]

    def forward(self, crops: Tensor) -> dict[str, Tensor]:
        mirrored = self.net(crops.flip(3)).flip(3)
        for left, right in self.pairs:
            held = mirrored[:, left].clone()
            mirrored[:, left] = mirrored[:, right]
            mirrored[:, right] = held
        mirrored[..., 1:] = mirrored.clone()[..., :-1]
        heat = (self.net(crops) + mirrored) / 2
        batch, joints, height, width = heat.shape
        flat = heat.reshape(batch, joints, -1)
        score, index = flat.max(2, keepdim=True)
        x = (index % width).clamp(1, width - 2)
        y = torch.div(index, width, rounding_mode="floor").clamp(1, height - 2)
        centre = y * width + x
        dx = flat.gather(2, centre + 1) - flat.gather(2, centre - 1)
        dy = flat.gather(2, centre + width) - flat.gather(2, centre - width)
        points = torch.cat([x + 0.25 * dx.sign(), y + 0.25 * dy.sign()], 2)
        points[..., 0] *= crops.size(3) / width
        points[..., 1] *= crops.size(2) / height
        return {"keypoints": points, "scores": score.squeeze(2)}


@case(
    "tiled_scan_segmenter",
    Input("scan", [1, 1, 50, 70], min_shape=[1, 1, 20, 20], max_shape=[2, 1, 100, 100]),
)
class TiledScanSegmenter(nn.Module):
    """Segments a large scan in overlapping tiles, and averages the logits where they meet."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.PReLU(), nn.Conv2d(4, 3, 1)
        )
        self.tile = 32
        self.stride = 24

    def forward(self, scan: Tensor) -> Tensor:
        batch, _, height, width = scan.size()
        rows = max(math.ceil((height - self.tile) / self.stride), 0) + 1
        columns = max(math.ceil((width - self.tile) / self.stride), 0) + 1
        logits = scan.new_zeros([batch, 3, height, width])
        visits = scan.new_zeros([1, 1, height, width])
        for row in range(rows):
            for column in range(columns):
                bottom = min(row * self.stride + self.tile, height)
                right = min(column * self.stride + self.tile, width)
                top, left = max(bottom - self.tile, 0), max(right - self.tile, 0)
                logits[:, :, top:bottom, left:right] += self.net(scan[:, :, top:bottom, left:right])
                visits[:, :, top:bottom, left:right] += 1
        assert bool((visits > 0).all()), "the tiles must cover the scan"
        return (logits / visits).softmax(1)


@case(
    "track_appearance_matcher",
    Input("frame", [1, 3, 64, 64], "float32", 0, 1, [1, 3, 48, 48], [1, 3, 96, 128]),
    Input("boxes", [6, 4], "float32", 4, 24, [1, 4], [12, 4]),
    Input("tracks", [4, 12], min_shape=[1, 12], max_shape=[10, 12]),
)
class TrackAppearanceMatcher(nn.Module):
    """Embeds each detection, then pairs detections with tracks greedily, best pair first."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 6, 4, 4)
        self.embed = nn.Linear(6 * 3 * 2, 12)

    def forward(self, frame: Tensor, boxes: Tensor, tracks: Tensor) -> tuple[Tensor, Tensor]:
        corners = ops.box_convert(boxes, "xywh", "xyxy")
        patches = ops.roi_align(self.stem(frame - 0.5), [corners], (3, 2), 0.25, 2, True)
        looks = F.normalize(self.embed(patches.flatten(1)))
        cost = 1 - looks @ F.normalize(tracks).t()
        assigned = torch.full([boxes.size(0)], -1, dtype=torch.long)
        for _ in range(min(cost.size(0), cost.size(1))):
            best = int(cost.argmin())
            detection, track = best // cost.size(1), best % cost.size(1)
            if float(cost[detection, track]) > 0.9:
                break
            assigned[detection] = track
            cost[detection, :] = 10.0
            cost[:, track] = 10.0
        return assigned, looks


@case("log_mel_wake_word", Input("audio", [2, 4000], "float32", -1, 1, [1, 800], [4, 8000]))
class LogMelWakeWord(nn.Module):
    """Pre-emphasis, a log-mel spectrogram and a GRU; short clips are padded first."""

    def __init__(self) -> None:
        super().__init__()
        edges = 700 * (10 ** (torch.linspace(0, 2146, 18) / 2595) - 1)
        hertz = torch.linspace(0, 4000, 129).unsqueeze(1)
        rising = (hertz - edges[:-2]) / (edges[1:-1] - edges[:-2])
        falling = (edges[2:] - hertz) / (edges[2:] - edges[1:-1])
        self.register_buffer("filters", torch.minimum(rising, falling).clamp(min=0))
        self.gru = nn.GRU(16, 12, batch_first=True, bidirectional=True)
        self.out = nn.Linear(24, 4)

    def forward(self, audio: Tensor) -> Tensor:
        if audio.dim() == 1:
            audio = audio.unsqueeze(0)
        if audio.size(1) < 1600:
            audio = F.pad(audio, [0, 1600 - audio.size(1)])
        audio = torch.cat([audio[:, :1], audio[:, 1:] - 0.97 * audio[:, :-1]], 1)
        window = torch.hann_window(200, device=audio.device)
        spectrum = torch.stft(audio, 256, 80, 200, window, return_complex=True)
        mel = spectrum.abs().pow(2).transpose(1, 2) @ self.filters
        decibels = 10 * mel.clamp(min=1e-8).log10()
        decibels = torch.maximum(decibels, decibels.amax([1, 2], keepdim=True) - 60)
        features = (decibels - decibels.mean(1, keepdim=True)) / (
            decibels.std(1, keepdim=True) + 1e-5
        )
        _, hidden = self.gru(features)
        return self.out(torch.cat([hidden[-2], hidden[-1]], 1)).log_softmax(1)


@case(
    "hysteresis_speech_segments",
    Input("audio", [3200], min_shape=[320], max_shape=[6400]),
    constants={"rate": 8000},
)
class HysteresisSpeechSegments(nn.Module):
    """Start and end times of speech, found with two thresholds on each frame's loudness."""

    def __init__(self) -> None:
        super().__init__()
        self.onset = 0.65
        self.offset = 0.4
        self.min_frames = 2

    def forward(self, audio: Tensor, rate: int = 16000) -> Tensor:
        if rate not in [8000, 16000]:
            raise ValueError("the rate must be 8 or 16 kHz")
        hop = rate // 100
        frames = audio[: audio.numel() // hop * hop].view(-1, hop)
        speech = torch.sigmoid(8 * frames.square().mean(1).log())
        segments: list[list[float]] = []
        start = -1
        for i in range(len(speech)):
            probability = speech[i].item()
            if start < 0 and probability >= self.onset:
                start = i
            elif start >= 0 and probability < self.offset:
                if i - start >= self.min_frames:
                    segments.append([start * hop / rate, i * hop / rate])
                start = -1
        if start >= 0:
            segments.append([start * hop / rate, audio.numel() / rate])
        if len(segments) == 0:
            return torch.zeros(0, 2)
        return torch.tensor(segments)


@case(
    "packed_ctc_transcriber",
    Input("features", [3, 40, 13], min_shape=[1, 16, 13], max_shape=[4, 80, 13]),
    Input("valid_share", [3], "float32", 0.5, 1, [1], [4]),
)
class PackedCtcTranscriber(nn.Module):
    """A packed LSTM over padded utterances, with repeats and blanks removed from its best path."""

    def __init__(self) -> None:
        super().__init__()
        self.subsample = nn.Conv1d(13, 16, 3, 2, 1)
        self.lstm = nn.LSTM(16, 12, batch_first=True, bidirectional=True)
        self.out = nn.Linear(24, 8, bias=False)

    def forward(self, features: Tensor, valid_share: Tensor) -> tuple[Tensor, Tensor]:
        x = F.gelu(self.subsample(features.transpose(1, 2))).transpose(1, 2)
        lengths = (valid_share * x.size(1)).round().long()
        packed = nn.utils.rnn.pack_padded_sequence(
            x, lengths.cpu(), batch_first=True, enforce_sorted=False
        )
        encoded, _ = self.lstm(packed)
        padded, _ = nn.utils.rnn.pad_packed_sequence(
            encoded, batch_first=True, total_length=x.size(1)
        )
        paths = self.out(padded).argmax(2)
        tokens = torch.zeros_like(paths)
        counts = torch.zeros_like(lengths)
        for row in range(paths.size(0)):
            merged = torch.unique_consecutive(paths[row, : int(lengths[row])])
            spoken = merged[merged != 0]
            tokens[row, : spoken.numel()] = spoken
            counts[row] = spoken.numel()
        return tokens, counts


class Pooling(Enum):
    FIRST = 0
    MEAN = 1
    MAX = 2


@case(
    "masked_sentence_embedder",
    Input("batch.input_ids", [2, 12], "int64", 0, 59, [1, 2], [4, 40]),
    Input("batch.attention_mask", [2, 12], "int64", 0, 1, [1, 2], [4, 40]),
)
class MaskedSentenceEmbedder(nn.Module):
    """A stock transformer encoder that truncates long inputs and pools the unmasked tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(60, 16, padding_idx=0)
        self.types = nn.Embedding(2, 16)
        self.positions = nn.Parameter(torch.randn(32, 16) * 0.1)
        layer = nn.TransformerEncoderLayer(16, 4, 32, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.pooling = Pooling.MEAN

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        ids, mask = batch["input_ids"], batch["attention_mask"].to(torch.bool)
        if ids.size(1) > 32:
            ids, mask = ids[:, :32], mask[:, :32]
        mask[:, 0] = True
        x = self.words(ids) + self.positions[: ids.size(1)]
        if "token_type_ids" in batch:
            x = x + self.types(batch["token_type_ids"][:, :32])
        x = self.encoder(x, src_key_padding_mask=~mask)
        if self.pooling == Pooling.FIRST:
            pooled = x[:, 0]
        elif self.pooling == Pooling.MEAN:
            pooled = (x * mask.unsqueeze(2)).sum(1) / mask.sum(1, keepdim=True)
        else:
            pooled = x.masked_fill(~mask.unsqueeze(2), float("-inf")).amax(1)
        return F.normalize(pooled, dim=1)


@case(
    "greedy_attention_speller",
    Input("letters", [2, 7], "int64", 3, 19, [1, 2], [4, 14]),
    constants={"limit": 10},
)
class GreedyAttentionSpeller(nn.Module):
    """Turns letters into phonemes one at a time, until every word has ended."""

    def __init__(self) -> None:
        super().__init__()
        self.source = nn.Embedding(20, 16)
        self.target = nn.Embedding(8, 16)
        self.encoder = nn.GRU(16, 16, batch_first=True)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.cell = nn.GRUCell(32, 16)
        self.out = nn.Linear(16, 8, bias=False)
        self.pad, self.begin, self.end = 0, 1, 2

    def forward(self, letters: Tensor, limit: int) -> Tensor:
        memory, last = self.encoder(self.source(letters))
        state = last.squeeze(0)
        token = letters.new_full([letters.size(0)], self.begin)
        finished = torch.zeros_like(token, dtype=torch.bool)
        spelled: list[Tensor] = []
        while len(spelled) < limit and not bool(finished.all()):
            context, _ = self.attention(state.unsqueeze(1), memory, memory, need_weights=False)
            state = self.cell(torch.cat([self.target(token), context[:, 0]], 1), state)
            logits = self.out(state)
            logits[:, : self.end] = float("-inf")
            token = logits.argmax(1).masked_fill(finished, self.pad)
            finished = finished | (token == self.end)
            spelled.append(token)
        return torch.stack(spelled, 1)


@case("viterbi_entity_tagger", Input("words", [2, 9], "int64", 0, 49, [1, 1], [4, 24]))
class ViterbiEntityTagger(nn.Module):
    """A linear-chain CRF over convolved embeddings, decoded with back-pointers."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(50, 12)
        self.emit = nn.Conv1d(12, 5, 3, padding="same")
        self.transitions = nn.Parameter(torch.randn(5, 5))
        self.first = nn.Parameter(torch.randn(5))
        self.last = nn.Parameter(torch.randn(5))

    def forward(self, words: Tensor) -> tuple[Tensor, Tensor]:
        emissions = self.emit(self.embed(words).transpose(1, 2)).permute(2, 0, 1)
        score = self.first + emissions[0]
        total = score
        history: list[Tensor] = []
        for step in range(1, emissions.size(0)):
            moves = self.transitions + emissions[step].unsqueeze(1)
            score, pointer = (score.unsqueeze(2) + moves).max(1)
            total = torch.logsumexp(total.unsqueeze(2) + moves, 1)
            history.append(pointer)
        best, tag = (score + self.last).max(1)
        path = [tag]
        for pointer in history[::-1]:
            tag = pointer.gather(1, tag.unsqueeze(1)).squeeze(1)
            path.append(tag)
        path.reverse()
        return torch.stack(path, 1), (best - torch.logsumexp(total + self.last, 1)).exp()


class Answers(NamedTuple):
    starts: Tensor
    ends: Tensor
    probabilities: Tensor


@case(
    "best_answer_spans",
    Input("passage", [2, 20, 16], min_shape=[1, 3, 16], max_shape=[3, 48, 16]),
    Input("question", [2, 5, 16], min_shape=[1, 1, 16], max_shape=[3, 12, 16]),
    constants={"longest": 6},
)
class BestAnswerSpans(nn.Module):
    """Attends from a passage to a question, and returns the likeliest spans of bounded length."""

    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(16, 16)
        self.key_value = nn.Linear(16, 32)
        self.norm = nn.LayerNorm(16)
        self.bounds = nn.Linear(16, 2)

    def heads(self, x: Tensor) -> Tensor:
        return x.view(x.shape[:-1] + (2, 8)).transpose(1, 2)

    def forward(
        self, passage: Tensor, question: Tensor, longest: int, mask: Tensor | None = None
    ) -> Answers:
        key, value = self.key_value(question).chunk(2, -1)
        read = F.scaled_dot_product_attention(
            self.heads(self.query(passage)), self.heads(key), self.heads(value)
        )
        logits = self.bounds(self.norm(passage + read.transpose(1, 2).flatten(2)))
        if mask is not None:
            logits = logits.masked_fill(mask.unsqueeze(2) == 0, -1e4)
        start, end = logits.softmax(1).unbind(2)
        spans = torch.einsum("bi,bj->bij", start, end).triu().tril(longest - 1)
        length = passage.size(1)
        probabilities, index = spans.flatten(1).topk(min(5, length))
        return Answers(index // length, index % length, probabilities)


@case(
    "episodic_policy_rollout",
    Input("observations", [6, 2, 10], min_shape=[1, 1, 10], max_shape=[16, 4, 10]),
    Input("done", [6, 2], "bool", min_shape=[1, 1], max_shape=[16, 4]),
    Input("rewards", [6, 2], min_shape=[1, 1], max_shape=[16, 4]),
)
class EpisodicPolicyRollout(nn.Module):
    """An LSTM actor-critic that forgets at the end of each episode, with advantages computed
    backwards.
    """

    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(10, 12)
        self.heads = nn.ModuleDict({"steer": nn.Linear(12, 3), "throttle": nn.Linear(12, 2)})
        self.critic = nn.Linear(12, 1)

    def forward(self, observations: Tensor, done: Tensor, rewards: Tensor) -> dict[str, Tensor]:
        steps, agents = done.shape
        state = (observations.new_zeros([agents, 12]), observations.new_zeros([agents, 12]))
        hidden = observations.new_empty([steps, agents, 12])
        for t, observation in enumerate(observations.unbind(0)):
            h, c = self.cell(observation.clamp(-5, 5), state)
            hidden[t] = h
            if done[t].any():
                h[done[t]] = 0.0
                c[done[t]] = 0.0
            state = (h, c)
        values = self.critic(hidden).squeeze(-1)
        advantages = torch.zeros_like(rewards)
        running = torch.zeros_like(rewards[0])
        for t in range(steps - 1, -1, -1):
            alive = 1.0 - done[t].float()
            following = values[t + 1] if t + 1 < steps else values[t]
            running = rewards[t] + 0.99 * alive * (following + 0.95 * running) - values[t]
            advantages[t] = running
        result = {"advantages": advantages}
        for name, head in self.heads.items():
            result[name] = head(hidden).softmax(-1)
        return result


@case(
    "edge_softmax_node_classifier",
    Input("nodes", [14, 6], min_shape=[10, 6], max_shape=[32, 6]),
    Input("edges", [2, 30], "int64", 0, 9, [2, 1], [2, 80]),
)
class EdgeSoftmaxNodeClassifier(nn.Module):
    """Two heads of graph attention, with exactly one self-loop on each node."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(6, 8, bias=False)
        self.from_source = nn.Parameter(torch.randn(2, 4))
        self.from_target = nn.Parameter(torch.randn(2, 4))
        self.out = nn.Linear(8, 3)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        count = nodes.size(0)
        if edges.numel() > 0:
            assert int(edges.max()) < count, "an edge names a node that does not exist"
        loops = torch.arange(count, device=edges.device).repeat(2, 1)
        edges = torch.cat([edges[:, edges[0] != edges[1]], loops], 1)
        source, target = edges[0], edges[1]
        x = self.project(nodes).view(count, 2, 4)
        logits = F.leaky_relu(
            (x * self.from_source).sum(-1)[source] + (x * self.from_target).sum(-1)[target], 0.2
        )
        index = target.unsqueeze(1).expand_as(logits)
        peak = logits.new_zeros([count, 2]).scatter_reduce(
            0, index, logits, "amax", include_self=False
        )
        weights = (logits - peak[target]).exp()
        weights = weights / torch.zeros_like(peak).scatter_add_(0, index, weights)[target]
        weights = F.dropout(weights, 0.3, self.training)
        gathered = torch.zeros_like(x).index_add_(0, target, x[source] * weights.unsqueeze(-1))
        return F.log_softmax(self.out(F.elu(gathered.flatten(1))), 1)


@case(
    "farthest_point_grouping", Input("cloud", [2, 64, 3], "float32", -1, 1, [1, 16, 3], [3, 160, 3])
)
class FarthestPointGrouping(nn.Module):
    """Samples well-spread centres from a point cloud, and pools the neighbours within a radius of
    each.
    """

    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 12, 1)
        )
        self.radius = 0.6

    def sample(self, cloud: Tensor, count: int) -> Tensor:
        batch, points, _ = cloud.shape
        chosen = torch.zeros(batch, count, dtype=torch.long)
        nearest = torch.full([batch, points], 1e10, dtype=cloud.dtype)
        farthest = cloud.norm(p=2, dim=2).argmax(1)
        for i in range(count):
            chosen[:, i] = farthest
            distance = ((cloud - cloud[torch.arange(batch), farthest].unsqueeze(1)) ** 2).sum(2)
            closer = distance < nearest
            nearest[closer] = distance[closer]
            farthest = nearest.argmax(1)
        return chosen

    def forward(self, cloud: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.arange(cloud.size(0))
        centres = cloud[rows[:, None], self.sample(cloud, min(12, cloud.size(1) // 4))]
        distance, neighbours = torch.cdist(centres, cloud).topk(6, 2, largest=False)
        neighbours = torch.where(distance > self.radius, neighbours[:, :, :1], neighbours)
        local = cloud[rows[:, None, None], neighbours] - centres.unsqueeze(2)
        return centres, self.mlp(local.permute(0, 3, 1, 2)).max(3)[0]


@case("lidar_birds_eye_raster", Input("sweep", [200, 4], "float32", -10, 10, [1, 4], [600, 4]))
class LidarBirdsEyeRaster(nn.Module):
    """Crops a lidar sweep, and rasterises its density, height and reflectance as seen
    from above.
    """

    def __init__(self) -> None:
        super().__init__()
        self.limits = {"x": (-8.0, 8.0), "y": (-8.0, 8.0), "z": (-3.0, 5.0)}
        self.cells = 16
        self.head = nn.Conv2d(3, 2, 3, padding=1)

    def forward(self, sweep: Tensor) -> tuple[Tensor, int]:
        inside = torch.isfinite(sweep).all(1)
        for column, axis in enumerate(["x", "y", "z"]):
            low, high = self.limits[axis]
            inside &= (sweep[:, column] >= low) & (sweep[:, column] < high)
        points = sweep[inside]
        if points.size(0) == 0:
            return sweep.new_zeros([1, 2, self.cells, self.cells]), 0
        cell = (points[:, :2] + 8).floor().long().clamp_(0, self.cells - 1)
        flat = cell[:, 1] * self.cells + cell[:, 0]
        density = torch.bincount(flat, minlength=self.cells * self.cells).float()
        raster = sweep.new_zeros([3, self.cells * self.cells])
        raster[0] = (density.log1p() / math.log(16)).clamp(max=1)
        raster[1].scatter_reduce_(0, flat, (points[:, 2] + 3) / 8, "amax")
        raster[2].index_put_([flat], points[:, 3].abs() / 10, accumulate=True)
        raster[2] /= density.clamp(min=1)
        return self.head(raster.view(1, 3, self.cells, self.cells)).sigmoid(), points.size(0)


@case(
    "hashed_click_predictor",
    Input("dense", [4, 5], "float32", 0, 100, [1, 5], [16, 5]),
    Input("sparse.pages", [4, 6], "int64", 0, 100000, [1, 1], [16, 12]),
    Input("sparse.queries", [4, 3], "int64", 0, 100000, [1, 1], [16, 8]),
    Input("age", [4], "float32", 12, 80, [1], [16]),
)
class HashedClickPredictor(nn.Module):
    """Hashed bags of ids and a bucketed age, crossed pairwise with the dense features."""

    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.ModuleDict(
            {
                "pages": nn.EmbeddingBag(31, 8, mode="mean", padding_idx=0),
                "queries": nn.EmbeddingBag(31, 8, mode="max"),
            }
        )
        self.ages = nn.Embedding(5, 8)
        self.register_buffer("age_edges", torch.tensor([18.0, 25.0, 40.0, 60.0]))
        self.bottom = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(14, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, dense: Tensor, sparse: dict[str, Tensor], age: Tensor) -> Tensor:
        base = self.bottom(torch.nan_to_num(dense).log1p())
        fields = [base, self.ages(torch.bucketize(age, self.age_edges))]
        for name, bag in self.bags.items():
            assert name in sparse, "missing feature " + name
            fields.append(bag((sparse[name] * 2654435761) % 1000003 % 31))
        stacked = torch.stack(fields, 1)
        crossed = torch.bmm(stacked, stacked.transpose(1, 2))
        pairs = torch.triu_indices(len(fields), len(fields), 1)
        return self.top(torch.cat([base, crossed[:, pairs[0], pairs[1]]], 1)).sigmoid().squeeze(1)


@case(
    "diverse_next_items",
    Input("history", [8], "int64", 1, 63, [1], [24]),
    constants={"count": 5, "variety": 0.3},
)
class DiverseNextItems(nn.Module):
    """Shortlists unseen items for one shopper, then reranks them so that they differ from each
    other.
    """

    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Embedding(64, 12)
        self.register_buffer("popular", torch.randperm(63) + 1)

    def forward(self, history: Tensor, count: int, variety: float) -> Tensor:
        if len(history) < 3:
            return self.popular[~torch.isin(self.popular, history)][:count]
        recent = history[-16:]
        decay = 0.8 ** torch.arange(len(recent) - 1, -1, -1).float()
        catalogue = F.normalize(self.items.weight)
        relevance = catalogue.mv(F.normalize(decay @ catalogue[recent], dim=0))
        relevance[0] = -1e9
        relevance.index_fill_(0, history, -1e9)
        relevance, shortlist = relevance.topk(3 * count)
        similarity = catalogue[shortlist] @ catalogue[shortlist].t()
        picked = [0]
        for _ in range(count - 1):
            index = torch.tensor(picked)
            gain = (1 - variety) * relevance - variety * similarity[:, index].max(1).values
            gain[index] = -1e9
            picked.append(int(gain.argmax()))
        return shortlist[torch.tensor(picked)]


class Forecast(NamedTuple):
    point: Tensor
    lower: Tensor
    upper: Tensor


@case(
    "seasonal_demand_forecast",
    Input("sales", [3, 28], "float32", 5, 50, [1, 7], [6, 56]),
    constants={"days": 10},
)
class SeasonalDemandForecast(nn.Module):
    """Holt-Winters smoothing with a weekly season, and bounds from the quantiles of its
    own errors.
    """

    period: torch.jit.Final[int]

    def __init__(self) -> None:
        super().__init__()
        self.period = 7
        self.smoothing = nn.Parameter(torch.tensor([-0.8, -2.0, -1.2]))

    def forward(self, sales: Tensor, days: int) -> Forecast:
        length = sales.size(1)
        assert length >= self.period, "at least one full week is needed"
        alpha, beta, gamma = self.smoothing.sigmoid().unbind()
        level = sales[:, : self.period].mean(1)
        trend = torch.zeros_like(level)
        if length >= 2 * self.period:
            trend = (sales[:, self.period : 2 * self.period].mean(1) - level) / self.period
        season = sales[:, : self.period] - level[:, None]
        errors: list[Tensor] = []
        for t in range(length):
            slot = season[:, t % self.period]
            error = sales[:, t] - (level + trend + slot)
            errors.append(error)
            level = level + trend + alpha * error
            trend = trend + alpha * beta * error
            slot.add_(gamma * error)
        ahead = torch.arange(1, days + 1)
        point = (
            level[:, None] + trend[:, None] * ahead + season[:, (length - 1 + ahead) % self.period]
        )
        band = torch.quantile(torch.stack(errors, 1).abs(), 0.9, dim=1, keepdim=True) * ahead.sqrt()
        return Forecast(point, (point - band).clamp_min(0), point + band)


@case(
    "gappy_sensor_anomalies",
    Input("readings", [2, 40, 3], min_shape=[1, 9, 3], max_shape=[4, 96, 3]),
    Input("received", [2, 40, 3], "bool", min_shape=[1, 9, 3], max_shape=[4, 96, 3]),
)
class GappySensorAnomalies(nn.Module):
    """Fills gaps with the last reading, predicts each step causally, and scores how far
    off it was.
    """

    def __init__(self) -> None:
        super().__init__()
        self.enter = nn.Conv1d(3, 8, 1)
        self.blocks = nn.ModuleList([nn.Conv1d(8, 16, 3, dilation=2**i) for i in range(3)])
        self.leave = nn.Conv1d(8, 3, 1)

    def forward(self, readings: Tensor, received: Tensor) -> tuple[Tensor, Tensor | None]:
        clock = torch.arange(readings.size(1)).view(1, -1, 1)
        latest, _ = torch.cummax(clock * received, 1)
        filled = readings.masked_fill(~received, 0.0).gather(1, latest).transpose(1, 2)
        variance, mean = torch.var_mean(filled, 2, unbiased=False, keepdim=True)
        scaled = (filled - mean) * torch.rsqrt(variance + 1e-2)
        previous = scaled.roll(1, 2)
        previous[:, :, 0].zero_()
        x = self.enter(previous)
        for block in self.blocks:
            x = x + F.glu(block(F.pad(x, [2 * block.dilation[0], 0], mode="replicate")), 1)
        error = F.smooth_l1_loss(self.leave(x), scaled, reduction="none") * received.transpose(1, 2)
        score = F.avg_pool1d(error.sum(1, keepdim=True), 5, 1, 2, count_include_pad=False).squeeze(
            1
        )
        alarms: Tensor | None = None
        if not self.training:
            alarms = score > score.mean(1, keepdim=True) + 1.5 * score.std(1, keepdim=True)
        return score, alarms
