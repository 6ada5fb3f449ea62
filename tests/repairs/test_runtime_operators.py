"""Each definition of one of ONNX Runtime's own operators, against the runtime's kernel."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from modelkiln.repairs.runtime.definitions import DEFINITIONS
from modelkiln.repairs.runtime.rule import DOMAIN, RuntimeOperator
from tests.repairing import repaired, run
from tests.repairs.one_operator import Fixed

RNG = np.random.default_rng(0)


def x(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def w(*shape):
    return Fixed(x(*shape) / 2)


def whole(high, *shape, dtype=np.int32):
    return RNG.integers(high, size=shape).astype(dtype)


def u8(*shape):
    return whole(256, *shape, dtype=np.uint8)


def i8(*shape):
    return Fixed(RNG.integers(-60, 60, shape), np.int8)


def scale(step):
    return Fixed(step, np.float32)


def steps(step=0.03, zero=120):
    return scale(step), Fixed(zero, np.uint8)


def case(op, *inputs, outputs=1, domain=DOMAIN, **attributes):
    return pytest.param(op, inputs, outputs, domain, attributes, id=op)


MASK = np.array([[1, 1, 1], [1, 1, 0]], np.int32)
SIGNED, HEADS = Fixed(0, np.int8), {"num_heads": 2}
GROUPS, TABLES = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}, (w(16, 8), w(16, 8))
BLOCKS = {"K": 40, "N": 3, "block_size": 16}
IDS = (whole(9, 2, 3), whole(2, 2, 3))
EMBEDDINGS = ((9, 8), (5, 8), (2, 8), (8,), (8,))
CASES = [
    case("FusedConv", x(1, 2, 5, 5), w(3, 2, 3, 3), w(3), activation="Relu", pads=[1, 0, 1, 0]),
    case(
        "FusedConv", x(1, 2, 5, 5), w(3, 2, 1, 1), activation="Clip", activation_params=[0.0, 0.5]
    ),
    case(
        "FusedGemm", x(2, 3), w(4, 3), w(4), transB=1, activation="LeakyRelu", activation_alpha=0.2
    ),
    case("FusedMatMul", x(3, 2, 4), x(2, 5, 4), transBatchA=1, transB=1, alpha=0.5),
    case("TransposeMatMul", x(2, 4, 3), x(2, 4, 5), transA=1),
    *(case(op, x(2, 4)) for op in ("Gelu", "FastGelu", "QuickGelu")),
    *(case(op, x(2, 4), w(4)) for op in ("BiasGelu", "FastGelu")),
    case("GridSample", x(1, 2, 4, 4), x(1, 3, 3, 2), padding_mode="border"),
    case("SimplifiedLayerNormalization", x(2, 3, 8), w(8), domain="", epsilon=0.1),
    case("SkipLayerNormalization", x(2, 3, 8), x(2, 3, 8), w(8), w(8), w(8), epsilon=0.1),
    case("SkipSimplifiedLayerNormalization", x(2, 3, 8), x(2, 3, 8), w(8), w(8), epsilon=0.1),
    case("EmbedLayerNormalization", *IDS, *(w(*s) for s in EMBEDDINGS), MASK, outputs=2),
    case("Attention", x(2, 3, 8), w(8, 24), w(24), MASK, **HEADS),
    case(
        "Attention",
        x(2, 3, 8),
        w(8, 24),
        w(24),
        MASK.sum(1, np.int32),
        None,
        x(2, 2, 3, 3),
        **HEADS,
    ),
    case(
        "Attention",
        x(2, 3, 8),
        w(8, 24),
        w(24),
        None,
        x(2, 2, 2, 4, 4),
        outputs=2,
        unidirectional=1,
        **HEADS,
    ),
    case("MultiHeadAttention", x(2, 4, 8), x(2, 3, 8), x(2, 3, 8), w(24), MASK, **HEADS),
    case(
        "MultiHeadAttention",
        x(2, 1, 8),
        x(2, 1, 8),
        x(2, 1, 8),
        None,
        None,
        None,
        x(2, 2, 3, 4),
        x(2, 2, 3, 4),
        outputs=3,
        **HEADS,
    ),
    *(
        case("RotaryEmbedding", x(2, 3, 32), whole(9, 2, 3, dtype=np.int64), *TABLES, interleaved=n)
        for n in (0, 1)
    ),
    case(
        "GroupQueryAttention",
        x(1, 3, 64),
        x(1, 3, 32),
        x(1, 3, 32),
        None,
        None,
        np.int32([2]),
        np.int32(3),
        *TABLES,
        do_rotary=1,
        local_window_size=2,
        **GROUPS,
    ),
    case(
        "GroupQueryAttention",
        x(2, 1, 128),
        None,
        None,
        x(2, 2, 4, 16),
        x(2, 2, 4, 16),
        np.int32([4, 4]),
        np.int32(5),
        *TABLES,
        do_rotary=1,
        softcap=2.0,
        **GROUPS,
    ),
    *(
        case(op, u8(2, 9), *steps(), u8(2, 9), *steps(0.02), *steps(0.07))
        for op in ("QLinearAdd", "QLinearMul")
    ),
    *(
        case(op, u8(1, 2, 3, 3), *steps(), *steps(0.011, 9))
        for op in ("QLinearSigmoid", "QLinearGlobalAveragePool")
    ),
    case("QLinearLeakyRelu", u8(2, 9), *steps(), *steps(0.017), alpha=0.2),
    case("QLinearAveragePool", u8(1, 2, 4, 4), *steps(), *steps(0.017), kernel_shape=[3, 3]),
    case("QLinearSoftmax", u8(2, 9), *steps(), *steps(1 / 256, 0), opset=13),
    case("QLinearConcat", *steps(0.041), u8(2, 3), *steps(), u8(2, 2), *steps(0.02), axis=1),
    case("QLinearWhere", x(2, 3) > 0, u8(2, 3), *steps(), u8(2, 3), *steps(0.02), *steps(0.041)),
    case("QuantizeLinear", x(2, 9), *steps()),
    case("DequantizeLinear", u8(2, 9), *steps()),
    case(
        "QGemm",
        u8(2, 6),
        *steps(),
        i8(4, 6),
        scale(0.01),
        SIGNED,
        Fixed([9] * 4, np.int32),
        *steps(),
        transB=1,
    ),
    case(
        "MatMulIntegerToFloat",
        u8(2, 6),
        i8(6, 4),
        scale(0.03),
        scale(0.01),
        steps()[1],
        SIGNED,
        w(4),
    ),
    case("DynamicQuantizeMatMul", x(2, 6), i8(6, 4), scale(0.01), SIGNED, w(4)),
    case(
        "QAttention",
        u8(2, 3, 8),
        i8(8, 24),
        w(24),
        scale(0.03),
        scale(0.01),
        MASK,
        steps()[1],
        SIGNED,
        **HEADS,
    ),
    case(
        "QEmbedLayerNormalization",
        *IDS,
        *(Fixed(u8(*s)) for s in EMBEDDINGS),
        MASK,
        *[scale(0.01)] * 5,
        *[steps()[1]] * 5,
        outputs=2,
    ),
    *(
        case("MatMulNBits", x(2, 40), Fixed(u8(3, 3, 2 * n)), w(3, 3), bits=n, **BLOCKS)
        for n in (4, 8)
    ),
    case("MatMulNBits", x(2, 40), Fixed(u8(3, 3, 8)), w(3, 3), Fixed(u8(3, 2)), bits=4, **BLOCKS),
    case("GatherBlockQuantized", Fixed(u8(5, 16)), whole(5, 3), w(5, 2), block_size=16),
]


def graph_of(op, inputs, outputs, domain, attributes):
    """Gives the graph, with the types of the runtime's results, and its feed."""
    names = ["" if given is None else f"x{index}" for index, given in enumerate(inputs)]
    pairs = [(name, given) for name, given in zip(names, inputs, strict=True) if name]
    feed = {name: np.asarray(given) for name, given in pairs if not isinstance(given, Fixed)}
    weights = [onnx.numpy_helper.from_array(g.array, name) for name, g in pairs if name not in feed]
    results = [f"y{index}" for index in range(outputs)]
    node = onnx.helper.make_node(op, names, results, domain=domain, **attributes)

    def typed(name, array):
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        return onnx.helper.make_tensor_value_info(name, kind, array.shape)

    def model(described):
        given = [*map(typed, feed, feed.values())]
        graph = onnx.helper.make_graph([node], "g", given, described, weights)
        opsets = [onnx.helper.make_opsetid(*pair) for pair in (("", 18), (DOMAIN, 1))]
        return ir.from_proto(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10))

    wanted = run(model([onnx.ValueInfoProto(name=name) for name in results]), feed)
    return model([*map(typed, results, wanted)]), feed, wanted


@pytest.mark.parametrize(("op", "inputs", "outputs", "domain", "attributes"), CASES)
def test_a_definition_gives_the_kernels_results(op, inputs, outputs, domain, attributes):
    model, feed, wanted = graph_of(op, inputs, outputs, domain, attributes)
    context = repaired(RuntimeOperator(), model)
    assert context.changes, [decline.reason for decline in context.declined]
    assert DOMAIN not in context.model.opset_imports
    for got, own in zip(run(context.model, feed), wanted, strict=True):
        assert (got.dtype, got.shape) == (own.dtype, own.shape)
        # A kernel may round a value that is halfway between two steps to either.
        atol = 1 if own.dtype == np.uint8 else 1e-4
        np.testing.assert_allclose(got.astype(float), own, 1e-4, atol)


def test_each_definition_has_a_case():
    assert {each.id for each in CASES} == set(DEFINITIONS)


def test_an_option_with_no_definition_is_declined():
    inputs, options = (x(2, 3, 8), w(8, 24), w(24), np.int32([3, 2, 0, 1])), HEADS
    context = repaired(RuntimeOperator(), graph_of("Attention", inputs, 1, DOMAIN, options)[0])
    assert ["mask" in decline.reason for decline in context.declined] == [True]
