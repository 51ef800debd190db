"""The networks whose logs are in samples/. A change to one of them orphans its log."""

import numpy as np

from tests.models_for_tests import model_of, small_cnn, with_constants


def row_of_an_index():
    model = model_of("float[4] x", "q = Div(x, width) c = Clip(q, low) y = Floor(c)")
    return with_constants(model, width=np.float32(41), low=np.float32(0))


def mixed():
    """A kernel of each kind whose arithmetic has changed since its log was written."""
    model = model_of(
        "float[1,8,12,12] x, float[1,1,16] divisor",
        """
        a = Conv<pads=[1,1,1,1]>(x, w1, b1) b = Div(a, channels) c = Softplus(b)
        d = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)
        e = AveragePool<kernel_shape=[3,3]>(d) f = Reshape(e, tokens)
        g = Transpose<perm=[0,2,1]>(f) h = MatMul(g, w2) i = LayerNormalization(h, gain, b2)
        q0 = MatMul(i, w3) q = Mul(q0, scale) k0 = Mul(i, scale) k = Transpose<perm=[0,2,1]>(k0)
        s = MatMul(q, k) p = Softmax(s) j = MatMul(p, i) l = Div(j, divisor)
        m = Div(l, root) n = Erf(m) o = Mul(l, n) y = ReduceMean<axes=[1]>(o)""",
        w1=(16, 8, 3, 3),
        b1=(16,),
        w2=(16, 16),
        w3=(16, 16),
        gain=(16,),
        b2=(16,),
    )
    return with_constants(
        model,
        channels=np.arange(3, 19, dtype=np.float32).reshape(16, 1, 1),
        tokens=np.array([1, 16, 16]),
        scale=np.float32(0.7),
        root=np.float32(2**0.5),
    )


NETWORKS = {"row_of_an_index": row_of_an_index, "mixed": mixed, "cnn": small_cnn}
