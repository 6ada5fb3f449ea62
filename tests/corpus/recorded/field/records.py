"""Recommenders, retrieval, tables, graphs, point clouds and geometry.

Where a case widens `tolerance`, it is for what int8 must lose.
"""

import math
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from recording import case, described, maker, record
from registry import Input
from torch import Tensor, nn


def mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise(sizes):
        layers += [nn.Linear(before, after), nn.ReLU()]
        nn.init.kaiming_normal_(layers[-2].weight)
    return nn.Sequential(*layers[:-1])


@case("crossed_fingerprints", Input("ids", [8, 3], "int64", min_shape=[1, 3], max_shape=[64, 3]))
class CrossedFingerprints(nn.Module):
    """Wide and deep, over the 64-bit fingerprints of a user, an item and a page."""

    def __init__(self) -> None:
        super().__init__()
        self.deep, self.wide = nn.Embedding(1009, 8), nn.Embedding(4099, 1)
        self.tower = mlp(24, 16, 1)

    def forward(self, ids: Tensor) -> Tensor:
        crossed = ids.sum(1) % 4099
        return (self.tower(self.deep(ids % 1009).flatten(1)) + self.wide(crossed)).sigmoid()

    @staticmethod
    def calls():
        return [(torch.randint(-(2**63), 2**63 - 1, (rows, 3)),) for rows in (1, 40)]


def impressions(rows: int, clicks: int):
    """Counts with a long tail, and each row's past clicks, of which some rows have none."""
    counts = (torch.randn(rows, 6) * 1.5 + torch.arange(6)).exp().floor().clamp(max=1e5)
    splits = F.pad(torch.randint(clicks, (rows - 1,)).sort().values, (1, 0))
    return counts, torch.randint(2000, (clicks,)), F.pad(splits, (0, 1), value=clicks)


@case(
    "bagged_click_model",
    Input("counts", [16, 6], "float32", 0, 1e5, [1, 6], [64, 6], ["rows", None]),
    Input("clicks", [48], "int64", 0, 1999, [1], [256], ["clicks"]),
    Input("splits", [17], "int64", None, None, [2], [65], ["rows + 1"], None, "splits", "clicks"),
    spec={"precision": "int8"},
    tolerance=0.15,
)
class BaggedClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.EmbeddingBag(2000, 16, mode="mean", include_last_offset=True)
        self.bottom, self.top = mlp(6, 32, 16), mlp(33, 32, 1)

    def forward(self, counts: Tensor, clicks: Tensor, splits: Tensor) -> Tensor:
        dense, sparse = self.bottom(counts.log1p() / 4), self.bags(clicks, splits)
        both = (dense * sparse).sum(1, keepdim=True) / 4
        return self.top(torch.cat([dense, sparse, both], 1)).sigmoid()

    @staticmethod
    def samples():
        names = ("counts", "clicks", "splits")
        return {
            f"{number}/{name}": values.numpy()
            for number in range(60)
            for name, values in zip(names, impressions(16, 48))
        }

    @staticmethod
    def calls():
        return [impressions(16, 48), impressions(64, 256), impressions(30, 12)]


# Latitude, longitude, floor area, age in years, rooms, and the tax rate.
HOUSE_MEANS = torch.tensor([47.61, -122.33, 180, 45, 4, 0.0095])
HOUSE_SPREADS = torch.tensor([0.06, 0.04, 50, 20, 1, 0.001])


@case(
    "house_prices",
    Input("houses", [32, 6], min_shape=[1, 6], max_shape=[256, 6]),
    how="trace",
    spec={"precision": "fp16"},
)
class HousePrices(nn.Module):
    """Standardises its own columns, so that it can be sent rows as the database has them."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("means", HOUSE_MEANS.clone())
        self.register_buffer("spreads", HOUSE_SPREADS.clone())
        self.net = mlp(6, 32, 32, 1)

    def forward(self, houses: Tensor) -> Tensor:
        return self.net((houses - self.means) / self.spreads)

    @staticmethod
    def witness():
        return (HOUSE_MEANS + HOUSE_SPREADS * torch.randn(100, 6),)


@case(
    "late_interaction_search",
    Input("query", [8], "int64", min_shape=[1], max_shape=[32]),
    Input("passages", [12, 24], "int64", min_shape=[5, 4], max_shape=[48, 64]),
    spec={"precision": "fp16", "target": "onnx"},
    compared=[0, 1],
)
class LateInteractionSearch(nn.Module):
    """Each word of a query meets its best match. Close scores may swap the last output's ids."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.project = nn.Embedding(3000, 24, padding_idx=0), nn.Linear(24, 16)

    def forward(self, query: Tensor, passages: Tensor):
        asked = F.normalize(self.project(self.words(query)), dim=-1)
        found = F.normalize(self.project(self.words(passages)), dim=-1)
        matches = (found @ asked.t()).masked_fill(passages[..., None] == 0, -math.inf)
        scores = matches.amax(1).sum(1)
        best, ids = scores.topk(5)
        return scores, best, ids

    @staticmethod
    def calls():
        made = []
        for words, count, length in ((3, 5, 10), (32, 48, 64)):
            passages = torch.randint(1, 3000, (count, length))
            passages *= torch.arange(length) < torch.randint(2, length, (count, 1))
            made.append(
                (torch.cat([passages[0, :2], torch.randint(1, 3000, (words - 2,))]), passages)
            )
        return made


@case(
    "graph_attention",
    Input("features", [20, 8], min_shape=[2, 8], max_shape=[200, 8], axes=["nodes", None]),
    Input("edges", [2, 60], "int64", None, None, [2, 1], [2, 3000], values="indices", into="nodes"),
    spec={"precision": "fp16"},
)
class GraphAttention(nn.Module):
    """A softmax over the edges into each node. Real graphs have hubs, and nodes with no edge."""

    def __init__(self) -> None:
        super().__init__()
        self.project, self.attend, self.out = nn.Linear(8, 16), nn.Linear(32, 1), nn.Linear(16, 4)

    def forward(self, features: Tensor, edges: Tensor) -> Tensor:
        x, source, target = self.project(features), edges[0], edges[1]
        scores = F.leaky_relu(self.attend(torch.cat([x[source], x[target]], 1)), 0.2)[:, 0]
        empty = torch.zeros(x.size(0))
        most = empty.scatter_reduce(0, target, scores, "amax", include_self=False)
        weights = (scores - most[target]).exp()
        weights = weights / (empty.index_add(0, target, weights)[target] + 1e-16)
        return self.out(
            F.elu(torch.zeros_like(x).index_add(0, target, x[source] * weights[:, None]))
        )

    @staticmethod
    def calls():
        def network(nodes: int, links: int):
            targets = (torch.rand(links) ** 6 * nodes).long()
            edges = torch.stack([torch.randint(nodes, (links,)), targets])
            return (torch.rand(nodes, 8) < 0.3).float(), edges

        return [network(20, 30), network(200, 3000)]


@case(
    "set_abstraction",
    Input("points", [128, 3], low=-1, high=1, min_shape=[32, 3], max_shape=[512, 3]),
)
class SetAbstraction(nn.Module):
    """Farthest-point sampling, a ball query, and a pooled network over each ball."""

    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(3, 16, 16)

    def forward(self, points: Tensor):
        count = points.size(0)
        nearest, latest = torch.full([count], 1e10), torch.zeros(1, dtype=torch.int64)
        chosen = []
        for _ in range(12):
            chosen.append(latest)
            nearest = torch.minimum(nearest, (points - points[latest]).pow(2).sum(1))
            latest = nearest.argmax(0, keepdim=True)
        centres = points[torch.cat(chosen)]
        outside = (centres[:, None] - points).pow(2).sum(2) > 0.16
        members = torch.arange(count).expand(12, count).masked_fill(outside, count)
        members = members.sort(1)[0][:, :8]
        members = torch.where(members == count, members[:, :1], members)
        return centres, self.net(points[members] - centres[:, None]).amax(1)

    @staticmethod
    def calls():
        shell = F.normalize(torch.randn(400, 3)) * torch.tensor([0.9, 0.5, 0.3])
        return [(shell,), (shell[:50].repeat(3, 1)[:128],)]  # a short scan is padded with itself


class LidarPillars(nn.Module):
    """Points gathered into a bird's-eye grid. It is heavy, so it gets few tests."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Linear(7, 32)
        self.body = nn.Sequential(
            nn.Conv2d(32, 128, 3, 2, 1), nn.ReLU(), nn.Conv2d(128, 192, 3, 2, 1), nn.ReLU()
        )
        self.head = nn.Conv2d(192, 3, 1)

    def forward(self, points: Tensor) -> Tensor:
        cells = ((points[:, :2] + 25.6) / 1.6).floor().long()
        inside = ((cells >= 0) & (cells < 32)).all(1) & (points[:, 2].abs() < 3)
        slots = torch.where(inside, cells[:, 1] * 32 + cells[:, 0], 1024)
        counts = torch.zeros(1025).index_add(0, slots, torch.ones_like(points[:, 0]))
        centres = torch.zeros(1025, 3).index_add(0, slots, points[:, :3]) / counts[:, None].clamp(1)
        x = self.encode(torch.cat([points / 25, points[:, :3] - centres[slots]], 1)).relu()
        grid = torch.zeros(1025, 32).scatter_reduce(0, slots[:, None].expand(-1, 32), x, "amax")
        return self.head(self.body(grid[:1024].t().reshape(1, 32, 32, 32)))


@maker
def lidar_pillars(stem: Path) -> None:
    def sweep(count: int):
        reach, angle = 2 + 50 * torch.rand(count) ** 3, torch.rand(count) * 2 * math.pi
        height = -1.7 + torch.rand(count) ** 8 * 3
        return (
            torch.stack([reach * angle.cos(), reach * angle.sin(), height, torch.rand(count)], 1),
        )

    model, free = LidarPillars().eval(), {0: torch.export.Dim("count", min=100, max=20000)}
    torch.export.save(torch.export.export(model, sweep(4000), dynamic_shapes=[free]), f"{stem}.pt2")
    points = Input("points", [4000, 4], "float32", -80, 80, [100, 4], [20000, 4])
    record(stem, described([points], precision="fp16"), model, [sweep(3000), sweep(20000)])


@case(
    "ride_time",
    Input("trips", [16, 4], low=-180, high=180, min_shape=[1, 4], max_shape=[128, 4]),
    Input("seconds", [16], "int64", 0, 2**31, [1], [128]),
    spec={"precision": "fp16"},
)
class RideTime(nn.Module):
    """Minutes for a ride, from the great circle between its ends and the time of day."""

    def __init__(self) -> None:
        super().__init__()
        self.pace = mlp(3, 16, 1)

    def forward(self, trips: Tensor, seconds: Tensor) -> Tensor:
        north, east, to_north, to_east = torch.deg2rad(trips).unbind(1)
        across = north.cos() * to_north.cos() * ((to_east - east) / 2).sin() ** 2
        chord = (((to_north - north) / 2).sin() ** 2 + across).clamp(0, 1).sqrt()
        kilometres, hour = 12742 * chord.asin(), (seconds % 86400) * (2 * math.pi / 86400)
        pace = self.pace(torch.stack([kilometres.log1p() / 4, hour.sin(), hour.cos()], 1))
        return kilometres * (1 + F.softplus(pace[:, 0]))

    @staticmethod
    def witness():
        city = torch.tensor([40.75, -73.98, 40.75, -73.98])
        return city + 0.03 * torch.randn(64, 4), 1_700_000_000 + torch.randint(10**6, (64,))


@case(
    "page_rectifier",
    Input("image", [1, 1, 96, 72], low=0, high=255),
    Input("corners", [4, 2], low=0, high=1),
    how="trace",
    spec={"target": "executorch"},
)
class PageRectifier(nn.Module):
    """Solves for the homography that takes a square to a page's corners, and samples through it."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("square", torch.tensor([[0.0, 0], [1, 0], [1, 1], [0, 1]]))
        down, across = torch.meshgrid(*(torch.linspace(0, 1, n) for n in (40, 30)), indexing="ij")
        self.register_buffer("places", torch.stack([across, down, torch.ones(40, 30)], -1))

    def forward(self, image: Tensor, corners: Tensor) -> Tensor:
        known, zeros = F.pad(self.square, (0, 1), value=1.0), torch.zeros(4, 3)
        for_x = torch.cat([known, zeros, -corners[:, :1] * self.square], 1)
        for_y = torch.cat([zeros, known, -corners[:, 1:] * self.square], 1)
        solved = torch.linalg.solve(torch.cat([for_x, for_y]), corners.t().reshape(8))
        moved = self.places @ F.pad(solved, (0, 1), value=1.0).view(3, 3).t()
        grid = moved[None, ..., :2] / moved[None, ..., 2:] * 2 - 1
        return F.grid_sample(image, grid, padding_mode="border", align_corners=True)

    @staticmethod
    def calls():
        page = F.interpolate(torch.rand(1, 1, 24, 18), (96, 72), mode="bilinear") * 255
        whole = torch.tensor([[0.0, 0], [1, 0], [1, 1], [0, 1]])
        tilted = torch.tensor([[0.22, 0.1], [0.8, 0.14], [0.95, 0.9], [0.06, 0.85]])
        return [(page, whole), (page, tilted)]
