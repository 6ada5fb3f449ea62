"""Which inputs a result is promised for."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from modelkiln.contracts.refusal import Refusal
from tests import making
from tests.lifting import fixed


def ranged(name, *ends, **more):
    least, usual, most = ends or ([1, 4], [8, 4], [64, 4])
    return {"name": name, "min_shape": least, "shape": usual, "max_shape": most} | more


def axes(found):
    """The first axis's name, or that of the one which it broadcasts with."""
    return [item.axes and item.axes[0].split(" with ")[-1] for item in found.report.inputs]


def means(query: Tensor, document: Tensor):
    return query.sum(0) / query.size(0) - document.sum(0) / document.size(0)


def test_axes_that_the_model_does_not_need_equal_stay_apart(convert, tmp_path):
    result = convert(making.scripted(means, tmp_path / "m.pt"), ranged("query"), ranged("document"))
    query, document = torch.rand(3, 4), torch.rand(40, 4)
    got = result.run(query=query, document=document)["output"]
    np.testing.assert_allclose(got, means(query, document), atol=1e-6)


def masked_means(a: Tensor, b: Tensor, a_mask: Tensor, b_mask: Tensor):
    return (a * a_mask).mean(0) - (b * b_mask).mean(0)


def test_each_set_of_axes_that_must_be_equal_becomes_one_dimension(bench):
    found = bench(masked_means, *map(ranged, ("a", "b", "a_mask", "b_mask")))
    assert axes(found) == ["a_dim0", "b_dim0", "a_dim0", "b_dim0"]
    assert any(len(feed["a"]) != len(feed["b"]) for feed in found.feeds)
    assert not found.report.warnings


def test_an_axis_that_must_equal_a_named_one_takes_its_name(bench):
    inputs = ranged("a"), ranged("b"), ranged("a_mask", axes=["words", None]), ranged("b_mask")
    assert axes(bench(masked_means, *inputs))[::2] == ["words", "words"]


def two_caches(own: list[Tensor], cross: list[Tensor]):
    return torch.stack(own).mean([0, 1]) + torch.stack(cross).mean([0, 1])


def test_many_axes_are_parted_by_their_names(bench):
    names = [f"{kind}.{layer}" for kind in ("own", "cross") for layer in range(6)]
    assert axes(bench(two_caches, *map(ranged, names))) == ["own_0_dim0"] * 6 + ["cross_0_dim0"] * 6


def attends(past: Tensor, new: Tensor, mask: Tensor):
    return (torch.cat([past, new]) * mask).sum(0)


@pytest.mark.parametrize(
    ("past", "mask", "wanted"),
    [
        ((0, 5, 30), (1, 7, 34), "new_dim0 + past_dim0"),
        ((1, 2, 4), (2, 4, 8), "past_dim0 + new_dim0"),
    ],
)
def test_an_axis_that_must_be_a_sum_is_found(bench, past, mask, wanted):
    ends = {"past": past, "new": (1, 2, 4), "mask": mask}
    found = bench(attends, *(ranged(name, *([n] for n in sizes)) for name, sizes in ends.items()))
    assert axes(found)[2] == wanted
    assert not found.report.warnings
    assert found.verdict(found.graph()).trials


class Doubles(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(-1, 16).sum(1)


def test_multiples_come_from_the_spec_or_from_a_program(bench, tmp_path):
    free = ({0: 16 * torch.export.Dim("n", min=2, max=9)},)
    program = making.exported(Doubles(), tmp_path / "m.pt2", torch.zeros(64), dynamic_shapes=free)
    given = ranged("x", [32], [64], [144], multiple_of=[16])
    for found in (bench(program), bench(Doubles(), given)):
        assert {len(feed["x"]) for feed in found.feeds} == set(range(32, 145, 16))
        assert not found.report.warnings


class Encoder(nn.Module):
    def forward(
        self,
        ids: Tensor,
        token_type_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        if token_type_ids is not None:
            ids = ids + 100 * token_type_ids
        return ids if attention_mask is None else ids * attention_mask


@pytest.mark.parametrize("names", [("ids", "attention_mask"), ("attention_mask", "words")])
def test_a_parameters_name_binds_to_it(convert, names):
    result = convert(Encoder(), *(fixed(name, [2]) for name in names))
    feed = {name: np.float32([1, 0] if "mask" in name else [7, 8]) for name in names}
    assert result.run(**feed)["output"].tolist() == [7, 0]


class Subtracts(nn.Module):
    def forward(self, image, background):
        return image - background


def test_a_programs_names_bind_among_free_labels(convert, tmp_path):
    path = making.exported(Subtracts(), tmp_path / "m.pt2", torch.zeros(1), torch.ones(1))
    result = convert(path, fixed("background", [1]), fixed("x", [1]))
    assert result.run(x=np.float32([5]), background=np.float32([1]))["output"] == 4


@pytest.mark.parametrize(
    ("names", "constants", "says"),
    [
        (("ids", "mask"), {}, "'mask' would go to the argument 'token_type_ids'.*'attention_mask'"),
        (("ids", "attention_mask"), {"attention_mask": None}, "`constants` has too"),
    ],
)
def test_inputs_that_only_a_guess_could_bind_are_refused(bench, names, constants, says):
    with pytest.raises(Refusal, match=says):
        bench(Encoder(), *(fixed(name, [2]) for name in names), constants=constants)


def thirds(n: Tensor):
    return n // 3


def counts(n: Tensor):
    return torch.arange(int(n[0])).sum() + n


@pytest.mark.parametrize(
    ("model", "low", "high"),
    [(nn.Embedding(30522, 1), 0, 30521), (thirds, -(2**40), 2**40), (counts, 0, 1024)],
)
def test_integers_with_no_bounds_go_as_far_as_the_model_accepts(bench, model, low, high):
    found = bench(model, fixed("n", [4], "int64"))
    [domain], values = found.report.domain, np.stack([feed["n"] for feed in found.feeds])
    assert (domain.low, domain.high, domain.basis) == (low, high, "model")
    assert (values.min(), values.max()) == (low, high)
    assert [warning.code for warning in found.report.warnings] == ["weak-check"] * (model is counts)


def neighbours(nodes: Tensor, edges: Tensor):
    return nodes.index_select(0, edges)


def test_indices_into_a_free_axis_reach_its_end_at_every_size(bench):
    found = bench(neighbours, ranged("nodes"), fixed("edges", [200], "int64"))
    assert (found.report.inputs[1].values, found.report.inputs[1].into) == ("indices", "nodes_dim0")
    assert max(feed["edges"].max() for feed in found.feeds) == 63
    assert not found.report.warnings


@pytest.mark.parametrize("closed", [False, True])
def test_a_bags_offsets_are_sorted(bench, closed):
    bags = nn.EmbeddingBag(10, 4, include_last_offset=closed)
    ids = ranged("input", [4], [10], [30], dtype="int64")
    found = bench(bags, ids, fixed("offsets", [4], "int64"))
    assert found.report.inputs[1].values == ("splits" if closed else "offsets")
    assert len({tuple(feed["offsets"]) for feed in found.feeds}) > 50
    assert not found.report.warnings


def test_the_spec_says_what_an_input_holds(bench):
    real = np.float32([[[2, 3, 5, 7]], [[11, 13, 17, 19]]])
    found = bench(
        masked_means,
        fixed("a", [1, 4], values="samples"),
        fixed("b", [1, 4], values="sorted"),
        fixed("a_mask", [1, 4], values="mask"),
        fixed("b_mask", [1, 4], "int64", values="lengths", low=1, high=3),
        samples={"a": real, "b": real, "a_mask": real > 0, "b_mask": real > 0},
    )
    seen = {name: {tuple(feed[name][0]) for feed in found.feeds} for name in found.feeds[0]}
    assert seen["a"] == {(2, 3, 5, 7), (11, 13, 17, 19)}
    assert all(list(row) == sorted(row) for row in seen["b"])
    assert seen["a_mask"] >= {(0, 0, 0, 0), (1, 1, 0, 0), (1, 1, 1, 1)}
    assert (1, 0, 1, 0) not in seen["a_mask"]
    with pytest.raises(Refusal, match="'n' are to come from the samples, and the job has none"):
        bench(thirds, fixed("n", [4], values="samples"))


def grows_to_ten(x: Tensor):
    while bool(x.abs().sum() < 10):
        x = x * 2
    return x


def stretches(x: Tensor):
    return x.repeat_interleave((x.clamp(max=25).exp() + 1).long()).sum()


def crops(x: Tensor):
    return torchvision.ops.roi_align(F.pad(x[None, None], [2, 2]), x[:1, :5].relu().floor(), 2)


@pytest.mark.parametrize(
    ("model", "shape"), [(grows_to_ten, [4]), (stretches, [4]), (crops, [5, 5])]
)
def test_a_guess_that_would_hang_exhaust_or_crash_the_model_is_left_out(bench, model, shape):
    found = bench(model, fixed("x", shape))
    assert len(found.feeds) > 20


def fills(steps: Tensor, rewards: Tensor):
    result = torch.empty_like(rewards)
    for step in range(steps.size(0)):
        result[step] = rewards[step] + steps[step]
    return result


def test_sizes_at_which_a_result_is_never_written_are_not_taken(bench):
    assert axes(bench(fills, ranged("steps"), ranged("rewards"))) == ["steps_dim0"] * 2


def mean_distance(query: Tensor, documents: Tensor):
    return (query - documents).pow(2).sum() / documents.size(0) + query.size(0)


@pytest.mark.parametrize(("queries", "documents"), [(1, 5), (5, 1), (3, 3)])
def test_axes_that_broadcast_may_be_one_against_many(convert, tmp_path, queries, documents):
    path = making.scripted(mean_distance, tmp_path / "m.pt")
    result = convert(path, ranged("query"), ranged("documents"))
    feed = {"query": torch.rand(queries, 4), "documents": torch.rand(documents, 4)}
    np.testing.assert_allclose(result.run(**feed)["output"], mean_distance(**feed), rtol=1e-5)


def test_a_fault_that_shows_only_in_broadcasting_is_found(bench):
    def with_equal_sizes(results, feed):
        return {"output": np.asarray(results["output"] * (len(feed["query"]) == len(feed["b"])))}

    found = bench(mean_distance, ranged("query"), ranged("b"))
    assert found.report.inputs[1].axes == ["b_dim0 broadcast with query_dim0", None]
    assert "one name in `axes`" in found.verdict(found.graph(), change=with_equal_sizes).hints[0]
    named = bench(mean_distance, *(ranged(name, axes=["n", None]) for name in ("query", "b")))
    assert named.verdict(named.graph(), change=with_equal_sizes).trials


def newest(queries: Tensor, keys: Tensor):
    return queries + keys[keys.size(0) - queries.size(0) :]


def test_an_axis_that_need_only_be_longer_is_no_multiple(bench):
    found = bench(newest, ranged("queries", [1], [16], [128]), ranged("keys", [2], [32], [256]))
    assert axes(found) == [None, None]


def reads_its_rows(a: Tensor, b: Tensor, a_mask: Tensor, b_mask: Tensor):
    return masked_means(a, b, a_mask[torch.arange(a.size(0))], b_mask[torch.arange(b.size(0))])


def test_a_mask_that_may_be_longer_follows_its_input(bench):
    found = bench(reads_its_rows, *map(ranged, ("a", "b", "a_mask", "b_mask")))
    wanted = ["a_dim0", "b_dim0", "a_mask_dim0 at least a_dim0", "b_mask_dim0 at least b_dim0"]
    assert [item.axes[0] for item in found.report.inputs] == wanted
    assert sum(len(feed["a_mask"]) > len(feed["a"]) for feed in found.feeds) > 10
    assert not found.report.warnings
    assert found.verdict(found.graph()).trials


def test_only_a_target_may_give_an_error_for_unequal_sizes(bench):
    def refuses(results, feed):
        assert len(feed["query"]) == len(feed["b"])
        return results

    found = bench(mean_distance, ranged("query"), ranged("b"))
    assert found.verdict(graph := found.graph(), change=refuses).code == "run-failed"
    assert found.verdict(graph, "validate", change=refuses).unequal_refused > 10


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.kinds, self.years = nn.Embedding(3, 1), nn.Embedding(40, 1)

    def forward(self, rows: Tensor) -> Tensor:
        return self.kinds(rows[:, 0]) + self.years(rows[:, 1] - 1990) + rows[:, 2:3]


def test_each_column_of_a_table_has_its_own_range(bench):
    rows = np.array([[[0, 2000, 7, 0], [1, 2010, 9, 0]]])
    found = bench(Table(), fixed("rows", [2, 4], "int64"), samples={"rows": rows})
    [domain], values = found.report.domain, np.concatenate([feed["rows"] for feed in found.feeds])
    wanted = [(0, 2), (1990, 2029), (-(2**40), 2**40)]
    assert domain.columns[:3] == wanted == [*zip(values.min(0), values.max(0), strict=True)][:3]
    assert not found.report.warnings


def standardizes(image: Tensor):
    x = image.float()
    return (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True)


@pytest.mark.parametrize(
    ("model", "name", "dtype", "high"),
    [(standardizes, "image", "uint8", 255), (thirds, "masked_counts", "int64", 2**40)],
)
def test_neither_a_flat_inputs_nan_nor_a_word_in_a_name_narrows_integers(
    bench, model, name, dtype, high
):
    assert bench(model, fixed(name, [3, 32], dtype)).report.domain[0].high == high


def takes_little(x: Tensor):
    assert bool((x.std() - 1).abs() < 0.3)
    assert bool(x.mean().abs() < 0.5)
    assert bool((x[0] != x[1]).all())
    return x * 2


def test_a_model_that_rejects_most_guesses_gets_a_warning(bench):
    found = bench(takes_little, fixed("x", [4, 100]))
    assert "generated to resemble real data" in found.report.warnings[0].summary


class Encodes(nn.Module):
    def forward(self, input_ids, token_type_ids, attention_mask):
        return (input_ids + token_type_ids) * attention_mask


@pytest.mark.parametrize("form", ["scripted", "exported", "onnx"])
def test_labels_that_resemble_each_others_arguments_are_refused(bench, tmp_path, form):
    text = """g (float[2] input_ids, float[2] token_type_ids, float[2] attention_mask)
        => (float[2] y) { y = Sum(input_ids, token_type_ids, attention_mask) }"""
    model = {
        "scripted": lambda: Encodes(),
        "exported": lambda: making.exported(
            Encodes(), tmp_path / "m.pt2", *torch.ones(3, 2).clone()
        ),
        "onnx": lambda: making.onnx_file(text, tmp_path / "m.onnx"),
    }[form]()
    with pytest.raises(Refusal, match=r"'attn_mask' would go to the argument 'token_type_ids'"):
        bench(model, *(fixed(name, [2]) for name in ("ids", "attn_mask", "types")))
    assert bench(model, *(fixed(f"input_{n}", [2]) for n in range(3))).feeds


def clusters(x: Tensor):
    rest, total = F.normalize(x, dim=1), torch.zeros(x.size(1))
    while rest.size(0) > 0:
        total = total + rest[0]
        rest = rest[rest @ rest[0] < 0.9]
    return total


def test_a_loop_that_ends_on_a_size_cannot_hang_the_job(bench):
    assert len(bench(clusters, fixed("x", [4, 8])).feeds) > 20
