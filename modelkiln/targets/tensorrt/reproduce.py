"""Gives model.onnx to TensorRT's parser and builder. Exits with 1 if they refuse it."""

import importlib
import json
import sys
from pathlib import Path


def main() -> int:
    here = Path(__file__).parent
    settings = json.loads((here / "profile.json").read_text())
    trt = importlib.import_module(settings["module"])
    logger = trt.Logger(trt.Logger.ERROR)
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(logger, "")
    builder = trt.Builder(logger)
    typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if typed is None else 1 << int(typed))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(here / "model.onnx")):
        for index in range(parser.num_errors):
            print(parser.get_error(index))
        return 1
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        ranges = settings["inputs"][tensor.name]
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *ranges["values"])
        else:
            profile.set_shape(tensor.name, *ranges["shapes"])
    config.add_optimization_profile(profile)
    if builder.build_serialized_network(network, config) is None:
        return 1
    print("It builds.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
