import json
import subprocess

from modelkiln.targets.executorch.flatbuffer import compile_json

NODES = {
    "XNNAdd": {"input1_id": 0, "input2_id": 1, "output_id": 2, "flags": 0},
    "XNNStaticTranspose": {"num_dims": 3, "perm": [2, 0, 1], "input_id": 2, "output_id": 3},
    "XNNLeakyReLU": {"negative_slope": 0.25, "input_id": 3, "output_id": 4},
    "XNNCos": {"input_id": 4, "output_id": 2**32 - 1},
}
GRAPH = {
    "version": "0",
    "xnodes": [
        {
            "xnode_union_type": kind,
            "xnode_union": fields,
            "debug_handle": 7,
            "output_min_max": {"output_min": 0.5, "output_max": "+inf"} if "Add" in kind else None,
        }
        for kind, fields in NODES.items()
    ],
    "xvalues": [
        {"xvalue_union_type": "XNNTensorValue", "xvalue_union": {"datatype": 1, "dims": []}}
    ],
    "input_ids": [0, 1],
    "constant_data": [{"offset": 2**64 - 1, "size": 12, "named_key": "weight"}],
}


def test_flatc_reads_from_our_file_what_it_reads_from_its_own(executorch, tmp_path):
    flatc = executorch / "data/bin/flatc"
    schema = executorch / "backends/xnnpack/serialization/schema.fbs"
    for name in ("ours", "theirs"):
        (tmp_path / f"{name}.json").write_text(json.dumps(GRAPH))
    compile_json(str(tmp_path), str(schema), str(tmp_path / "ours.json"))
    subprocess.run([flatc, "--binary", schema, "theirs.json"], cwd=tmp_path, check=True)
    reading = [flatc, "--json", "-o", "read", schema, "--", "ours.bin", "theirs.bin"]
    subprocess.run(reading, cwd=tmp_path, check=True)
    ours, theirs = ((tmp_path / f"read/{name}.json").read_text() for name in ("ours", "theirs"))
    assert ours == theirs
    assert "XNNCos" in ours
