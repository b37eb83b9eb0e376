import copy
import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

from lightning_robust import ERM, LDAM
from lightning_robust.data import LongTailedDataModule, SourceDataModule
from lightning_robust.data.sources import Table
from lightning_robust.models import build_model, use_cosine_head
from lightning_robust.privacy import replace_batch_norm
from lightning_robust.reports import export
from lightning_robust.workflows.export import _graphs
from tests.audit.models import RowReader
from tests.support import network, quiet_trainer

SHAPE = (1, 8, 8)


def description():
    return json.loads(Path("out/model.json").read_text())


def rebuilt(monkeypatch):
    """The exported network, loaded while this library cannot be imported."""
    with monkeypatch.context() as patch:
        for name in [name for name in sys.modules if name.startswith("lightning")]:
            patch.setitem(sys.modules, name, None)
        return runpy.run_path("out/network.py")["load"]()


def test_a_trained_module_runs_without_the_library_at_any_batch_size(monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    module = LDAM("cnn")
    quiet_trainer(max_steps=2, limit_val_batches=0).fit(module, LongTailedDataModule())
    before = copy.deepcopy(module.state_dict())
    assert list(export(module, "out")) == ["weights.pt", "network.py", "model.onnx", "model.json"]
    assert module.training and all(torch.equal(value, before[key]) for key, value in module.state_dict().items())
    assert description()["class_names"] == list("0123456789") and description()["input"]["shape"] == list(SHAPE)
    session = onnxruntime.InferenceSession("out/model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == list("0123456789")
    assert b"lightning_robust" not in Path("out/model.onnx").read_bytes()
    for size in (1, 17):
        images = torch.rand(size, *SHAPE)
        assert torch.equal(rebuilt(monkeypatch)(images), expected := module.eval()(images))
        assert session.run(None, {"inputs": images.numpy()})[0] == pytest.approx(expected.detach().numpy(), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "adapt"),
    [
        ("mlp", {"activation": "tanh", "dropout": 0.5}, nn.Identity()),
        ("resnet32", {}, replace_batch_norm),
        ("test_resnet", {}, lambda model: use_cosine_head(replace_batch_norm(model))),
        ("test_efficientnet", {}, replace_batch_norm),
        ("test_vit", {"pretrained": True, "download": False, "input_size": 32}, nn.Identity()),
    ],
)
def test_the_script_rebuilds_what_methods_make_of_a_network(name, options, adapt, monkeypatch):
    model, images = adapt(build_model(name, SHAPE, 4, **options)).eval(), torch.rand(5, *SHAPE)
    export(model, "out", input_shape=SHAPE, onnx=False)
    assert torch.allclose(rebuilt(monkeypatch)(images), model(images), atol=1e-6)


def test_a_network_of_the_users_own_becomes_a_program_and_replaces_an_earlier_export():
    export(network(), "out", input_shape=(1, 4, 4), onnx=False)
    model, images = RowReader([0.0, 1.0, 2.0]), torch.rand(7, 1, 4, 4)
    export(model, "out", input_shape=(1, 4, 4), class_names=["a", "b", "c"], onnx=False)
    assert sorted(path.name for path in Path("out").iterdir()) == ["model.json", "model.pt2", "weights.pt"]
    assert torch.equal(torch.export.load("out/model.pt2").module()(images), model(images))
    RowReader().load_state_dict(torch.load("out/weights.pt", weights_only=True))


def test_the_steps_for_a_table_give_the_inputs_of_training():
    rows = pd.DataFrame({"colour": ["Red", "blue"] * 20, "age": [20.0, None, 41.0, 35.0] * 10, "y": [0, 0, 1, 1] * 10})
    rows.to_csv("rows.csv", index=False)
    module, data = ERM(), SourceDataModule(Table("rows.csv", target="y"))
    quiet_trainer(max_steps=1, limit_val_batches=0).fit(module, data)
    export(module, "out", onnx=False)
    columns = {column["name"]: column for column in description()["input"]["columns"]}
    age, colour = columns["age"], columns["colour"]
    for position, index in enumerate(data.test_set.rows.tolist()):
        row = rows.iloc[index]
        numbers = [0, 1] if pd.isna(row.age) else [(row.age - age["mean"]) / age["scale"], 0]
        hot = [float(row.colour.lower() == category) for category in colour["categories"]]
        assert data.test_set[position][0].tolist() == pytest.approx(numbers + hot)


def test_the_steps_for_images_give_the_inputs_of_training():
    for index in range(20):
        Image.fromarray(np.random.default_rng(index).integers(256, size=(20, 31, 3), dtype="uint8")).save(
            f"{index}.png"
        )
    pd.DataFrame({"file": [f"{index}.png" for index in range(20)], "y": [0, 1] * 10}).to_csv("rows.csv", index=False)
    data = SourceDataModule(Table("rows.csv", target="y", image="file", size=[8, 12]))
    data.setup()
    export(build_model("mlp", (3, 8, 12), 2), "out", datamodule=data, onnx=False)
    assert "12 wide by 8 high" in " ".join(description()["input"]["steps"])
    image = ImageOps.fit(Image.open(data.test_set.sample_names()[0]), (12, 8), Image.Resampling.BILINEAR)
    assert data.test_set[0][0].numpy() == pytest.approx(np.asarray(image).transpose(2, 0, 1) / 255)


class Noisy(RowReader):
    def forward(self, images):
        return super().forward(images + torch.randn_like(images))


class Branching(RowReader):
    def forward(self, images):
        return super().forward(images if images.sum() > 0 else -images)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": Noisy()}, "would differ"),
        ({"model": Branching()}, "cannot be exported"),
        ({"model": ERM()}, "no weights yet"),
        ({"input_shape": None}, "`input_shape`"),
        ({"input_shape": (5,)}, "Check `input_shape`"),
        ({"class_names": ["a"]}, "1 class names for 3"),
    ],
)
def test_a_refused_export_leaves_the_earlier_one_whole(change, message):
    options = {"model": network(), "output_dir": "out", "input_shape": (1, 4, 4), "onnx": False}
    export(**options)
    earlier = {path: path.read_bytes() for path in Path("out").iterdir()}
    with pytest.raises(ValueError, match=message):
        export(**options | change)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == earlier


def test_a_users_file_is_not_overwritten_and_a_missing_extra_is_named(monkeypatch):
    Path("network.py").write_text("mine")
    with pytest.raises(FileExistsError, match="not from an export"):
        export(network(), ".", input_shape=(16,), onnx=False)
    monkeypatch.setattr(_graphs, "find_spec", lambda name: None if name == "onnxscript" else SimpleNamespace())
    with pytest.raises(ImportError, match=r"needs onnxscript.*pip install .lightning-robust\[onnx\]"):
        export(network(), "out", input_shape=(16,))


class Remembering(ERM):
    """Has a `forward` of its own, so that the whole module is exported, and keeps a sample as a queue would."""

    def __init__(self):
        super().__init__(RowReader([0.0, 1.0, 2.0]))
        self.register_buffer("queue", torch.full((8,), 1234.5))
        self.register_buffer("temperature", torch.tensor(2.0))
        self.bank = torch.nn.Parameter(torch.full((8,), 1234.5))

    def forward(self, inputs):
        return self.model(inputs) / self.temperature


def test_an_export_leaves_out_what_only_training_uses():
    module, images = Remembering(), torch.rand(3, 1, 4, 4)
    files = export(module, "out", input_shape=(1, 4, 4), onnx=False)
    assert torch.equal(torch.export.load(files["model.pt2"]).module()(images), module(images))
    assert not any(module.queue.numpy().tobytes() in path.read_bytes() for path in files.values())
    assert module.queue[0] == module.bank[0] == 1234.5


def test_an_export_does_not_grow_with_the_number_of_records():
    sizes = []
    for rows in (100, 5000):
        pd.DataFrame({"x": np.arange(rows) / rows, "y": np.arange(rows) % 2}).to_csv("rows.csv", index=False)
        quiet_trainer(max_steps=1, limit_val_batches=0).fit(
            module := ERM(), SourceDataModule(Table("rows.csv", target="y"))
        )
        sizes.append(sum(path.stat().st_size for path in export(module, "out", onnx=False).values()))
    assert sizes[1] - sizes[0] < 100
