"""Plugins that older TensorRTs needed, for what now converts without one."""

from __future__ import annotations

import re

# By a part of the plugin's name: the call in torch, and ONNX's operator.
_KNOWN = {
    "onehot": ("F.one_hot", "OneHot"),
    "gridsampl": ("F.grid_sample", "GridSample"),
    "instancenorm": ("F.instance_norm", "InstanceNormalization"),
    "groupnorm": ("F.group_norm", "GroupNormalization"),
    "layernorm": ("F.layer_norm", "LayerNormalization"),
    "gelu": ("F.gelu", "Gelu"),
    "^mish": ("F.mish", "Mish"),
    "hardswish|hswish": ("F.hardswish", "HardSwish"),
    "cumsum": ("torch.cumsum", "CumSum"),
    "scatternd": ("index_put", "ScatterND"),
    "scatterelements": ("torch.scatter_reduce", "ScatterElements"),
    "upsample|resizenearest": ("F.interpolate", "Resize"),
    "roialign(?!rotated)": ("torchvision.ops.roi_align", "RoiAlign"),
    "dcnv2|deformconv": ("torchvision.ops.deform_conv2d", "DeformConv"),
    "nms(?!rotated)|nonmaxsuppression": ("torchvision.ops.nms", "NonMaxSuppression"),
}


def hints(plugin: str) -> list[str]:
    plain = re.sub(r"[^a-z0-9]", "", plugin.lower())
    return [
        f"If it does what its name says, no plugin is needed. Use {call} in the model, or ONNX's "
        f"own {op} in the graph. That becomes built-in layers, through a repair if TensorRT has no "
        "layer for it."
        for pattern, (call, op) in _KNOWN.items()
        if re.search(pattern, plain)
    ][:1]
