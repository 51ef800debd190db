"""The shape of the graphs that the sketch rules are handed, and that fusing changes no answer."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.frontend import zoo
from tenset.program.expression import Operation
from tenset.program.index import Index
from tenset.program.operators.attention import attention_of
from tenset.program.operators.contraction import separable_products


def kernels(network):
    return [
        [stage.name for stage in node.graph.stages if stage.reduce_axes] for node in network.nodes
    ]


def test_a_residual_block_is_a_kernel_for_each_convolution(parse_onnx, import_checked):
    network = import_checked(
        parse_onnx(
            """(float[1, 3, 9, 9] x) => (float[] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w) b = BatchNormalization(a, g, s, m, v) c = Relu(b)
            d = Conv(c, u) e = Add(d, c) f = Sigmoid(e) h = Mul(e, f) y = GlobalMaxPool(h) }""",
            w=(8, 3, 3, 3),
            u=(8, 8, 1, 1),
            g=(8,),
            s=(8,),
            m=(8,),
            v=(8,),
        )
    )
    assert kernels(network) == [["conv"], ["conv"], ["max"]]
    first, second, _ = (node.graph for node in network.nodes)
    assert str(first.main_stage.body) == "(pad[0, h + kh, kw + w, c] * weight[f, c, kh, kw])"
    assert [stage.shape for stage in first.inputs if stage.is_weight] == [(8, 3, 3, 3), (8,)]
    assert "pad" not in second.by_name and second.output.shape == (1, 9, 9, 8)


def test_a_concatenation_is_its_convolutions_prologue(parse_onnx, import_checked):
    network = import_checked(
        parse_onnx(
            """(float[1, 3, 6, 6] x) => (float[] y) {
            a = Conv(x, w) b = Conv(a, u) c = Concat<axis = 1>(a, b) d = Relu(c)
            e = Conv<pads = [1, 1, 1, 1]>(d, t) y = GlobalAveragePool(e) }""",
            w=(4, 3, 1, 1),
            u=(4, 4, 1, 1),
            t=(2, 8, 3, 3),
        )
    )
    assert kernels(network) == [["conv"], ["conv"], ["conv"], ["sum"]]


@pytest.mark.parametrize("batch", [1, 2])
def test_attention_needs_no_copy(parse_onnx, import_checked, batch):
    network = import_checked(
        parse_onnx(
            f"""(float[{batch}, 5, 12] x) => (float[] y) {{
            all = MatMul(x, w) split = Reshape(all, heads) q0, k0, v0 = Split<axis = 2>(split)
            q = Transpose<perm = [0, 2, 1, 3]>(q0) k = Transpose<perm = [0, 2, 3, 1]>(k0)
            v = Transpose<perm = [0, 2, 1, 3]>(v0) qs = Mul(q, root) ks = Mul(k, root)
            scores = MatMul(qs, ks) p = Softmax(scores) c = MatMul(p, v)
            t = Transpose<perm = [0, 2, 1, 3]>(c) shape = Shape(x) joined = Reshape(t, shape)
            o = MatMul(joined, u) y = Add(o, x) }}""",
            13,
            w=(12, 36),
            u=(12, 12),
            heads=np.array([0, 0, 9, 4]),
            root=np.float32(0.7),
        )
    )
    assert kernels(network) == [
        ["dense"],
        ["batch_matmul", "max", "sum", "batch_matmul#2"],
        ["dense"],
    ]
    assert "//" not in "".join(str(node.graph) for node in network.nodes)


def test_a_decomposed_layer_norm_is_one_kernel(parse_onnx, import_checked):
    network = import_checked(
        parse_onnx(
            """(float[2, 5, 12] x, float[2, 5, 12] r) => (float[] y) {
            s = Add(x, r) m = ReduceMean<axes = [-1]>(s) c = Sub(s, m) p = Pow(c, two)
            v = ReduceMean<axes = [-1]>(p) e = Add(v, two) d = Sqrt(e) n = Div(c, d)
            y = Mul(n, g) }""",
            11,
            two=np.float32(2),
            g=(12,),
        )
    )
    (node,) = network.nodes
    computed = [stage for stage in node.graph.stages if stage.body]
    assert {stage.shape for stage in computed} == {(2, 5), (2, 5, 12)}
    assert "pow" not in str(node.graph) and "/" in str(node.graph.output.body)


def test_a_transposed_convolution_multiplies_no_zeros(parse_onnx, import_checked):
    network = import_checked(
        parse_onnx(
            """(float[1, 6, 5, 5] x) => (float[] y) {
            a = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w) y = Relu(a) }""",
            w=(6, 3, 4, 4),
        )
    )
    graph = network.nodes[0].graph
    assert graph.main_stage.iterations == 5 * 5 * 6 * 3 * 4 * 4
    assert graph.output.name == "relu"


@pytest.mark.parametrize(
    ("name", "tasks"), [("resnet_18", 21), ("mobilenet_v3", 46), ("dcgan", 6), ("bert_tiny", 9)]
)
def test_the_zoo_has_the_form_that_sketches_expect(import_checked, name, tasks):
    network = import_checked(zoo.build(name))
    assert sum(not reductions for reductions in kernels(network)) <= 1
    assert len({node.graph.digest for node in network.nodes}) == tasks
    for node in network.nodes:
        main = node.graph.main_stage
        if main.name == "batch_matmul":
            assert attention_of(node.graph)
        elif main.name in ("conv", "conv_transpose", "dense"):
            assert isinstance(main.body, Operation) and main.body.operands == tuple(main.loads)
            assert node.graph.output.shape == main.shape or separable_products(node.graph)
            for reader in node.graph.consumers(main.name):
                assert main(*map(Index.of, reader.axes)) in reader.loads


@st.composite
def programs(draw):
    """Random views, maps, reductions and products, each of which may read any earlier value."""
    shapes, lines, constants = {"x": (2, 4, 3, 6)}, [], {}

    def constant(value):
        constants[f"c{len(constants)}"] = value
        return f"c{len(constants) - 1}"

    for number in range(draw(st.integers(2, 9))):
        x = draw(st.sampled_from([*shapes, *[list(shapes)[-1]] * 4]))
        shape = list(shapes[x])
        axis = draw(st.integers(0, 3))
        alike = draw(
            st.sampled_from(
                [
                    name
                    for name, other in shapes.items()
                    if all(size in (1, mine) for size, mine in zip(other, shape, strict=True))
                ]
            )
        )
        match draw(st.integers(0, 11)):
            case 0:
                order = draw(st.permutations(range(4)))
                line, shape = f"Transpose<perm = {order}>({x})", [shape[a] for a in order]
            case 1:
                shape = draw(
                    st.permutations([shape[0] * shape[1], *shape[2:], 1]) | st.permutations(shape)
                )
                line = f"Reshape({x}, {constant(np.array(shape))})"
            case 2:
                start, step = draw(st.sampled_from([(shape[axis] // 2, 1), (0, 2), (-1, -1)]))
                parts = (constant(np.array([n])) for n in (start, 999 * step, axis, step))
                line = f"Slice({x}, {', '.join(parts)})"
                shape[axis] = len(range(shape[axis])[start::step])
            case 3:
                other = alike if shapes[alike] == shapes[x] else x
                line, shape[axis] = f"Concat<axis = {axis}>({x}, {other})", shape[axis] * 2
            case 4:
                line = f"{draw(st.sampled_from(['Add', 'Mul', 'Max']))}({x}, {alike})"
            case 5:
                line = f"Tanh({x})"
            case 6:
                axes = sorted({axis, draw(st.integers(0, 3))})
                line = f"ReduceMean({x}, {constant(np.array(axes))})"
                shape = [1 if a in axes else size for a, size in enumerate(shape)]
            case 7:
                line = f"Softmax<axis = {axis}>({x})"
            case 8:
                kernel = draw(st.sampled_from([1, 3]))
                weight, shape[1] = constant((4, shape[1], kernel, kernel)), 4
                line = f"Conv<pads = {[kernel // 2] * 4}>({x}, {weight})"
            case 9:
                batch = draw(st.sampled_from([(), (shape[1],)]))
                line, shape[3] = f"MatMul({x}, {constant((*batch, shape[3], 4))})", 4
            case 10:
                pads = np.zeros(8, int)
                pads[[axis, axis + 4]], shape[axis] = (1, 2), shape[axis] + 3
                mode = draw(st.sampled_from(["constant", "edge"]))
                line = f'Pad<mode = "{mode}">({x}, {constant(pads)})'
            case _:
                line = f"Gather<axis = {axis}>({x}, {constant(np.array([-1, 0, 0]))})"
                shape[axis] = 3
        if math.prod(shape) < 5000:
            shapes[f"v{number}"] = tuple(shape)
            lines.append(f"v{number} = {line}")
    outputs = {list(shapes)[-1], draw(st.sampled_from(list(shapes)[1:]))}
    listed = ", ".join(f"float[] {name}" for name in sorted(outputs))
    return f"(float[2, 4, 3, 6] x) => ({listed}) {{ {' '.join(lines)} }}", constants


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(program=programs())
def test_random_programs(parse_onnx, import_checked, program):
    import_checked(parse_onnx(program[0], **program[1]))
