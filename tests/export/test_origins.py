"""Each node names the code that it came from, on either route."""

import inspect

import pytest
import torch
from torch import Tensor, nn
from torchvision.transforms import functional as vision

from modelkiln.contracts.refusal import Refusal
from modelkiln.export.deprecated_exporter import DeprecatedExporter
from modelkiln.export.lifter.route import Lifter
from modelkiln.graph import origins
from tests.lifting import agrees, fixed, lifted

IMAGE = fixed("image", [1, 3, 20, 30])
either_route = pytest.mark.parametrize("route", [Lifter, DeprecatedExporter])


class Shrink(nn.Module):
    def forward(self, image: Tensor) -> Tensor:
        small = vision.resize(image, [10, 12], antialias=False)
        return small + 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.shrink = Shrink()
        self.head = nn.Sequential(nn.Conv2d(3, 2, 1), nn.ReLU())

    def forward(self, image: Tensor) -> Tensor:
        first = self.shrink(image)
        second = vision.resize(first, [5, 6], antialias=False)
        return self.head(second)


def line_of(text, owner):
    lines, start = inspect.getsourcelines(owner)
    return next(start + index for index, line in enumerate(lines) if text in line)


def notes(result, operator):
    return [n.metadata_props for n in result.model.graph.all_nodes() if n.op_type == operator]


@either_route
@pytest.mark.parametrize("optimize", [False, True])
def test_a_node_inside_torchvision_names_the_users_call(route, optimize):
    inner, outer = notes(agrees(Net(), IMAGE, route=route, optimize=optimize), "Resize")
    places = [origins.location_of(inner), origins.location_of(outer)]
    assert [(place.file, place.line, place.module) for place in places] == [
        (__file__, line_of("vision.resize", Shrink), "shrink"),
        (__file__, line_of("vision.resize", Net), None),
    ]
    assert places[0].source.startswith("small = vision.resize(")
    chain = origins.chain_of(inner)
    assert any("torchvision" in frame.file for frame in chain[:-2])
    assert chain[-1].line == line_of("self.shrink(image)", Net)


@either_route
@pytest.mark.parametrize("form", ["scripted", "traced"])
def test_a_stock_layer_names_its_module_and_the_line_that_calls_it(route, form):
    model = Net() if form == "scripted" else torch.jit.trace(Net().eval(), torch.rand(1, 3, 20, 30))
    [convolution] = notes(agrees(model, IMAGE, route=route), "Conv")
    place = origins.location_of(convolution)
    assert (place.module, place.line) == ("head.0", line_of("self.head(second)", Net))


class Capped(nn.Module):
    def forward(self, image: Tensor) -> Tensor:
        return torch.nn.functional.adaptive_avg_pool2d(image, [7, 7])


def test_an_error_of_the_deprecated_exporter_names_the_users_line_and_no_tag():
    with pytest.raises(Refusal) as refused:
        lifted(Capped(), IMAGE, route=DeprecatedExporter)
    assert refused.value.location.line == line_of("adaptive", Capped)
    assert "<string>" not in refused.value.detail
