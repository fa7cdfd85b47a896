"""Small models whose answers mean something: boxes, text, masks, neighbours and streams."""

import numpy as np
import onnx.parser
from onnx import numpy_helper
from PIL import Image

SIDE = 64
LETTERS = "abcdefg"


def model_of(signature, body, metadata=None, **weights):
    text = f'<ir_version: 8, opset_import: ["" : 17]> g {signature} {{ {body} }}'
    model = onnx.parser.parse_model(text)
    for name, values in weights.items():
        values = np.asarray(values)
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    onnx.helper.set_model_props(model, metadata or {})
    return model


def mixing(rng, width):
    """A matrix and its inverse, which make a layer look learned and change nothing."""
    forth = np.linalg.qr(rng.normal(size=(width, width)))[0]
    return forth, forth.T


def detector(layout="yolov8", **metadata):
    """Finds each cell of 8 x 8 pixels that is red, green or blue, as class 0, 1 or 2."""
    rng, cells = np.random.default_rng(0), (SIDE // 8) ** 2
    forth, back = mixing(rng, 16)
    colour = np.zeros((16, 3, 8, 8))
    colour[:3] = (1.5 * np.eye(3) - 0.5)[..., None, None] / 64
    head = np.zeros((7, 16))
    head[4:, :3], head[:4, :3] = 12 * np.eye(3), rng.normal(size=(4, 3)) / 50
    grid = np.zeros((1, 7, cells))
    grid[0, :2] = np.indices((SIDE // 8,) * 2)[::-1].reshape(2, -1) * 8 + 4
    grid[0, 2:4] = 8
    tail = {
        "yolov8": ("float[1, 7, 64] y", "y = Identity(d)"),
        "yolov5": (
            "float[1, 64, 8] y",
            "o = Concat<axis = 1>(place, ones, score)  y = Transpose<perm = [0, 2, 1]>(o)",
        ),
    }[layout]
    return model_of(
        f"(float[1, 3, {SIDE}, {SIDE}] x) => ({tail[0]})",
        f"""a = Conv<strides = [8, 8]>(x, w)  b = Conv(a, head, bias)  c = Reshape(b, flat)
        e = Add(c, grid)  place, logit = Split<axis = 1>(e, parts)  score = Sigmoid(logit)
        d = Concat<axis = 1>(place, score)  {tail[1]}""",
        metadata,
        w=np.tensordot(forth, colour, 1),
        head=(head @ back)[..., None, None],
        bias=[0.0] * 4 + [-7.0] * 3,
        flat=[1, 7, cells],
        grid=grid,
        parts=[4, 3],
        **({"ones": np.ones((1, 1, cells))} if layout == "yolov5" else {}),
    )


def scenes(folder, count, seed=0):
    """Pictures of 128 x 96, and the (class, left, top, width, height) of each one's objects."""
    rng, objects = np.random.default_rng(seed), {}
    folder.mkdir(parents=True)
    for number in range(count):
        pixels, objects[number] = rng.integers(0, 40, (96, 128, 3)), []
        for cell in rng.choice(48, 4, replace=False):
            kind, left, top = int(rng.integers(3)), int(cell % 8 * 16), int(cell // 8 * 16)
            pixels[top : top + 16, left : left + 16, kind] = rng.integers(215, 255)
            objects[number].append((kind, left, top, 16, 16))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    return objects


def reader(**metadata):
    """Each frame of its input is a noisy one-hot letter; class 0 is the blank."""
    forth, back = mixing(np.random.default_rng(0), 32)
    return model_of(
        "(float[1, frames, 32] x) => (float[1, frames, 9] logits)",
        "h = MatMul(x, a)  logits = MatMul(h, b)",
        metadata,
        a=forth,
        b=8 * back[:, :9],
    )


def spoken(text, rng):
    path = [k for letter in text for k in [f"_{LETTERS} ".index(letter)] * 2 + [0]]
    return {"x": (np.eye(32)[path] + rng.normal(0, 0.03, (len(path), 32)))[None].astype("f4")}


def stack(gain=1.0):
    """Dense layers. The first one's error is multiplied by the gain."""
    rng = np.random.default_rng(0)
    return model_of(
        "(float[1, 48] h0) => (float[1, 10] logits, float[1, 48] other)",
        """[dense0] m0 = MatMul(h0, w0)  g = Mul(m0, gain)  h1 = Sin(g)
        [dense1] m1 = MatMul(h1, w1)  h2 = Tanh(m1)  [dense2] m2 = MatMul(h2, w2)  h3 = Tanh(m2)
        [head] logits = MatMul(h3, head)  other = MatMul(h0, side)""",
        **{f"w{i}": rng.normal(size=(48, 48)) / 7 for i in range(3)},
        head=rng.normal(size=(48, 10)),
        side=rng.normal(size=(48, 48)),
        gain=gain,
    )


def recurrent(state=("state_in", "state_out"), memory=0.97):
    """A leaky sum, in which an error of each step builds up."""
    rng = np.random.default_rng(0)
    return model_of(
        f"(float[1, 24] x, float[1, 32] {state[0]}) => (float[1, 16] y, float[1, 32] {state[1]})",
        f"""a = MatMul(x, wx)  b = MatMul({state[0]}, wh)  {state[1]} = Add(a, b)
        y = MatMul({state[1]}, wy)""",
        wx=rng.normal(size=(24, 32)) / 5,
        wh=memory * mixing(rng, 32)[0],
        wy=rng.normal(size=(32, 16)) / 5,
    )


def noise(count, name, *shape, seed=0):
    rng = np.random.default_rng(seed)
    return [{name: rng.normal(size=shape).astype(np.float32)} for _ in range(count)]
