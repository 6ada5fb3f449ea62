from types import SimpleNamespace

from modelkiln.contracts.plugins import Plugin
from modelkiln.extensions import libraries
from modelkiln.targets.tensorrt import plugins
from modelkiln.targets.tensorrt.flavour import Flavour
from tests import making


class Layer:
    """As the bindings of TensorRT 10.0 to 10.3 give a layer that has a native V3 plugin."""

    type = SimpleNamespace(name="PLUGIN_V3")
    plugin = SimpleNamespace(get_capability_interface=lambda kind: None)


def test_a_v3_plugin_that_the_bindings_do_not_name_is_found_by_its_node(tmp_path, monkeypatch):
    def used(nodes):
        text = f"g (float[4] x, int64[4] i) => (float[4] y) {{ {nodes} }}"
        found = plugins.in_layers(old, [Layer()], making.onnx_file(text, tmp_path / "m.onnx"))
        return [(plugin.name, plugin.version) for plugin in found]

    api = SimpleNamespace(IPluginV3Layer=Layer, PluginCapabilityType=SimpleNamespace(CORE=0))
    old = Flavour("tensorrt", api)
    known = [
        Plugin(name=name, version=version, namespace="", interface=interface)
        for name in ("ROIAlign_TRT", "ScatterElements")
        for version, interface in (("1", "V2"), ("2", "V3"))
    ]
    known.append(Plugin(name="Warp", version="1", namespace="", interface="V3"))
    monkeypatch.setattr(libraries, "available_plugins", lambda: known)
    assert used("y = RoiAlign(x, x, i)") == [("ROIAlign_TRT", "2")]
    assert used('y = ScatterElements<reduction="add">(x, i, x)') == [("ScatterElements", "2")]
    assert used("a = ScatterElements(x, i, x) b = Warp(a) y = Warp(b)") == [("Warp", "1")]
