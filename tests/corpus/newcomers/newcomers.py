"""Small models and their pre- and post-processing, from vision, 3D, graphs, audio, text and
recommendation.
"""

import torch
from registry import Input, case
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import ops


@case(
    "face_proposal_pyramid",
    Input("image", [1, 3, 48, 64], "float32", 0, 1, [1, 3, 32, 32], [1, 3, 80, 96]),
)
class FaceProposalPyramid(nn.Module):
    """Slides a small face classifier over an image pyramid and merges its hits."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.PReLU(8), nn.MaxPool2d(2), nn.Conv2d(8, 5, 5, bias=False)
        )

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        height, width = image.shape[2:]
        all_boxes: list[Tensor] = []
        all_scores: list[Tensor] = []
        for scale in [1.0, 0.7, 0.5]:
            level = F.interpolate(image, [int(height * scale), int(width * scale)], mode="area")
            out = self.net((level - 0.5) * 8)[0]
            prob = out[0].sigmoid()
            hit = prob > 0.55
            corner = hit.nonzero().flip(1).float() * 2
            offsets = out[1:].permute(1, 2, 0)[hit]
            all_boxes.append((torch.cat([corner, corner + 12], 1) + offsets) / scale)
            all_scores.append(prob[hit])
        boxes, scores = torch.cat(all_boxes), torch.cat(all_scores)
        keep = ops.nms(boxes, scores, 0.4)
        return boxes[keep], scores[keep]


@case(
    "minutiae_spacing_filter",
    Input("points", [24, 2], "float32", 0, 100, [8, 2], [48, 2]),
    Input("quality", [24], "float32", 0, 1, [8], [48]),
)
class MinutiaeSpacingFilter(nn.Module):
    """Keeps the best fingerprint keypoints that are not too close to a better one."""

    def __init__(self) -> None:
        super().__init__()
        self.radius = 22.0

    def forward(self, points: Tensor, quality: Tensor) -> tuple[Tensor, Tensor]:
        order = quality.argsort(descending=True)
        kept: list[Tensor] = []
        while order.numel() > 0:
            best = order[0]
            kept.append(best)
            rest = order[1:]
            distance = (points[rest] - points[best]).norm(p=2, dim=1)
            order = rest[distance > self.radius]
        index = torch.stack(kept)
        return points[index], quality[index]


@case("lidar_pillar_encoder", Input("points", [300, 4], "float32", -10, 10, [40, 4], [900, 4]))
class LidarPillarEncoder(nn.Module):
    """Crops a sweep, groups its points in pillars, and max-pools a feature per occupied pillar."""

    def __init__(self) -> None:
        super().__init__()
        self.reach, self.cells = 8.0, 16
        self.embed = nn.Linear(7, 12)

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        points = points[(points[:, :2].abs() < self.reach).all(dim=1)]
        cell = ((points[:, :2] + self.reach) * self.cells / (2 * self.reach)).floor().long()
        keys, owner, counts = torch.unique(
            cell[:, 1] * self.cells + cell[:, 0], return_inverse=True, return_counts=True
        )
        xyz = points[:, :3]
        centers = xyz.new_zeros(keys.size(0), 3).index_add_(0, owner, xyz) / counts[:, None]
        features = self.embed(torch.cat([points, xyz - centers[owner]], dim=1)).relu()
        pooled = features.new_zeros(keys.size(0), features.size(1))
        pooled.scatter_reduce_(0, owner[:, None].expand_as(features), features, reduce="amax")
        return pooled, torch.stack([keys // self.cells, keys % self.cells], dim=1)


@case("phoneme_ctc_reader", Input("mels", [40, 16], "float32", -3, 3, [12, 16], [120, 16]))
class PhonemeCtcReader(nn.Module):
    """Decodes phonemes greedily, with the start time and confidence of each."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Conv1d(16, 24, 5, padding=2)
        self.head = nn.Linear(24, 6)
        self.blank, self.hop_seconds = 0, 0.02

    def forward(self, mels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = F.gelu(self.encoder(mels.t())).t()
        confidence, best = self.head(hidden).softmax(-1).max(-1)
        previous = F.pad(best[:-1], [1, 0], value=float(self.blank))
        frames = torch.where((best != previous) & (best != self.blank))[0]
        return best[frames], frames * self.hop_seconds, confidence[frames]


@case(
    "depth_to_colored_cloud",
    Input("depth", [24, 32], "int16", 0, 6000),
    Input("color", [24, 32, 3], "uint8", 0, 255),
    how="trace",
)
class DepthToColoredCloud(nn.Module):
    """Lifts the in-range pixels of a millimetre depth frame to points with packed colors."""

    def forward(self, depth: Tensor, color: Tensor) -> tuple[Tensor, Tensor]:
        height, width = depth.shape
        v, u = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        depth = depth - 18
        valid = (depth > 400) & (depth < 4500)
        z = depth.float() / 1000
        xyz = torch.stack([(u - width / 2) * z / 28.5, (v - height / 2) * z / 28.5, z], dim=-1)
        red, green, blue = color.int().unbind(-1)
        packed = (red << 16) | (green << 8) | blue
        return xyz[valid], packed[valid]


@case(
    "nuclei_measurements",
    Input("tile", [1, 3, 24, 24], "float32", 0, 1),
    Input("labels", [24, 24], "int64", 0, 11),
)
class NucleiMeasurements(nn.Module):
    """Lists the area, centroid and mean stain of each labelled nucleus that is large enough."""

    def __init__(self) -> None:
        super().__init__()
        self.stain = nn.Conv2d(3, 1, 1)
        self.min_area = 48

    def forward(self, tile: Tensor, labels: Tensor) -> Tensor:
        stain = self.stain(-torch.log(tile.clamp(min=1e-3)))[0, 0]
        rows: list[Tensor] = []
        for label in range(1, int(labels.max()) + 1):
            mask = labels == label
            area = mask.sum()
            if area < self.min_area:
                continue
            center = mask.nonzero().float().mean(0)
            rows.append(torch.stack([area.float(), center[1], center[0], stain[mask].mean()]))
        if len(rows) == 0:
            return tile.new_zeros(0, 4)
        return torch.stack(rows)


@case("extractive_summary", Input("tokens", [12, 10], "int64", 0, 29, [4, 10], [30, 10]))
class ExtractiveSummary(nn.Module):
    """Picks the sentences that are closer than average to the document as a whole."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(30, 16, padding_idx=0)
        self.project = nn.Linear(16, 16)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        real = tokens.ne(0).unsqueeze(-1)
        words = self.project(self.words(tokens)).tanh()
        sentences = (words * real).sum(1) / real.sum(1).clamp(min=1)
        centrality = F.cosine_similarity(sentences, sentences.mean(0, keepdim=True))
        chosen = (centrality > centrality.mean()).nonzero().squeeze(1)
        summary = tokens.index_select(0, chosen)
        return chosen, summary.masked_select(summary != 0)


@case("catalog_shortlist", Input("history", [2, 8], "int64", 0, 5999, [1, 3], [4, 20]))
class CatalogShortlist(nn.Module):
    """Ranks 6,000 unseen products, giving a longer shortlist for a longer history."""

    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Embedding(6000, 12)
        self.tower = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 12))

    def forward(self, history: Tensor) -> tuple[Tensor, Tensor]:
        recency = torch.arange(history.size(1), device=history.device).float().softmax(0)
        user = self.tower((self.items(history) * recency[:, None]).sum(1))
        scores = (user @ self.items.weight.t()).scatter(1, history, float("-inf"))
        best, products = scores.topk(min(3 * history.size(1), 50), dim=1)
        return products, best.sigmoid()


@case(
    "road_graph_attention",
    Input("nodes", [20, 6]),
    Input("edges", [2, 60], "int64", 0, 19, [2, 10], [2, 150]),
)
class RoadGraphAttention(nn.Module):
    """Predicts the delay at each junction with two rounds of attention over incoming roads."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(6, 8), nn.Linear(8, 8)])
        self.attend = nn.Linear(16, 1)
        self.head = nn.Linear(16, 1)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        source, target = edges[0], edges[1]
        states: list[Tensor] = []
        for layer in self.layers:
            h = layer(nodes)
            logit = F.leaky_relu(self.attend(torch.cat([h[source], h[target]], 1)), 0.2)[:, 0]
            peak = h.new_zeros(h.size(0)).scatter_reduce(
                0, target, logit, reduce="amax", include_self=False
            )
            weight = (logit - peak[target]).exp()
            weight = weight / torch.zeros_like(peak).scatter_add(0, target, weight)[target]
            nodes = F.elu(h.index_add(0, target, h[source] * weight[:, None]))
            states.append(nodes)
        return self.head(torch.cat(states, 1)).squeeze(1)


@case("speech_denoiser", Input("wave", [1, 1024], "float32", -1, 1, [1, 256], [2, 2048]))
class SpeechDenoiser(nn.Module):
    """Masks the short-time spectrum of a recording and turns it back into sound."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(64))
        self.rnn = nn.GRU(33, 24, batch_first=True)
        self.gain = nn.Linear(24, 33)

    def forward(self, wave: Tensor) -> Tensor:
        spectrum = torch.stft(wave, 64, hop_length=16, window=self.window, return_complex=True)
        hidden, _ = self.rnn(spectrum.abs().log1p().transpose(1, 2))
        mask = self.gain(hidden).sigmoid().transpose(1, 2)
        return torch.istft(
            spectrum * mask, 64, hop_length=16, window=self.window, length=wave.size(1)
        )


@case("bearing_fault_spectrum", Input("samples", [2, 512], "int16", -8000, 8000), how="trace")
class BearingFaultSpectrum(nn.Module):
    """Classifies bearing faults from the envelope spectrum of raw accelerometer counts."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer(
            "hilbert", torch.cat([torch.ones(1), torch.full([255], 2.0), torch.ones(1)])
        )
        self.classify = nn.Linear(64, 4)

    def forward(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        signal = ((samples >> 2) - 12).float() / 2048
        envelope = torch.fft.ifft(torch.fft.rfft(signal) * self.hilbert, n=512).abs()
        lines = torch.fft.rfft(envelope - envelope.mean(1, keepdim=True)).abs()[:, 1:65]
        return self.classify(lines.log1p()).softmax(1), lines.argmax(1) + 1


@case(
    "landmark_affine_fit",
    Input("source", [2, 12, 2], "float32", -1, 1, [1, 6, 2], [4, 30, 2]),
    Input("target", [2, 12, 2], "float32", -1, 1, [1, 6, 2], [4, 30, 2]),
)
class LandmarkAffineFit(nn.Module):
    """Fits an affine map by reweighted least squares, and reports how it scales areas."""

    def forward(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        design = F.pad(source, [0, 1], value=1.0)
        weights = torch.ones_like(source[..., :1])
        ridge = 1e-2 * torch.eye(3, device=source.device)
        affine = source.new_zeros(source.size(0), 3, 2)
        for _ in range(3):
            weighted = (design * weights).transpose(1, 2)
            affine = torch.linalg.solve(weighted @ design + ridge, weighted @ target)
            residual = (design @ affine - target).square().sum(-1, keepdim=True)
            weights = 1 / (1 + residual)
        return affine.transpose(1, 2), torch.linalg.det(affine[:, :2])


@case("crop_row_segnet", Input("image", [1, 3, 32, 48], "float32", 0, 1))
class CropRowSegnet(nn.Module):
    """Segments field images with unpooling, dilated context and a dilated upsampler."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, stride=2, padding=1)
        self.context = nn.MaxPool2d(3, stride=1, dilation=2)
        self.mix = nn.Conv2d(16, 8, 1)
        self.up = nn.ConvTranspose2d(8, 3, 3, stride=2, padding=2, output_padding=1, dilation=2)

    def forward(self, image: Tensor) -> Tensor:
        pooled, where = F.max_pool2d(F.silu(self.stem(image)), [2, 2], return_indices=True)
        context = self.context(F.pad(pooled, [2, 2, 2, 2], mode="replicate"))
        mixed = self.mix(torch.cat([pooled, context], 1)).relu()
        return self.up(F.max_unpool2d(mixed, where, [2, 2])).softmax(1)


@case(
    "template_tracker",
    Input("template", [2, 3, 20, 20], "float32", 0, 1),
    Input("search", [2, 3, 40, 40], "float32", 0, 1),
    how="trace",
)
class TemplateTracker(nn.Module):
    """Correlates the features of each template with its search window, channel by channel."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 6, 3, 2), nn.ReLU(), nn.Conv2d(6, 6, 3))
        self.head = nn.Conv2d(6, 1, 1)

    def forward(self, template: Tensor, search: Tensor) -> Tensor:
        template = F.interpolate(template, size=(13, 13), mode="bicubic", antialias=True)
        kernel, features = self.backbone(template), self.backbone(search)
        batch, channels, height, width = features.shape
        response = F.conv2d(
            features.reshape(1, batch * channels, height, width),
            kernel.flatten(0, 1).unsqueeze(1),
            groups=batch * channels,
        )
        return self.head(response.view(batch, channels, *response.shape[2:])).sigmoid()


@case(
    "deformable_box_refiner",
    Input("features", [1, 4, 20, 20]),
    Input("proposals", [5, 4], "float32", 8, 36, [1, 4], [12, 4]),
)
class DeformableBoxRefiner(nn.Module):
    """Refines x, y, width, height proposals from RoI features of a deformable convolution."""

    def __init__(self) -> None:
        super().__init__()
        self.offsets = nn.Conv2d(4, 27, 3, padding=1)
        self.deform = ops.DeformConv2d(4, 6, 3, padding=1)
        self.head = nn.Linear(6 * 3 * 3, 4)

    def forward(self, features: Tensor, proposals: Tensor) -> Tensor:
        offset, mask = self.offsets(features).split([18, 9], dim=1)
        features = self.deform(features, offset, mask.sigmoid()).relu()
        boxes = ops.box_convert(proposals, "xywh", "xyxy")
        crops = ops.roi_align(features, [boxes], (3, 3), 0.25, 2, aligned=True)
        deltas = self.head(crops.flatten(1)) * proposals[:, 2:].repeat(1, 2)
        return ops.clip_boxes_to_image(boxes + deltas, (80, 80))


@case(
    "patch_blend_denoiser",
    Input("image", [1, 1, 24, 32], "float32", 0, 1, [1, 1, 16, 16], [2, 1, 48, 48]),
    how="trace",
)
class PatchBlendDenoiser(nn.Module):
    """Shrinks overlapping patches in a learned dictionary and averages them back together."""

    def __init__(self) -> None:
        super().__init__()
        self.analysis = nn.Linear(36, 48, bias=False)
        self.synthesis = nn.Linear(48, 36, bias=False)

    def forward(self, image: Tensor) -> Tensor:
        patches = F.unfold(image, 6, stride=2, padding=2).transpose(1, 2)
        mean = patches.mean(-1, keepdim=True)
        clean = self.synthesis(F.softshrink(self.analysis(patches - mean), 0.05)) + mean
        clean = clean.transpose(1, 2)
        total = F.fold(clean, image.shape[2:], 6, stride=2, padding=2)
        return total / F.fold(torch.ones_like(clean), image.shape[2:], 6, stride=2, padding=2)


@case("video_window_mixer", Input("clip", [1, 3, 4, 16, 16], "uint8", 0, 255), how="trace")
class VideoWindowMixer(nn.Module):
    """Groups frame differences in windows of space-time patches and classifies the motion."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(3 * 2 * 2 * 2, 16)
        self.mix = nn.Linear(16, 16)
        self.head = nn.Linear(16, 5)

    def forward(self, clip: Tensor) -> Tensor:
        previous = clip.roll(1, dims=2)
        motion = (torch.maximum(clip, previous) - torch.minimum(clip, previous)) & 0xF8
        b, c, t, h, w = motion.shape
        x = (motion / 255).view(b, c, t // 2, 2, h // 8, 4, 2, w // 8, 4, 2)
        x = x.permute(0, 2, 4, 7, 5, 8, 1, 3, 6, 9).reshape(b, -1, 16, c * 8)
        x = self.embed(x)
        x = x + F.gelu(self.mix(x.transpose(2, 3))).transpose(2, 3)
        return self.head(x.mean((1, 2)))


@case("radiograph_normalizer", Input("scan", [1, 1, 360, 400], "int16", 0, 4095), how="trace")
class RadiographNormalizer(nn.Module):
    """Removes the background glow of a radiograph and windows it between two percentiles."""

    def forward(self, scan: Tensor) -> tuple[Tensor, Tensor]:
        image = (4095 - scan).float()
        glow = F.avg_pool2d(image, 321, stride=40, padding=160, count_include_pad=False)
        image = image - F.interpolate(glow, size=image.shape[2:], mode="bilinear")
        small = F.interpolate(image, size=(80, 80), mode="bilinear", antialias=True)
        ordered = small.flatten().sort().values
        low, high = ordered[ordered.numel() // 100], ordered[ordered.numel() * 99 // 100]
        return ((small - low) / (high - low)).clamp(0, 1), torch.stack([low, high])


@case("long_document_encoder", Input("ids", [1, 40], "int64", 0, 499, [1, 6], [2, 90]))
class LongDocumentEncoder(nn.Module):
    """Embeds hashed bigrams as one vector for a short text, or one per chunk for a long one."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(1024, 12)
        self.chunk = 24

    def forward(self, ids: Tensor) -> Tensor:
        hashed = ((ids[:, :-1] * 31) ^ (ids[:, 1:] << 3)) & 1023
        vectors = self.table(hashed)
        if vectors.size(1) <= self.chunk:
            return F.normalize(vectors.mean(1), dim=-1)
        chunks: list[Tensor] = []
        for start in range(0, vectors.size(1), self.chunk // 2):
            chunks.append(vectors[:, start : start + self.chunk].mean(1))
        return F.normalize(torch.stack(chunks, 1), dim=-1)


@case("early_exit_gesture", Input("joints", [1, 21, 3], "float32", -1, 1))
class EarlyExitGesture(nn.Module):
    """Returns coarse hand poses when it is sure of them, and fine-grained gestures otherwise."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(nn.Flatten(), nn.Linear(63, 32), nn.LayerNorm(32))
        self.coarse = nn.Linear(32, 3)
        self.fine = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))

    def forward(self, joints: Tensor) -> tuple[Tensor, Tensor]:
        joints = joints - joints[:, :1]
        hidden = self.trunk(joints / joints.norm(p=2, dim=-1).amax(1).view(-1, 1, 1))
        probs = self.coarse(hidden).softmax(-1)
        if probs.max() < 0.5:
            probs = self.fine(hidden).softmax(-1)
        return probs, probs.argmax(-1)
