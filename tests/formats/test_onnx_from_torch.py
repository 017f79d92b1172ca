"""Small PyTorch models, as its exporter writes them."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(10, 16, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(32, 5)

    def forward(self, ids):
        return self.head(self.layers(functional.one_hot(ids, 10).float())[0])


class Warper(nn.Module):
    def __init__(self):
        super().__init__()
        self.place = nn.Linear(3, 6)
        self.conv = nn.Conv2d(3, 8, 3)

    def forward(self, x):
        theta = self.place(x.mean((2, 3))).view(-1, 2, 3)
        grid = functional.affine_grid(theta, x.shape, align_corners=False)
        x = functional.grid_sample(x, grid, align_corners=False)
        x = torch.fake_quantize_per_tensor_affine(self.conv(x), 0.1, 0, -128, 127)
        return functional.pixel_shuffle(x + torch.randn_like(x), 2)


def tokens():
    return torch.zeros(2, 7, dtype=torch.long)


MODELS = {
    "lstm_layer": lambda: (Tagger(nn.LSTM), tokens()),
    "gru_layer": lambda: (Tagger(nn.GRU), tokens()),
    "rnn_layer": lambda: (Tagger(nn.RNN), tokens()),
    "grid_sample": lambda: (Warper(), torch.zeros(2, 3, 8, 8)),
}


@pytest.mark.parametrize("axes", [None, {"x": {0: "batch"}}], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("kind", MODELS)
def test_it_plans_at_another_batch_with_no_unknown_operator(cli, tmp_path, kind, axes):
    torch.manual_seed(0)
    module, example = MODELS[kind]()
    path = tmp_path / "model.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"input_names": ["x"], "dynamic_axes": axes, "opset_version": 20}
        torch.onnx.export(module, (example,), path, dynamo=False, **options)
    found = cli.json("inspect", path, "--batch 64")
    assert (found["unknown_ops"], found["warnings"]) == ([], [])
    assert kind in {each["type"] for each in found["op_counts"]}
    assert int(found["parameter_count"]) == sum(each.numel() for each in module.parameters())
    assert [*map(int, found["outputs"][0]["shape"])] == [64, *module(example).shape[1:]]
    job = [path, "--batch 64 --cluster 4xH100"]
    plan = cli.json("evaluate", *job, "--layout dp=4,micro=8")
    (layout,) = {each["outputs"][0]["layout"] for each in plan["operators"] if each["type"] == kind}
    assert layout.startswith("S(")
    best = cli.json("plan", *job)
    assert best["search"]["lower_bound_seconds"] <= best["cost"]["step_seconds"] * (1 + 1e-9)
    assert best["cost"]["step_seconds"] <= plan["cost"]["step_seconds"]
