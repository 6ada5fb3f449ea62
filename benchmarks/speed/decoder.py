"""GPT-2 from its folder, against transformers' own ONNX export followed by a build."""

import shutil
import sys
from pathlib import Path

from benchmarks.speed.timing import command
from tests import pretrained


def measure(bench):
    folder = pretrained.folder("openai-community/gpt2", bench.folder)
    weights = (folder / "model.safetensors").stat().st_size
    upload = Path(shutil.make_archive(folder, "tar", folder))
    ours, peak = bench.job_with_memory(upload)
    theirs = command(sys.executable, "-m", __name__, folder, bench.folder / "by_hand")
    print(f"  time: {ours.seconds / theirs:.2f} of {theirs:.2f} s (the aim: 1): {ours}")
    print(f"  memory: {peak / weights:.2f} times {weights / 1e6:.0f} MB (the aim: 4)")


def by_hand(folder, out):
    """Exports the graphs that `generate()` needs and builds each. It checks nothing."""
    import tensorrt_rtx as trt
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.exporters.exporter_onnx import OnnxConfig, OnnxExporter

    model, ids = AutoModelForCausalLM.from_pretrained(folder).eval(), torch.randint(1000, (2, 8))
    prompt = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    exported = OnnxExporter().export_for_generation(model, prompt, OnnxConfig(dynamic=True))
    exported.save_pretrained(out)
    heads, width = model.config.num_attention_heads, model.config.hidden_size
    builder = trt.Builder(logger := trt.Logger())
    for file in Path(out).rglob("*.onnx"):
        parser = trt.OnnxParser(network := builder.create_network(0), logger)
        assert parser.parse_from_file(str(file)), parser.get_error(0)
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            shape = [-1, heads, -1, width // heads] if len(tensor.shape) == 4 else tensor.shape
            ends = ([size if size > 0 else free for size in shape] for free in (1, 2, 256))
            profile.set_shape(tensor.name, *ends)
        config.add_optimization_profile(profile)
        file.with_suffix(".engine").write_bytes(builder.build_serialized_network(network, config))


if __name__ == "__main__":
    by_hand(*sys.argv[1:])
