"""Tensors spread over a mesh."""

import numpy as np
import pytest
from xla_support import assert_as_reference, assert_close, compiled, floats, normal, traced

import tensorkiln as tk
from tensorkiln import array as xp, nn, parallel
from tensorkiln.parallel import OnDevice, Tiled

GRID = np.arange(16, dtype=np.float32).reshape(4, 4)


def held(array, spec, mesh=4):
    """What each device keeps of a weight, in a program that is checked to use all of it."""
    w = tk.Variable(array, name="w")
    program = compiled(tk.shard(traced(lambda x: x * w, array), mesh, weights={"w": spec}))
    assert_close(program(array + 1), (array + 1) * array)
    return {device: tile.tolist() for device, tile in parallel.shards(program, "w").items()}


def test_tiles_go_to_their_devices():
    assert held(GRID, Tiled([2, 2], [0, 2, 1, 3]))[2] == [[2, 3], [6, 7]]
    assert held(GRID, Tiled([4, 1], [1, 2, 3, 0]))[0] == [[12, 13, 14, 15]]
    assert held(GRID, Tiled([2, 1], [3, 1])) == {3: GRID[:2].tolist(), 1: GRID[2:].tolist()}


def test_replicated_and_maximal():
    assert held(GRID, None) == dict.fromkeys(range(4), GRID.tolist())
    assert held(GRID, OnDevice(1)) == {1: GRID.tolist()}


def test_a_last_count_copies_tiles():
    halves = {0: [0, 1], 1: [0, 1], 2: [2, 3], 3: [2, 3]}
    assert held(GRID[0], Tiled([2, 2])) == held(GRID[0], (2,)) == halves


def test_mesh_axes_by_name():
    from jax.sharding import PartitionSpec

    mesh = {"data": 2, "model": 2}
    assert held(GRID, ("model", "data"), mesh)[2] == [[2, 3], [6, 7]]
    assert held(GRID[0], PartitionSpec("model"), mesh)[2] == [0, 1]
    assert held(GRID[0], [("model", "data")], mesh) == {0: [0], 2: [1], 1: [2], 3: [3]}


@pytest.mark.parametrize(("rows", "split"), [(10, [3, 3, 3, 1]), (5, [2, 2, 1, 0])])
def test_the_last_tiles_are_short(rows, split):
    assert list(map(len, held(normal(rows, 2), (4, 1)).values())) == split


def test_padding_never_shows():
    x = floats(-1, -2, -3, -4, -5)
    graph = traced(lambda x: (xp.max(x), xp.mean(x), xp.flip(x), xp.argmax(x), nn.softmax(x)), x)
    program = compiled(tk.shard(graph, 4, inputs={"x": (4,)}, outputs={"output_2": (4,)}))
    assert program(x)[:2] == (-1, -3)
    assert_as_reference(program, graph, x)


def transformer():
    sizes = {
        "embedding": (50, 32),
        "qkv": (32, 96),
        "out": (32, 32),
        "up": (32, 64),
        "down": (64, 32),
    }
    w = {name: tk.Variable(normal(*shape) / 6, name=name) for name, shape in sizes.items()}

    def model(ids):
        h = xp.take(w["embedding"], ids, axis=0)
        q, k, v = xp.unstack(xp.reshape(h @ w["qkv"], (*ids.shape, 3, 32)), axis=2)
        h = h + nn.softmax(q @ k.mT) @ v @ w["out"]
        return (h + nn.gelu(h @ w["up"]) @ w["down"]) @ w["embedding"].T

    return traced(model, IDS, ids=("batch", "length")), sum(4 * x.size for x in w.values())


IDS = np.arange(15).reshape(3, 5) * 3


@pytest.mark.parametrize("n", [2, 4])
def test_each_device_holds_its_share_of_a_transformer(n):
    graph, size = transformer()
    program = compiled(tk.shard(graph, n))
    assert_as_reference(program, graph, IDS)
    assert parallel.device_bytes(program) == [size // n] * n + [0] * (4 - n)
    assert program.host_ops == []


def test_batch_and_weights_on_two_axes():
    graph, _ = transformer()
    specs = {"ids": ("data",), "[qu]*": (None, "model"), "down": ("model",), "output": ("data",)}
    spread = tk.shard(graph, {"data": 2, "model": 2}, specs)
    program = compiled(tk.optimize(spread))
    assert_as_reference(program, graph, IDS)
    assert parallel.shards(program, "up")[3].shape == (32, 32)
    assert_as_reference(compiled(spread, "cpu"), graph, IDS)
    with pytest.raises(tk.KilnError, match="index 50 is out of range"):
        program(IDS + 8)


def test_layers_on_different_devices():
    graph, size = transformer()
    weights = {"up": OnDevice(1), "down": OnDevice(1), "qkv": (1, 4), "*": OnDevice(2)}
    program = compiled(tk.shard(graph, 4, weights=weights))
    assert_as_reference(program, graph, IDS)
    quarter, feed_forward = 32 * 96, 2 * 4 * 32 * 64
    rest = size - 4 * quarter - feed_forward
    assert parallel.device_bytes(program) == [quarter + more for more in (0, feed_forward, rest, 0)]


def test_a_sharded_variable_trains_in_place():
    w = tk.Variable(normal(5, 3), name="w")

    def step(x):
        with tk.GradientTape() as tape:
            loss = xp.mean(xp.tanh(x @ w) ** 2)
        return w.assign_sub(tape.gradient(loss, w))

    graph = traced(step, normal(7, 5))
    program = compiled(tk.shard(graph, 4, inputs={"x": (4, 1)}, weights={"w": (4, 1)}))
    alone = compiled(graph, "reference")
    for seed in range(3):
        assert_close(program(normal(7, 5, seed=seed)), last := alone(normal(7, 5, seed=seed)))
    assert_close(
        tuple(parallel.shards(program, "w").values()), (last[:2], last[2:4], last[4:], last[5:])
    )


def test_dequantize_sinks_below_the_mark():
    graph = tk.quantize(transformer()[0], mode="weights")
    program = compiled(tk.shard(graph, 4))
    assert_as_reference(program, graph, IDS)
    first, *others = parallel.device_bytes(program)
    assert others == [first] * 3
    assert first < transformer()[1] / 8


@pytest.mark.parametrize(
    "mesh", [0, (2, 0), (), {"a": 1.5}, {1: 2}, "4", None, 2**40, True, np.array(2)]
)
def test_a_bad_mesh(mesh):
    with pytest.raises(tk.KilnError, match="is not a mesh"):
        tk.shard(traced(xp.negative, GRID), mesh)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (Tiled([4]), "it has 2 axes"),
        (Tiled([2, 2], [0, 1, 2, 4]), "no device 4"),
        (Tiled([2, 2], [0, 1, 2, 2]), "twice"),
        (Tiled([2, 2], [0, 1]), "4 tiles for 2 devices"),
        ((3, 1), "do not divide"),
        (OnDevice(4), "no device 4"),
        (("a", "a"), "used once"),
        (("c",), "named axes are"),
        (("a", None, None), "only 2 axes"),
        ([np.array([1, 2])], "named axes are"),
        (1.5, "give None"),
    ],
)
def test_a_bad_sharding(spec, message):
    with pytest.raises(tk.KilnError, match=f"cannot shard 'x'.*{message}"):
        tk.shard(traced(lambda x: -x, GRID), {"a": 2, "b": 2}, inputs={"x": spec})


def test_names_and_devices_must_exist():
    graph = traced(lambda x: -x, GRID)
    with pytest.raises(tk.KilnError, match="matches none of 'x'"):
        tk.shard(graph, 2, inputs={"y": None})
    with pytest.raises(tk.KilnError, match="8 devices, but JAX has 4"):
        compiled(tk.shard(graph, (2, 4)))
    with pytest.raises(tk.KilnError, match="already spread"):
        tk.replicate(tk.shard(graph, 2), 2)
