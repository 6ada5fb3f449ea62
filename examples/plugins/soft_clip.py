"""A custom operator of torch, and the IPluginV3 plugin that runs it in an engine.

    MODELKILN_PLUGINS=examples/plugins/soft_clip.py modelkiln convert model.pt --out out

The model calls `torch.ops.demo.soft_clip(x, limit)`, which is `limit * tanh(x / limit)`.
"""

import math
from types import SimpleNamespace

import numpy as np
import torch

try:
    import tensorrt as trt
except ImportError:
    import tensorrt_rtx as trt

NAME, VERSION, NAMESPACE = "soft_clip", "1", "demo"
_INTERFACES = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)


def soft_clip(x, limit):
    return limit * torch.tanh(x / limit)


operators = torch.library.Library(NAMESPACE, "FRAGMENT")
operators.define(f"{NAME}(Tensor x, float limit) -> Tensor")
operators.impl(NAME, soft_clip, "CPU")
operators.impl(NAME, lambda x, limit: torch.empty_like(x), "Meta")  # torch.export needs this


def _fields(data):
    return trt.PluginFieldCollection([trt.PluginField("limit", data, trt.PluginFieldType.FLOAT32)])


def _on_the_gpu(address, count):
    layout = {"data": (address, False), "shape": (count,), "typestr": "<f4", "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device="cuda")


class SoftClip(*_INTERFACES):
    def __init__(self, limit):
        for interface in _INTERFACES:
            interface.__init__(self)
        self.plugin_name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
        self.num_outputs = 1
        self.limit = np.array([limit], np.float32)

    def get_capability_interface(self, kind):
        return self

    def clone(self):
        return SoftClip(self.limit[0])

    def get_output_data_types(self, input_types):
        return [input_types[0]]

    def get_output_shapes(self, inputs, shape_inputs, expressions):
        return [trt.DimsExprs(inputs[0])]

    def supports_format_combination(self, position, tensors, input_count):
        tensor = tensors[position].desc
        return tensor.type == trt.float32 and tensor.format == trt.TensorFormat.LINEAR

    def configure_plugin(self, inputs, outputs):
        pass

    def get_fields_to_serialize(self):
        return _fields(self.limit)

    def attach_to_context(self, context):
        return self.clone()

    def set_tactic(self, tactic):
        pass

    def on_shape_change(self, inputs, outputs):
        pass

    def enqueue(self, input_descs, output_descs, inputs, outputs, workspace, stream):
        if count := math.prod(input_descs[0].dims):
            with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
                x, y = _on_the_gpu(inputs[0], count), _on_the_gpu(outputs[0], count)
                y.copy_(soft_clip(x, float(self.limit[0])))


class SoftClipCreator(trt.IPluginCreatorV3One):
    def __init__(self):
        trt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
        self.field_names = _fields(b"")

    def create_plugin(self, name, fields, phase):
        given = {field.name: field.data for field in fields}
        return SoftClip(given["limit"][0]) if "limit" in given else None


creator = SoftClipCreator()  # the registry does not keep it alive
trt.get_plugin_registry().register_creator(creator, NAMESPACE)
