"""--mtp, against a module that does the same around transformers' own layers."""

import copy

import pytest
import torch
from family_configs import module_of, shapes_in, shapes_of, small
from random_plans import RandomPlans
from torch import nn
from torch.nn import functional as F  # noqa: N812

import shardwright as sw

BATCH, SEQ = 4, 16


class Predicting(nn.Module):
    """With the names of DeepSeek-V3's checkpoint. The labels are shifted already."""

    def __init__(self, config, depth):
        super().__init__()
        whole = module_of(config, "cpu")
        self.model, self.lm_head = whole.model, whole.lm_head
        self.first, hidden = len(self.model.layers), config["hidden_size"]
        for _ in range(depth):
            layer = copy.deepcopy(self.model.layers[self.first - 1])
            layer.enorm, layer.hnorm = nn.RMSNorm(hidden), nn.RMSNorm(hidden)
            layer.eh_proj = nn.Linear(2 * hidden, hidden, bias=False)
            layer.shared_head = nn.ModuleDict({"norm": nn.RMSNorm(hidden)})
            self.model.layers.append(layer)

    def loss(self, x, labels):
        return F.cross_entropy(self.lm_head(x).flatten(0, 1), labels.flatten())

    def forward(self, input_ids, labels):
        x = self.model(input_ids).last_hidden_state
        total, predicting = self.loss(x, labels), list(self.model.layers)[self.first :]
        turns = self.model.rotary_emb(x, torch.arange(x.shape[1], device=x.device)[None])
        for layer in predicting:
            both = [layer.enorm(self.model.embed_tokens(labels)), layer.hnorm(x)]
            x = layer(layer.eh_proj(torch.cat(both, -1)), position_embeddings=turns)
            x, labels = layer.shared_head["norm"](x), labels.roll(-1, 1)
            total = total + 0.1 / len(predicting) * self.loss(x, labels)
        return total


def example():
    ids = torch.randint(104, (BATCH, SEQ + 1), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids[:, :-1].clone(), "labels": ids[:, 1:].clone()}


@pytest.fixture
def inspect(cli, write):
    return lambda config, depth, flags="": cli.json(
        "inspect", write(config), f"--batch {BATCH} --seq {SEQ} --mtp {depth}", flags
    )


@pytest.mark.parametrize(("kind", "depth"), [("deepseek_v3", 1), ("glm4_moe", 2), ("llama", 3)])
def test_it_has_the_parameters_and_flops_of_the_module(inspect, kind, depth):
    config = small(kind, tie_word_embeddings=kind == "llama")
    module, ours = Predicting(config, depth), inspect(config, depth)
    assert shapes_in(ours) == shapes_of(module)
    assert ours["forward_matmul_flops"] == sw.inspect(module, example())["forward_matmul_flops"]


def test_the_module_verifies_under_a_pipeline_and_a_random_plan():
    torch.manual_seed(0)
    module = Predicting(small("deepseek_v3"), 2).double()
    module.model.set_experts_implementation("eager")
    graph = sw.capture(module, example())
    pipeline = sw.evaluate(graph, cluster="2xH100", layout="pp=2,micro=2")
    for plan in (pipeline, RandomPlans(graph, (2,)).draw(0)):
        result = sw.verify(module, example(), plan)
        assert result.ok, result.reason


@pytest.mark.parametrize(
    ("kind", "own", "like"),
    [
        (
            "qwen3_next",
            ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"],
            {"mtp.layers.0.": "model.layers.1."},
        ),
        (
            "nemotron_h",
            [f"mtp.layers.{n}" for n in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")],
            {"mtp.layers.0.": "model.layers.2.", "mtp.layers.1.": "model.layers.1."},
        ),
    ],
)
def test_hybrids_have_the_names_of_their_checkpoints(inspect, kind, own, like):
    base = shapes_of(module_of(small(kind)))
    shapes = [[64], [64], [64, 128], [64]]
    added = {f"{name}.weight": shape for name, shape in zip(own, shapes, strict=True)}
    for new, old in like.items():
        added |= {name.replace(old, new): s for name, s in base.items() if name.startswith(old)}
    assert shapes_in(inspect(small(kind), 1)) == base | added
    assert int(inspect(small(kind), 2)["parameter_count"]) == sum(
        torch.Size(shape).numel() for shape in [*base.values(), *2 * list(added.values())]
    )


@pytest.mark.parametrize(
    ("kind", "layers"), [("deepseek_v3", 5), ("qwen3_next", 5), ("nemotron_h", 10), ("gpt2", 5)]
)
def test_its_layers_are_layers_of_a_pipeline(cli, write, kind, layers):
    job = f"--cluster 2xH100 --batch {BATCH} --seq {SEQ} --mtp 3 --layout pp=2,micro=1"
    plan = cli.json("evaluate", write(small(kind)), job)
    assert [block["layer"] for block in plan["blocks"]] == [False, *[True] * layers, False]


def test_a_saved_plan_states_its_depth_wherever_it_goes(cli, write):
    def saved(layout, depth):
        job = f"--cluster 2xH100 --batch {BATCH} --seq {SEQ} --mtp {depth} --layout {layout}"
        return write(cli.json("evaluate", write(small("llama")), job), f"{layout}{depth}.json")

    plan = saved("dp=2", 2)
    assert "prediction of depth 2" in cli.run("export", plan, "--format summary").stdout
    assert "--mtp-num-layers 2\n" in cli.run("export", plan, "--format megatron").stdout
    assert "would train another job" in cli.error("export", plan, "--format torchtitan")
    assert "'Et*2|mmL'" in cli.run("export", saved("pp=2", 2), "--format megatron").stdout
    assert "last stage" in cli.error(
        "export", saved("pp=2,stage_layers=3+1", 2), "--format megatron"
    )
    changes = {x["name"]: x["after"] for x in cli.json("diff", saved("dp=2", 0), plan)["settings"]}
    assert changes == {"multi-token prediction": "2"}


def test_there_is_none_unless_it_is_asked_for(inspect):
    config = small("deepseek_v3", num_nextn_predict_layers=1)
    assert shapes_in(inspect(config, 0)) == shapes_of(module_of(config))
    assert any("give --mtp 1" in warning for warning in inspect(config, 0)["warnings"])
    assert not any("mtp" in warning for warning in inspect(config, 1)["warnings"])
    flops = [inspect(config, depth, "--inference")["forward_matmul_flops"] for depth in (0, 1)]
    assert flops[0] == flops[1]


@pytest.mark.parametrize(
    ("config", "depth", "message"),
    [
        (small("bert"), 1, "needs a causal language model"),
        (small("t5"), 1, "needs a causal language model"),
        (small("llama", architectures=["LlamaModel"]), 1, "needs a causal language model"),
        (small("llama"), 65, "use 0 to 64"),
    ],
)
def test_it_is_refused_where_it_has_no_meaning(cli, write, config, depth, message):
    assert message in cli.error("inspect", write(config), f"--mtp {depth}")
