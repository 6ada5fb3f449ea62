"""Detectors, pose, segmentation and depth, called with pictures that are smooth as real ones are.

Where a case widens `tolerance`, it is for what bf16 or int8 must lose, unless it says otherwise.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from recording import case, described, maker, record
from registry import Input
from torch import Tensor, nn


def photo(height: int, width: int, channels: int = 3, grain: float = 0.01) -> Tensor:
    """Shading at two scales and a sensor's grain, from 0 to 1."""
    coarse, fine = (
        F.interpolate(torch.rand(1, channels, n, n), (height, width), mode="bicubic")
        for n in (4, 16)
    )
    return (0.7 * coarse + 0.3 * fine + grain * torch.randn_like(fine)).clamp(0, 1)


def stage(before: int, after: int, stride: int = 2) -> nn.Module:
    conv = nn.Conv2d(before, after, 3, stride, 1)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.SiLU())


@case(
    "fcos_detector",
    Input(
        "image",
        [1, 3, 96, 128],
        "uint8",
        min_shape=[1, 3, 64, 64],
        max_shape=[1, 3, 160, 160],
        multiple_of=[1, 1, 32, 32],
    ),
)
class FcosDetector(nn.Module):
    """Centre-ness, a threshold, clipping to the picture, and suppression within each class."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(stage(3, 8), stage(8, 16), stage(16, 16))
        self.head = nn.Conv2d(16, 8, 3, padding=1)
        nn.init.kaiming_normal_(self.head.weight)

    def forward(self, image: Tensor):
        y = self.head(self.body((image.float() - 114) / 58))[0]
        rows, columns = torch.meshgrid(
            torch.arange(y.size(1)), torch.arange(y.size(2)), indexing="ij"
        )
        centres = torch.stack([columns, rows], -1).reshape(-1, 2) * 8 + 4
        y = y.flatten(1).t()
        reach = y[:, :4].exp() * 12
        boxes = torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1)
        boxes = torchvision.ops.clip_boxes_to_image(boxes, (image.size(2), image.size(3)))
        scores, labels = (y[:, 5:].sigmoid() * y[:, 4:5].sigmoid()).sqrt().max(1)
        sure = scores > 0.55
        boxes, scores, labels = boxes[sure], scores[sure], labels[sure]
        kept = torchvision.ops.nms(boxes + labels[:, None] * 4096, scores, 0.6)[:50]
        return boxes[kept], scores[kept], labels[kept]

    @staticmethod
    def calls():
        return [((photo(*size) * 255).byte(),) for size in ((96, 128), (160, 64), (128, 160))]


@case(
    "distribution_box_head",
    Input("image", [1, 3, 320, 320], low=0, high=1),
    how="trace",
    spec={"precision": "fp16"},
)
class DistributionBoxHead(nn.Module):
    """Each side of a box is the mean of a distribution. It is heavy, so it gets few tests."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(stage(3, 8), stage(8, 16), stage(16, 64), stage(64, 112))
        self.sides, self.classes = nn.Conv2d(112, 64, 1), nn.Conv2d(112, 3, 1)
        self.sides.weight.data *= 12
        self.classes.weight.data *= 12
        self.classes.bias.data -= 4
        cells = torch.arange(20.0) + 0.5
        self.register_buffer("anchors", torch.cartesian_prod(cells, cells).flip(1))

    def forward(self, image: Tensor) -> Tensor:
        x = self.body(image)
        sides = self.sides(x).view(4, 16, -1).softmax(1).transpose(1, 2) @ torch.arange(16.0)
        first, second = self.anchors - sides[:2].t(), self.anchors + sides[2:].t()
        boxes = torch.cat([(first + second) / 2, second - first], 1) * 16
        return torch.cat([boxes, self.classes(x)[0].flatten(1).t().sigmoid()], 1)

    @staticmethod
    def calls():
        boxed = F.pad(photo(180, 320), (0, 0, 70, 70), value=114 / 255)
        return [(boxed,), (photo(320, 320) * 0.1,)]


def heatmaps(people: int, joints: int, height: int, width: int) -> Tensor:
    x = torch.rand(people, joints, 1, 1) * (width - 1)
    y = torch.rand(people, joints, 1, 1) * (height - 1)
    squares = (torch.arange(width) - x) ** 2 + (torch.arange(height)[:, None] - y) ** 2
    peaks = 0.3 + 0.6 * torch.rand(people, joints, 1, 1)
    return peaks * (-squares / 8).exp() + 0.002 * torch.rand_like(squares)


class TaylorKeypoints(nn.Module):
    """Moves each heatmap's peak by one Newton step on its blurred logarithm."""

    def __init__(self) -> None:
        super().__init__()
        bell = (-(torch.arange(-2.0, 3) ** 2) / 2).exp()
        self.register_buffer("blur", (bell.outer(bell) / bell.sum() ** 2).repeat(17, 1, 1, 1))

    def forward(self, heat: Tensor):
        scores, places = heat.flatten(2).max(2)
        x, y = places % 24, places // 24
        logs = F.conv2d(heat, self.blur, padding=2, groups=17).clamp(1e-3, 50).log()
        logs = F.pad(logs, (1, 1, 1, 1), mode="replicate").flatten(2)

        def at(right: int, down: int) -> Tensor:
            return logs.gather(2, ((y + 1 + down) * 26 + x + 1 + right)[..., None])[..., 0]

        dx, dy = (at(1, 0) - at(-1, 0)) / 2, (at(0, 1) - at(0, -1)) / 2
        xx, yy = at(1, 0) - 2 * at(0, 0) + at(-1, 0), at(0, 1) - 2 * at(0, 0) + at(0, -1)
        xy = (at(1, 1) - at(1, -1) - at(-1, 1) + at(-1, -1)) / 4
        determinant = xx * yy - xy * xy
        step = torch.stack([yy * dx - xy * dy, xx * dy - xy * dx], -1) / determinant[..., None]
        step = torch.where(determinant[..., None] != 0, step, 0)
        return (torch.stack([x, y], -1) - step) * 4, scores


@maker
def taylor_keypoints(stem: Path) -> None:
    model, people = TaylorKeypoints().eval(), torch.export.Dim("people", min=1, max=8)
    program = torch.export.export(model, (heatmaps(2, 17, 32, 24),), dynamic_shapes=[{0: people}])
    torch.export.save(program, f"{stem}.pt2")
    heat = Input("heat", [2, 17, 32, 24], min_shape=[1, 17, 32, 24], max_shape=[8, 17, 32, 24])
    record(stem, described([heat]), model, [(heatmaps(n, 17, 32, 24),) for n in (1, 5)])


@case(
    "integral_pose",
    Input(
        "crop", [2, 3, 64, 48], low=0, high=1, min_shape=[1, 3, 64, 48], max_shape=[4, 3, 64, 48]
    ),
    spec={"precision": "bf16"},
    tolerance=0.1,
)
class IntegralPose(nn.Module):
    """Joints as the means of their heatmaps, in pixels, and the bones' lengths between them."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(stage(3, 8), stage(8, 16), nn.Conv2d(16, 6, 1))

    def forward(self, crop: Tensor):
        logits = self.body(crop * 4 - 2) * 10
        heat = logits.flatten(2).softmax(2).view_as(logits)
        x = (heat.sum(2) * torch.arange(heat.size(3))).sum(2)
        y = (heat.sum(3) * torch.arange(heat.size(2))).sum(2)
        joints = torch.stack([x, y], -1) * 4
        return joints, (joints[:, 1:] - joints[:, :-1]).norm(p=2, dim=-1)

    @staticmethod
    def calls():
        return [(torch.cat([photo(64, 48) for _ in range(n)]),) for n in (1, 4)]


@case(
    "prompted_mask_filter",
    Input("logits", [6, 24, 24], min_shape=[1, 24, 24], max_shape=[16, 24, 24]),
    Input("quality", [6], low=0, high=1, min_shape=[1], max_shape=[16]),
)
class PromptedMaskFilter(nn.Module):
    """Keeps the masks that a change of threshold hardly moves, and boxes them."""

    def forward(self, logits: Tensor, quality: Tensor):
        logits = F.interpolate(logits[None], size=[64, 64], mode="bilinear")[0]
        stability = (logits > 1).sum([1, 2]) / (logits > -1).sum([1, 2])
        good = (stability > 0.8) & (quality > 0.5)
        masks, places = logits[good] > 0, torch.arange(64)
        rows, columns = masks.any(2), masks.any(1)
        corners = [
            torch.where(columns, places, 64).amin(1),
            torch.where(rows, places, 64).amin(1),
            (columns * places).amax(1),
            (rows * places).amax(1),
        ]
        return masks, torch.stack(corners, 1), stability[good]

    @staticmethod
    def calls():
        made = []
        for count in (3, 16):
            logits = (heatmaps(1, count, 24, 24)[0].sqrt() - 0.2) * 120
            logits[0] = -20  # a prompt on nothing
            made.append((logits, 0.4 + 0.6 * torch.rand(count)))
        return made


@case(
    "depth_normals",
    Input("depth", [1, 1, 48, 64], low=0.2, high=10),
    how="trace",
    spec={"precision": "fp16"},
)
class DepthNormals(nn.Module):
    """Surface normals from a patch of a depth camera's picture in metres, and a grasp score."""

    def __init__(self) -> None:
        super().__init__()
        rows, columns = torch.meshgrid(torch.arange(48.0), torch.arange(64.0), indexing="ij")
        rays = torch.stack([(columns - 32) / 600, (rows - 24) / 600, torch.ones(48, 64)])
        self.register_buffer("rays", rays[None])
        self.head = nn.Sequential(stage(3, 8, 1), nn.Conv2d(8, 1, 1))

    def forward(self, depth: Tensor):
        points = self.rays * depth * 100
        across = points[..., 1:-1, 2:] - points[..., 1:-1, :-2]
        down = points[..., 2:, 1:-1] - points[..., :-2, 1:-1]
        normals = F.normalize(torch.linalg.cross(across, down, dim=1), dim=1)
        return normals, self.head(normals).sigmoid()

    @staticmethod
    def calls():
        slope = torch.linspace(0, 0.06, 48)[:, None] + torch.linspace(0, 0.02, 64)
        return [(far + slope + 0.01 * photo(48, 64, 1, 0),) for far in (0.8, 2.5)]


def ct_slice(height: int = 48, width: int = 48) -> Tensor:
    """Air around soft tissue, with some bone, in Hounsfield units."""
    y, x = torch.linspace(-1, 1, height)[:, None], torch.linspace(-1, 1, width)
    tissue = photo(height, width, 1) * 240 - 100
    tissue = torch.where(photo(height, width, 1) > 0.8, 900 + tissue, tissue)
    return torch.where(x**2 + y**2 < 0.8, tissue, -1000)


@case(
    "ct_unet",
    Input(
        "scan",
        [1, 1, 48, 48],
        low=-1024,
        high=3071,
        min_shape=[1, 1, 32, 32],
        max_shape=[1, 1, 96, 96],
        multiple_of=[1, 1, 4, 4],
    ),
    spec={"precision": "int8"},
    tolerance=0.15,
)
class CtUnet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.InstanceNorm2d(8), nn.PReLU())
        self.down, self.up = stage(8, 16), nn.ConvTranspose2d(16, 8, 2, 2)
        self.last = nn.Sequential(stage(16, 8, 1), nn.Conv2d(8, 3, 1))

    def forward(self, scan: Tensor) -> Tensor:
        x = self.first((scan.clamp(-160, 240) - 40) / 200)
        return self.last(torch.cat([x, self.up(self.down(x))], 1)).softmax(1)

    @staticmethod
    def samples():
        return {"scan": torch.stack([ct_slice() for _ in range(48)]).numpy()}

    @staticmethod
    def calls():
        return [(ct_slice(),), (ct_slice(96, 64),), (ct_slice(32, 32),)]


class ThermalInspector(nn.Module):
    """Finds warm spots in a radiometric picture in kelvin. It is heavy, so it gets few tests."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(stage(1, 16), stage(16, 64), stage(64, 128), stage(128, 192))
        self.head = nn.Conv2d(192, 1, 1)

    def forward(self, kelvin: Tensor) -> Tensor:
        coldest, warmest = kelvin.amin((2, 3), True), kelvin.amax((2, 3), True)
        return self.head(self.body((kelvin - coldest) / (warmest - coldest + 0.01) * 4 - 2))


@maker
def thermal_inspector(stem: Path) -> None:
    model, rooms = ThermalInspector().eval(), [(293 + n * photo(240, 320, 1),) for n in (12, 3)]
    torch.onnx.export(model, rooms[0], f"{stem}.onnx", input_names=["kelvin"], dynamo=False)
    spec = described([Input("kelvin", [1, 1, 240, 320], low=233, high=823)], precision="fp16")
    record(stem, spec, model, rooms)


@case(
    "guided_matting",
    Input(
        "image", [1, 3, 64, 64], low=0, high=1, min_shape=[1, 3, 32, 32], max_shape=[1, 3, 128, 128]
    ),
    spec={"target": "executorch"},
)
class GuidedMatting(nn.Module):
    """A coarse portrait mask, sharpened by a guided filter."""

    def __init__(self) -> None:
        super().__init__()
        self.coarse = nn.Sequential(stage(3, 8), stage(8, 8), nn.Conv2d(8, 1, 1))

    def box(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, 5, 1, 2, count_include_pad=False)

    def forward(self, image: Tensor) -> Tensor:
        grey = image.mean(1, keepdim=True)
        mask = (self.coarse(image * 2 - 1) * 8).sigmoid()
        mask = F.interpolate(mask, size=grey.shape[2:], mode="bilinear")
        mean_grey, mean_mask = self.box(grey), self.box(mask)
        variance = self.box(grey * grey) - mean_grey * mean_grey
        gain = (self.box(grey * mask) - mean_grey * mean_mask) / (variance + 1e-4)
        return (self.box(gain) * grey + self.box(mean_mask - gain * mean_grey)).clamp(0, 1)

    @staticmethod
    def calls():
        overexposed = (photo(127, 71) * 1.8).clamp(0, 1)
        return [(photo(64, 64),), (overexposed,), (photo(33, 128) * 0.05,)]


class TrainedInInt8(nn.Module):
    """A convolution with a scale for each filter, whose input is fake-quantized too."""

    def __init__(self, conv: nn.Conv2d, step: float, zero: int) -> None:
        super().__init__()
        self.conv, self.step, self.zero = conv, step, zero
        nn.init.kaiming_normal_(conv.weight)
        self.register_buffer("steps", conv.weight.detach().abs().amax((1, 2, 3)) / 127)
        self.register_buffer("zeros", torch.zeros(conv.out_channels, dtype=torch.int32))

    def forward(self, x: Tensor) -> Tensor:
        x = torch.fake_quantize_per_tensor_affine(x, self.step, self.zero, 0, 255)
        weight = torch.fake_quantize_per_channel_affine(
            self.conv.weight, self.steps, self.zeros, 0, -127, 127
        )
        conv = self.conv
        return F.conv2d(x, weight, conv.bias, conv.stride, conv.padding, 1, conv.groups)


@case(
    "qat_inverted_residual",
    Input("image", [1, 3, 32, 32], min_shape=[1, 3, 32, 32], max_shape=[8, 3, 32, 32]),
    how="trace",
    spec={"precision": "int8"},
    tolerance=0.05,
)
class QatInvertedResidual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = TrainedInInt8(nn.Conv2d(3, 8, 3, 2, 1), 0.0187, 114)
        self.block = nn.Sequential(
            TrainedInInt8(nn.Conv2d(8, 24, 1), 0.03, 13),
            nn.ReLU6(),
            TrainedInInt8(nn.Conv2d(24, 24, 3, 1, 1, groups=24), 6 / 255, 0),
            nn.ReLU6(),
            TrainedInInt8(nn.Conv2d(24, 8, 1), 6 / 255, 0),
        )
        self.classes = TrainedInInt8(nn.Conv2d(8, 10, 1), 0.04, 128)

    def forward(self, image: Tensor):
        x = F.hardswish(self.stem(image))
        return self.classes((x + self.block(x)).mean((2, 3), keepdim=True)).flatten(1)

    @staticmethod
    def calls():
        batch = torch.cat([photo(32, 32) for _ in range(8)])
        return [((batch - 0.45) / 0.225,), (torch.full((1, 3, 32, 32), -2.0),)]
