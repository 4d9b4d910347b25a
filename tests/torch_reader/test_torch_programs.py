"""Signatures, sizes, state, control flow, unknown ops and files."""

import json
import pickle
import zipfile

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.pipeline import CUSTOM_OPS


def reference(source):
    return tk.compile(source, backend="reference")


@pytest.fixture(scope="module")
def counter(torch):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, target, extra, mode="plain"):
            self.calls += 1
            y = self.layer(target).relu_()
            y[:, 1:3] *= self.calls
            return {"scores": y, "more": [extra["Mask"].reshape(-1, 2), None, y.sum(0)]}

    return Counter


@pytest.fixture(scope="module")
def exported(torch, counter):
    batch = torch.export.Dim("batch", max=9)
    inputs = (torch.randn(3, 4), {"Mask": torch.randn(6)}, "plain")
    model = counter()
    shapes = ({0: batch}, {"Mask": {0: 2 * batch}}, None)
    return model, torch.export.export(model, inputs, dynamic_shapes=shapes)


@pytest.fixture(scope="module")
def saved(torch, exported, tmp_path_factory):
    path = tmp_path_factory.mktemp("torch") / "counter.pt2"
    torch.export.save(exported[1], path)
    return path


@pytest.mark.parametrize("route", ["object", "file"])
def test_names_sizes_and_state(torch, agree, counter, exported, saved, route):
    graph = tk.load(saved if route == "file" else exported[1])
    assert [spec.name for spec in graph.inputs] == ["target", "extra_mask"]
    assert [spec.name for spec in graph.outputs] == ["scores", "more_0", "more_2"]
    assert graph.inputs[0].shape == ("target_0" if route == "file" else "batch", 4)
    program, model = tk.compile(graph, threads=1), counter()
    model.layer = exported[0].layer
    for rows in (2, 5, 9):
        x, mask = torch.randn(rows, 4), torch.randn(2 * rows)
        agree(program(x.numpy(), mask.numpy()), model(x, {"Mask": mask}))
    program.reset()
    model.calls.zero_()
    agree(program(x.numpy(), mask.numpy()), model(x, {"Mask": mask}))
    assert program.host_ops == []
    for rows, count in ((10, 20), (3, 8)):
        with pytest.raises(tk.KilnError, match="dynamic_shapes"):
            program(np.zeros((rows, 4), "f"), np.zeros(count, "f"))


def test_cutting_and_fixing_shapes(torch, agree):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()), torch.randn(2, 4)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("n")},))
    head = tk.load(program, outputs=["linear"], shapes={"input": (2, 4)})
    expected = model[0](x).detach()
    model[0].weight.data.zero_()
    assert head.outputs[0].shape == (2, 3)
    agree(reference(head)(x.numpy()), expected)
    agree(reference(tk.load(program, inputs=["linear"]))(expected.numpy()), expected.tanh())
    with pytest.raises(tk.KilnError, match="not those exported"):
        tk.load(program, shapes={"input": (2, 5)})


@pytest.mark.parametrize(
    ("test", "same", "other", "message"),
    [
        (lambda n: n % 2, 7, 6, "% 2"),
        (lambda n: int(n * 0.3) == 1, 6, 7, "0.3"),
        (lambda n: 7 / n > 1.1, 6, 7, "7 /"),
        (lambda n: int(n**0.5) == 2, 5, 9, "only for the sizes that were traced"),
    ],
)
def test_a_branch_taken_on_a_size_is_guarded(torch, export, agree, test, same, other, message):
    def function(x):
        return x[1:] / x.shape[0] ** 0.5 if test(x.shape[0]) else -x

    program = reference(export(function, torch.randn(5), dynamic=({0: torch.export.Dim.AUTO},)))
    agree(program((x := torch.randn(same)).numpy()), function(x))
    with pytest.raises(tk.KilnError, match=message):
        program(np.zeros(other, "f"))


def test_a_size_that_would_change_the_rank_is_refused(torch, export, agree):
    def function(x):
        return x.squeeze().sum(0)

    rows = ({0: torch.export.Dim("rows")},)
    program = reference(export(function, torch.randn(3, 1, 4), dynamic=rows))
    agree(program((x := torch.randn(2, 1, 4)).numpy()), function(x))
    with pytest.raises(tk.KilnError, match="drops the axis of size rows if that is 1"):
        program(x[:1].numpy())


@pytest.mark.parametrize("strict", [False, True])
def test_guards_find_keyword_and_integer_inputs(torch, agree, strict):
    class Model(torch.nn.Module):
        def forward(self, input, *, count):
            return input * count if input.shape[0] > count else -input

    shapes = {"input": {0: torch.export.Dim.AUTO}, "count": torch.export.Dim.AUTO}
    arguments = (torch.randn(5),), {"count": 3}
    program = reference(
        torch.export.export(Model(), *arguments, dynamic_shapes=shapes, strict=strict)
    )
    agree(program((x := torch.randn(9)).numpy(), 4), x * 4)
    with pytest.raises(tk.KilnError, match="dynamic_shapes"):
        program(x.numpy(), 9)


def test_control_flow_is_native(torch, export, agree):
    from torch._higher_order_ops import scan, while_loop

    def function(x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,))
        start = (torch.tensor(0), y)
        _, z = while_loop(lambda n, z: n < 3, lambda n, z: (n + 1, z + x), start)
        return scan(lambda total, row: (total + row, total * row), torch.zeros(4), z)

    program = tk.compile(export(function, torch.randn(3, 4)), threads=1)
    for x in (torch.rand(3, 4), -torch.rand(3, 4)):
        z = (x.sin() if x.sum() > 0 else x * 2) + 3 * x
        agree(program(x.numpy()), (z.sum(0), (z.cumsum(0) - z) * z))
    assert program.host_ops == []


def test_a_changed_input_is_an_output(torch, export, agree):
    program, x = reference(export(lambda x: x.add_(1) * 2, torch.ones(2))), torch.randn(2)
    assert [spec.name for spec in program.outputs] == ["output", "xs_0_updated"]
    agree(program(x.numpy()), ((x + 1) * 2, x + 1))


def test_unknown_ops_load_and_can_be_defined(torch, export, agree, tmp_path, monkeypatch):
    torch.library.define("kiln_test::shift", "(Tensor x, float by) -> Tensor")
    torch.library.register_fake("kiln_test::shift", lambda x, by: torch.empty_like(x))
    x, rows = torch.rand(3, 2), ({0: torch.export.Dim("n")},)
    program = export(lambda x: torch.ops.kiln_test.shift(x, 2.0).lgamma() + x, x, dynamic=rows)
    torch.export.save(program, tmp_path / "m.pt2")
    graphs = [tk.load(program), tk.load(tmp_path / "m.pt2")]
    for graph in graphs:
        with pytest.raises(tk.KilnError, match="aten::lgamma, kiln_test::shift"):
            reference(graph)
    for name in ("kiln_test::shift", "lgamma"):
        monkeypatch.setitem(CUSTOM_OPS, name, None)
    tk.custom_op("shift", domain="kiln_test")(lambda x, by: x + by)
    tk.custom_op("lgamma", host=True)(lambda x: torch.tensor(x).lgamma().numpy())
    for graph in graphs:
        agree(reference(graph)(x.numpy()), (x + 2).lgamma() + x)


def edited(saved, path, changes):
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as copy:
        for name in source.namelist():
            change = changes.get(name.partition("/")[2], lambda data: data)
            copy.writestr(name, change(source.read(name)))
    return path


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Symbol(", "print(", "not a formula"),
        ("Integer(2)", "Integer('print(2)')", "not a formula"),
        ("torch.ops.aten.relu_.default", "torch.os.getpid", "not a tensor op"),
        ('"target"}', '"x=print(1)"}', "not the name of a value"),
    ],
)
def test_code_in_the_graph_is_refused(saved, tmp_path, old, new, message):
    change = {"models/model.json": lambda data: data.replace(old.encode(), new.encode())}
    with pytest.raises(tk.KilnError, match=message):
        tk.load(edited(saved, tmp_path / "m.pt2", change))


def test_pickles_and_guards_are_not_run(saved, tmp_path):
    marker = tmp_path / "ran"
    touching = pickle.dumps(type("Touch", (), {"__reduce__": lambda _: (marker.touch, ())})())

    def guarded(data):
        return json.dumps(json.loads(data) | {"guards_code": [f"open({str(marker)!r}, 'w')"]})

    changes = {"data/sample_inputs/model.pt": lambda _: touching, "models/model.json": guarded}
    assert len(tk.load(edited(saved, tmp_path / "m.pt2", changes)).outputs) == 3
    changes = {
        "data/weights/weight_0": lambda _: touching,
        "data/weights/model_weights_config.json": lambda data: data.replace(
            b'"use_pickle": false', b'"use_pickle": true'
        ),
    }
    with pytest.raises(tk.KilnError, match="trust_code"):
        tk.load(edited(saved, tmp_path / "m.pt2", changes))
    assert not marker.exists()


def test_a_damaged_file_is_named(saved, tmp_path):
    (path := tmp_path / "cut.PT2").write_bytes(saved.read_bytes()[:900])
    with pytest.raises(tk.KilnError, match=r"cut\.PT2: not a valid"):
        tk.load(path)


def test_gradients_stop_at_detach_and_find_weights_by_name(torch, agree):
    class Rounded(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
            self.second.weight = self.first.weight

        def forward(self, x):
            weight = self.first.weight
            rounded = weight + ((4 * weight).round() / 4 - weight).detach()
            hidden = torch.softmax((x @ rounded).relu(), -1) * x.detach() + x @ weight.detach()
            return self.second(self.first(hidden).tanh()).square()

    model, x = Rounded(), torch.randn(2, 3, requires_grad=True)
    graph = tk.load(torch.export.export(model, (x.detach(),)))
    named = {"x": x, **dict(model.named_parameters())}
    wanted = torch.autograd.grad(model(x).sum(), list(named.values()))
    program = reference(tk.gradients(graph, of="output", wrt=list(named)))
    agree(program(x.detach().numpy()), wanted)
