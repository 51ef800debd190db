"""If, Loop and Scan against ONNX Runtime."""

import numpy as np
import pytest

import tenset
from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import Refused, interpret
from tenset.frontend.network import Branch, Loop, Read, all_actions

NUMBERS = {"zero": np.int64(0), "one": np.int64(1), "first": np.array([0]), "yes": np.True_}


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, "float32")


def either(name, condition, then, otherwise):
    """Each side is nodes that end in its result, `@`."""
    sides = (
        f"{side}_branch = g () => ({name}_{side}) {{ {nodes.replace('@', f'{name}_{side}')} }}"
        for side, nodes in (("then", then), ("else", otherwise))
    )
    return f"{name} = If({condition}) <{', '.join(sides)}>"


def actions_of(network, kind):
    return [action for action in all_actions(network.actions) if isinstance(action, kind)]


def test_branches_nest_on_data_and_on_sizes(agrees):
    inner = either("inner", "is_long", "@ = Concat<axis = 0>(x, x)", "@ = Neg(x)")
    text = f"""(float[n, 2] x) => (float[] y) {{
        total = ReduceSum<keepdims = 0>(x) k = CastLike(one, x) is_large = Greater(total, k)
        size = Size(x) two = Add(one, one) is_long = Greater(size, two)
        {either("y", "is_large", f"{inner} @ = Relu(inner)", "@ = Transpose(x)")} }}"""
    agrees(text, [[np.full((n, 2), v)] for n in (3, 1, 0) for v in (2, -1)], **NUMBERS)


def test_sides_of_other_ranks_join_as_soon_as_they_agree(agrees, parse_onnx):
    def squeezed(n):
        return f"""s{n} = Shape<end = 1>(x{n}) is_one{n} = Equal(s{n}, one)
            {either(f"a{n}", f"is_one{n}", f"@ = Squeeze(x{n}, first)", f"@ = Identity(x{n})")}
            b{n} = Tanh(a{n}) x{n + 1} = Add(b{n}, x{n})"""

    text = f"(float[n, 2] x0) => (float[] x14) {{ {' '.join(map(squeezed, range(14)))} }}"
    agrees(text, [[floats(1, 2)], [floats(3, 2)]], **NUMBERS)
    assert len(actions_of(import_network(parse_onnx(text, **NUMBERS), "m"), Branch)) == 14


def test_a_fork_on_data_moves_out_of_the_graph_that_it_is_in(agrees):
    inner = either("inner", "is_up", "@ = Unsqueeze(p, first)", "@ = Neg(p)")
    nodes = f"""p = MatMul(x, w) s = ReduceSum<keepdims = 0>(p) is_up = Greater(s, k) {inner}
        @ = Identity(inner)"""
    text = f"""(float[2, 2] x, bool c) => (float[] y) {{
        {either("r", "c", nodes, "@ = Relu(x)")} y = Flatten(r) }}"""
    cases = [[floats(2, 2) * sign, c] for sign in (1, -1) for c in (True, False)]
    agrees(text, cases, w=(2, 2), k=np.float32(0), **NUMBERS)


def test_integers_stay_sizes_across_a_branch(agrees, parse_onnx):
    text = f"""(float[n, m] x, bool c) => (float[] y) {{
        {either("shape", "c", "@ = Shape(x)", "t = Transpose(x) @ = Shape(t)")}
        y = Reshape<allowzero = 1>(x, shape) }}"""
    agrees(text, [[floats(2, 3), True], [floats(2, 3), False], [floats(0, 3), False]])
    assert len(actions_of(import_network(parse_onnx(text), "m"), Read)) == 1


def test_an_invalid_side_is_an_error_of_the_runs_that_take_it(parse_onnx):
    text = f"""(float[2, 3] x, bool c) => (float[] y) {{
        {either("y", "c", "@ = MatMul(x, x)", "@ = Neg(x)")} }}"""
    network, x = import_network(parse_onnx(text), "m"), floats(2, 3)
    np.testing.assert_array_equal(interpret(network, [x, False])[0], -x)
    with pytest.raises(Refused, match=r"input 'c'.*\(MatMul\).*cannot be multiplied"):
        interpret(network, [x, True])


def test_all_that_is_unsupported_inside_is_in_one_line(parse_onnx):
    text = f"""(float[2] x, bool c, int64 n) => (float[] z) {{
        {either("y", "c", "@ = local.A(x)", "@ = local.B(x)")}
        v = Loop(n, c, x) <body = g (int64 i, bool go, a) => (go, b) {{ b = local.C(a) }}>
        z = Loop(n, c, y) <body = g (int64 i, bool go, a) => (go, b) {{ b = local.D(a, v) }}> }}"""
    with pytest.raises(TensetError, match=r"m: cannot import local.A, local.B, local.C, local.D;"):
        import_network(parse_onnx(text), "m")


@pytest.mark.parametrize("limits", ["count, starts", 'count, ""', '"", starts'])
def test_a_loop_ends_by_its_count_or_its_condition(agrees, limits):
    text = f"""(float[n] x, int64 count, bool starts) => (float[] y, float[] all, int64[] turns) {{
        y, all, turns = Loop({limits}, x) <body = g (int64 i, bool go, float[n] a)
            => (bool on, float[n] b, float[n] row, int64 turn) {{
            b = Add(a, x) row = Neg(b) turn = Identity(i)
            total = ReduceSum<keepdims = 0>(b) on = Less(total, limit) }}> }}"""
    cases = [(3, 2, True), (3, 50, True), (1, 0, True), (2, -1, True), (2, 5, False)]
    agrees(text, [[np.ones(n), *rest] for n, *rest in cases], limit=np.float32(12))


def test_carried_shapes_and_integers_change_in_any_way(agrees):
    text = """(float[n, 2] x, int64 count) => (float[] a, float[] b, float[] c, int64 d, int64 e) {
        a, b, c, d, e = Loop(count, yes, x, x, x, one, one)
        <body = g (int64 i, bool go, float[?, ?] p, float[?, ?] q, float[?, ?] r, s, t)
            => (on, v, w, z, k, l) {
            on = Identity(go) v = Concat<axis = 0>(p, x) w = Concat<axis = 1>(q, q) z = Transpose(r)
            k = Add(s, one) l = Mul(t, large) }> }"""
    cases = [[floats(n, 2), count] for n, count in ((3, 3), (1, 0), (0, 2), (2, 1))]
    agrees(text, cases, large=np.int64(100_003), **NUMBERS)


def test_loops_nest_and_read_the_graphs_around_them(agrees):
    step = either("d", "is_same", "@ = Mul(c, row)", "@ = Add(c, x)")
    text = f"""(float[n, 2] x) => (float[] y, float[] all) {{
        shape = Shape(x) n = Gather(shape, zero)
        y, all = Loop(n, yes, x)
        <body = g (int64 i, bool go, a) => (on, b, float[2] row) {{
            on = Identity(go) row = Gather(x, i) turns = Add(i, one)
            b = Loop(turns, yes, a) <body = g (int64 j, bool go2, c) => (on2, d) {{
                on2 = Identity(go2) is_same = Equal(i, j) {step} }}> }}> }}"""
    agrees(text, [[floats(n, 2)] for n in (3, 1, 0)], **NUMBERS)


def test_a_counter_and_its_condition_cost_no_kernel(agrees, parse_onnx):
    text = """(float[n, 2] x) => (float[] all) {
        shape = Shape(x) n = Gather(shape, zero) starts = Less(zero, n)
        last, all = Loop("", starts, zero)
        <body = g (int64 i, bool go, t) => (on, u, float[2] y) {
            row = Gather(x, t) y = Tanh(row) u = Add(t, one)
            a = Cast<to = 1>(u) b = Cast<to = 1>(n) on = Less(a, b) }> }"""
    agrees(text, [[floats(n, 2)] for n in (3, 1, 0)], **NUMBERS)
    network = import_network(parse_onnx(text, **NUMBERS), "m")
    assert (len(network.nodes), actions_of(network, Read)) == (1, [])
    assert network.outputs[0].shape == network.inputs[0].shape


def test_a_fixed_count_is_unrolled_only_where_a_rank_changes(agrees, parse_onnx):
    text = """(float[2] x) => (float[] y) {{ z = Loop(count, yes, x)
        <body = g (int64 i, bool go, a) => (on, b) {{ on = Identity(go) b = {} }}>
        y = Flatten(z) }}"""
    rising, count = text.format("Unsqueeze(a, first)"), np.int64(3)
    agrees(rising, [[floats(2)]], count=count, **NUMBERS)
    network = import_network(parse_onnx(text.format("Tanh(a)"), count=count, **NUMBERS), "m")
    assert (len(network.nodes), len(actions_of(network, Loop))) == (1, 1)
    with pytest.raises(TensetError, match=r"Loop \(at 'z': a value changes its rank"):
        import_network(parse_onnx(rising, count=np.int64(1000), **NUMBERS), "m")


def test_a_sum_may_start_as_a_scalar(agrees):
    text = """(float[n] x, int64 count) => (float[] y, int64[] turns) {
        z, turns = Loop(count, yes, k) <body = g (int64 i, bool go, a) => (on, b, int64 turn) {
            on = Identity(go) b = Add(a, x) turn = Identity(i) }>
        y = Mul(z, x) }"""
    agrees(text, [[floats(2), count] for count in (3, 1, 0)], k=np.float32(1), **NUMBERS)


def test_a_list_is_read_and_emptied_in_loops(agrees):
    text = """(float[n, 2] x) => (float[] y) {
        rows = SplitToSequence<keepdims = 0>(x) n = SequenceLength(rows) starts = Less(zero, n)
        pair = SequenceConstruct(x, w) last = Neg(one) two = Add(one, one)
        rest, y = Loop("", starts, rows, k)
        <body = g (int64 i, bool go, list, float[2] a) => (on, less, b) {
            row = SequenceAt(list, last) less = SequenceErase(list)
            left = SequenceLength(less) on = Greater(left, zero)
            at = Mod(i, two) e = SequenceAt(pair, at) s = ReduceSum<keepdims = 0>(e)
            t = Mul(a, s) b = Add(t, row) }> }"""
    agrees(text, [[floats(n, 2)] for n in (3, 1, 0)], k=(2,), w=(5, 3), **NUMBERS)


def test_a_library_has_loops_and_branches_inside_each_other(parse_onnx, tmp_path, quick_runs):
    step = either("more", "is_up", "@ = SequenceInsert(kept, r)", "@ = Identity(kept)")
    text = f"""(float[n, 2] x) => (float[m, 2] y) {{
        shape = Shape(x) n = Gather(shape, zero) none = SequenceConstruct(k)
        all = Loop(n, yes, none) <body = g (int64 i, bool go, list) => (on, longer) {{
            on = Identity(go)
            longer = Loop(i, yes, list) <body = g (int64 j, bool go2, kept) => (on2, more) {{
                on2 = Identity(go2) r = Gather(x, j) s = ReduceSum<keepdims = 0>(r)
                is_up = Greater(s, level) {step} }}> }}>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(all) }}"""
    k = np.float32([7, 8])
    model = parse_onnx(text, k=k, level=np.float32(0), **NUMBERS)
    tenset.compile(model, tmp_path / "model.so", input_shape="0..7,2", n_trials=0, threads=1)
    library = tenset.load(tmp_path / "model.so")
    for x in (floats(0, 2), floats(1, 2), floats(7, 2)):
        expected = [k, *(row for i in range(len(x)) for row in x[:i] if row.sum() > 0)]
        np.testing.assert_array_equal(library(x), expected)


def test_a_stacked_output_must_keep_its_shape(parse_onnx):
    text = """(int64[n] sizes, int64 count) => (int64[] y) { y = Loop(count, yes)
        <body = g (int64 i, bool go) => (go, row) {
            size = Gather(sizes, i) row = Range(zero, size, one) }> }"""
    network = import_network(parse_onnx(text, **NUMBERS), "m")
    assert interpret(network, [[2, 2, 3], 2])[0].tolist() == [[0, 1], [0, 1]]
    with pytest.raises(Refused, match="changes its shape from turn to turn"):
        interpret(network, [[2, 2, 3], 3])


def test_a_scan_takes_any_axes_and_directions(agrees):
    text = """(float[n] h, float[t, n] x, float[n, t] z) => (float[] last, float[] a, float[] b) {
        last, a, b = Scan(h, x, z) <num_scan_inputs = 2,
            scan_input_axes = [0, -1], scan_input_directions = [1, 0],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1],
            body = g (s, p, q) => (u, v, w) {
                m = Mul(s, p) u = Add(m, q) v = Neg(u) w = Abs(m) }> }"""
    agrees(text, [[floats(n), floats(t, n), floats(n, t)] for t, n in ((4, 3), (1, 1), (2, 5))])


def test_the_old_scan_has_a_batch_of_lengths(agrees):
    text = """(int64[b] lengths, float[b, 2] h, float[b, t, 2] x) => (float[] last, float[] y) {
        last, y = Scan(lengths, h, x) <num_scan_inputs = 1, directions = [1],
            body = g (float[2] s, float[2] p) => (float[2] u, float[2] v) {
                u = Add(s, p) v = Neg(u) }> }"""
    agrees(text, [[[3, 1], floats(2, 2), floats(2, 3, 2)]], opset=8)


def appending(element, then):
    """A list `all` of an element for each turn `i`."""
    return f"""(float[n, 2] x, int64 count, int64 at) => (float[] y) {{
        none = SequenceEmpty() all = Loop(count, yes, none)
        <body = g (int64 i, bool go, list) => (on, more) {{
            on = Identity(go) end = Unsqueeze(i, first) k = Cast<to = 1>(i) {element}
            more = SequenceInsert(list, e) }}> {then} }}"""


EVEN, UNEVEN = "e = Add(x, k)", "s = Slice(x, first, end) e = Add(s, k)"
JOINED = "y = ConcatFromSequence<axis = 0>(other)"
SWAPPED = """other = SequenceMap(all, x) <body = g (float[?, ?] p, float[?, ?] q)
    => (float[?, ?] r) { t = Concat<axis = 0>(p, q) r = Transpose(t) }>"""


@pytest.mark.parametrize("element", [EVEN, UNEVEN])
@pytest.mark.parametrize(
    "then",
    [
        "y = SequenceAt(all, at)",
        f"other = SequenceInsert(all, x, at) {JOINED}",
        "other = SequenceErase(all, at) y = SequenceAt(other, zero)",
        f"longer = SequenceInsert(all, x, zero) other = SequenceErase(longer) {JOINED}",
        "length = SequenceLength(all) y = Cast<to = 1>(length)",
        f"{SWAPPED} y = ConcatFromSequence<axis = 1>(other)",
    ],
)
def test_a_list_grows_in_a_loop(agrees, element, then):
    cases = [[floats(n, 2), count, at] for n, count, at in ((3, 4, 1), (2, 3, -1), (1, 2, 0))]
    agrees(appending(element, then), cases, **NUMBERS)


def test_a_list_of_one_shape_is_stacked_without_a_table(agrees, parse_onnx):
    text = appending(EVEN, "y = ConcatFromSequence<axis = 1, new_axis = 1>(all)")
    agrees(text, [[floats(3, 2), 4, 0], [floats(0, 2), 1, 0]], **NUMBERS)
    (loop,) = actions_of(import_network(parse_onnx(text, **NUMBERS), "m"), Loop)
    assert len(loop.results) == 1


@pytest.mark.parametrize(
    ("then", "error"),
    [
        ("y = SequenceAt(all, at)", "has no position"),
        ("y = ConcatFromSequence<axis = 1>(all)", "its elements differ along axis 0"),
    ],
)
def test_a_list_refuses_what_it_cannot_give(parse_onnx, then, error):
    network = import_network(parse_onnx(appending(UNEVEN, then), **NUMBERS), "m")
    with pytest.raises(Refused, match=error):
        interpret(network, [floats(3, 2), 3, 3])


@pytest.mark.parametrize(
    "split", ["<axis = 1, keepdims = 0>(x)", "<axis = 1>(x, k)", "<axis = 1>(x, sizes)"]
)
def test_a_tensor_splits_into_any_number_of_parts(agrees, split):
    text = f"""(float[2, n] x, int64 k, int64[m] sizes) => (float[] y, float[] z) {{
        all = SplitToSequence{split} y = SequenceAt(all, last)
        z = ConcatFromSequence<axis = -1>(all) }}"""
    agrees(text, [[floats(2, 5), 2, [1, 0, 4]], [floats(2, 1), 3, [1]]], last=np.int64(-1))


def test_branches_give_sequences_of_other_lengths(agrees):
    text = f"""(float[n] x, bool c) => (float[] y) {{ twice = Concat<axis = 0>(x, x)
        {either("other", "c", "@ = SequenceConstruct(x, twice)", "@ = SequenceEmpty()")}
        all = SequenceInsert(other, x) y = ConcatFromSequence<axis = 0>(all) }}"""
    agrees(text, [[floats(n), c] for n in (3, 0) for c in (True, False)])


def test_an_optional_gets_its_value_in_a_loop(agrees):
    step = either("e", "has", "v = OptionalGetElement(o) @ = Mul(v, x)", "@ = Neg(x)")
    result = either("y", "is_set", "@ = OptionalGetElement(last)", "@ = Identity(x)")
    text = f"""(float[n] x, int64 count) => (float[] y) {{ none = Optional<type = float[?]>()
        last = Loop(count, yes, none) <body = g (int64 i, bool go, o) => (on, p) {{
            on = Identity(go) has = OptionalHasElement(o) {step} p = Optional(e) }}>
        is_set = OptionalHasElement(last) {result} }}"""
    agrees(text, [[floats(3), count] for count in (3, 1, 0)], **NUMBERS)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (
            "(seq(float[2]) s) => (float[] y) { y = SequenceAt(s, zero) }",
            "input 's' is not a tensor",
        ),
        (
            "(float[2] x) => (seq(float[2]) s) { s = SequenceConstruct(x) }",
            "output 's' is not a tensor",
        ),
        (
            f"(float[1] x, bool c) => (y) {{ {either('y', 'c', '@ = Squeeze(x)', '@ = Neg(x)')} }}",
            "the rank or type of an output depends on the inputs",
        ),
    ],
)
def test_a_models_own_inputs_and_outputs_are_tensors_of_one_rank(parse_onnx, text, error):
    with pytest.raises(TensetError, match=error):
        import_network(parse_onnx(text, **NUMBERS), "m")
