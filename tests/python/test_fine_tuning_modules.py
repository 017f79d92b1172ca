"""Fine-tuning plans against PEFT, and optimizers on sharded modules."""

import contextlib
import copy
import json

import family_configs
import models
import pytest
import torch
import transformers as hf
from checkout import every_other
from ranks import Collectives, LiveBytes, as_fake_rank, close, on_ranks, whole

import shardwright as sw
from shardwright._spmd import dtensors

SIZES = models.DECODER | {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "gpt2": lambda: hf.GPT2Config(vocab_size=53, n_embd=128, n_layer=2, n_head=4, **models.TOKENS),
    "mixtral": lambda: hf.MixtralConfig(**SIZES, num_local_experts=4),
}


def wrapped(model, rank=4, targets=None, **more):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=rank, target_modules=targets or "all-linear", **more)
    return peft.get_peft_model(model, config)


def built(name, folder, targets, device):
    """The path of a config, and the PEFT model that is built from it."""
    config = CONFIGS[name]()
    config.save_pretrained(folder)
    with torch.device(device):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return folder / "config.json", wrapped(model, targets=targets)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("llama", None),
        ("llama", ["layers.1.self_attn.v_proj", "lm_head"]),
        ("gpt2", None),
        ("mixtral", None),
        ("mixtral", ["w2", "q_proj"]),
    ],
    ids=str,
)
def test_a_config_with_adapters_is_the_peft_model(name, targets, tmp_path):
    path, model = built(name, tmp_path, targets, "meta")
    job = {"batch": 4, "seq": 128}
    graph = sw.capture(model, models.token_inputs(), **job)
    lora = job | {"lora": 4, "lora_targets": targets}
    found, captured = sw.inspect(path, **lora), sw.inspect(graph)
    assert {x["name"]: [int(n) for n in x["shape"]] for x in found["parameters"]} == {
        name: list(x.shape) for name, x in model.named_parameters()
    }
    counts = [int(found[key]) for key in ("trained_parameter_count", "parameter_count")]
    assert counts == list(model.get_nb_trainable_parameters())
    for key in ("parameter_count", "trained_parameter_count", "forward_matmul_flops"):
        assert found[key] == captured[key]
    # A module cannot store the two halves of its experts split, so it keeps a copy of them.
    for layout in ("dp=2,zero=3", "dp=2,ep=2" if name == "mixtral" else "tp=2,sp=1"):
        ours = sw.evaluate(path, cluster="2xH100", layout=layout, **lora)
        theirs = sw.evaluate(graph, cluster="2xH100", layout=layout)
        assert ours.peak_memory_bytes == pytest.approx(theirs.peak_memory_bytes, rel=0.05)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", family_configs.SMALL)
def test_every_family_gets_the_adapters_that_peft_gives_it(kind, tmp_path):
    fields, path = family_configs.small(kind), tmp_path / "config.json"
    path.write_text(json.dumps(fields))
    # PEFT refuses a Mamba layer's out_proj, and takes a classifier for a hidden layer.
    targets = ["in_proj"] if "mamba" in kind or kind == "nemotron_h" else None
    with torch.device("meta"):
        model = wrapped(
            family_configs.module_of(fields), 4, targets, exclude_modules=["classifier"]
        )
    found = sw.inspect(path, lora=4, lora_targets=targets)
    assert family_configs.shapes_in(found) == family_configs.shapes_of(model)
    assert int(found["trained_parameter_count"]) == model.get_nb_trainable_parameters()[0]


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_configs_plan_with_adapters_verifies_on_the_peft_model(name, tmp_path):
    path, model = built(name, tmp_path, None, "cpu")
    for parameter in model.double().parameters():
        parameter.data += torch.randn_like(parameter) / 20
    plan = sw.evaluate(path, cluster="2xH100", batch=4, seq=7, lora=4, layout="tp=2")
    assert sw.verify(model, models.token_inputs(), plan)


@pytest.mark.parametrize(
    ("name", "layout"),
    every_other(
        [
            ("llama", "tp=2,sp=1"),
            ("mixtral", "dp=2,ep=2"),
            ("llama", "pp=2,micro=1,schedule=zbv,offload=activations"),
        ]
    ),
)
def test_a_peft_model_verifies(name, layout):
    base, inputs = models.build(name)
    model = wrapped(base, init_lora_weights=False)
    assert sw.verify(model, inputs, sw.evaluate(model, inputs, cluster="2xH100", layout=layout))


@pytest.mark.parametrize(
    ("name", "layout"), [("llama", "zero=3"), ("llama", "tp=2"), ("mixtral", "zero=3")]
)
def test_the_predicted_peak_of_a_peft_model_is_what_pytorch_holds(name, layout, tmp_path):
    _, model = built(name, tmp_path, ["q_proj", "v_proj"] if name == "mixtral" else None, "cpu")
    inputs = models.token_inputs(4, 128)
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout=layout, optimizer="sgd")
    with as_fake_rank(0, 2):
        plan.apply(model)
        with LiveBytes(*model.parameters(), *model.buffers()) as memory:
            model(**inputs).loss.backward()
    assert plan.peak_memory_bytes == pytest.approx(memory.peak, rel=0.1)


def test_a_module_must_be_set_up_as_its_plan_says():
    model, inputs = models.Stack(), models.stack_inputs()
    job = {"cluster": "2xH100", "layout": "zero=3"}
    freezing = sw.evaluate(model, inputs, freeze="layers.0.*", **job)
    adapting = sw.evaluate(model, inputs, lora=2, lora_targets=["up"], **job)
    narrow = sw.evaluate(model, inputs, freeze="layers.0.*", frozen_dtype="nf4", **job)
    with as_fake_rank(0, 2):
        for plan, words in [
            (freezing, r"'layers.0.norm.weight' is frozen.*requires_grad_\(False\)"),
            (adapting, r"LoraConfig\(r=2, target_modules=\['up'\]\)"),
            (narrow, "plan without --frozen-dtype"),
        ]:
            with pytest.raises(sw.PlanMismatchError, match=words):
                plan.apply(model)
    frozen = copy.deepcopy(model)
    frozen.layers[0].requires_grad_(False)
    assert sw.verify(frozen, inputs, freezing)
    model = wrapped(model, 2, ["up"], init_lora_weights=False)
    assert sw.verify(model, inputs, adapting)
    with pytest.raises(sw.BadInputError, match="has adapters already"):
        sw.inspect(model, inputs, lora=2)


def optimizers_for(kind, model):
    if kind == "adafactor":
        return [torch.optim.Adafactor(model.parameters())]
    own = dict(model.named_parameters())
    hidden = [own.pop(name) for name in list(own) if "layers" in name and own[name].dim() == 2]
    return [torch.optim.Muon(hidden, lr=0.02), torch.optim.AdamW(own.values())]


@pytest.mark.parametrize("kind", ["muon", "adafactor"])
@pytest.mark.parametrize(("layout", "ranks"), [("zero=3", 2), ("pp=2", 2), ("tp=2,zero=3", 4)])
def test_an_optimizer_gives_the_unsharded_result_with_the_plans_state(kind, layout, ranks):
    model, inputs = models.Stack(layers=3).double(), models.stack_inputs()
    plan = sw.evaluate(model, inputs, cluster=f"{ranks}xH100", layout=layout, optimizer=kind)

    def train(model):
        optimizers, calls = optimizers_for(kind, model), Collectives()
        for _ in range(2):
            model.zero_grad()
            model(**inputs)["loss"].backward()
            with contextlib.nullcontext() if "pp" in layout else calls:
                for optimizer in optimizers:
                    optimizer.step()
        return optimizers, calls.counts

    def on_rank():
        optimizers, calls = train(plan.apply(model))
        states = [s for each in optimizers for s in each.state.values()]
        shards = [dtensors.shard_of(x) for s in states for key, x in s.items() if key != "step"]
        state = sum(x.nbytes for x in shards if not x.is_meta)
        return whole(model.named_parameters()), state, calls

    found = on_ranks(ranks, on_rank)
    train(model)
    for parameters, _, _ in found:
        close(parameters, whole(model.named_parameters()))
    stated = int(plan.to_dict()["cost"]["memory"]["optimizer_state_bytes"])
    assert stated in [state for _, state, _ in found]
    # A whole matrix has 80 elements, and no row or column more than 12.
    allowed = {
        "muon": lambda call: call[0] == "all_to_all",
        "adafactor": lambda call: call[2] <= 96,
    }
    assert all(map(allowed[kind], found[0][2]))


@pytest.mark.parametrize("layout", every_other(["dp=2,ep=2", "tp=2", "pp=2"]))
def test_muon_takes_stacked_experts_as_a_matrix_each(layout):
    model, inputs = models.build("mixtral")
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout=layout, optimizer="muon")
    stacked = whole((name, x) for name, x in model.named_parameters() if x.dim() == 3)
    gradients = {name: torch.randn_like(x) for name, x in stacked.items()}

    def on_rank():
        own = dict(plan.apply(model).named_parameters())
        optimizer = torch.optim.Muon([x for x in own.values() if x.dim() == 2], lr=0.02)
        optimizer.add_param_group({"params": [own[name] for name in stacked]})
        for name, gradient in gradients.items():
            own[name].grad = dtensors.laid_out_like(own[name], gradient)
        for _ in range(2):
            optimizer.step()
        return whole((name, own[name]) for name in stacked)

    found = on_ranks(2, on_rank)
    matrices = [x for each in stacked.values() for x in each]
    for x, gradient in zip(matrices, (x for each in gradients.values() for x in each), strict=True):
        x.grad = gradient
    optimizer = torch.optim.Muon(matrices, lr=0.02)
    for _ in range(2):
        optimizer.step()
    assert stacked
    for parameters in found:
        close(parameters, stacked)
