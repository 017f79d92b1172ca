"""PEFT's methods on a sharded model, each beside the same in one process."""

import copy
import shutil
import warnings

import models
import pytest
import torch
import transformers as hf
from checkout import slow
from ranks import as_fake_rank, close, on_ranks, whole, whole_gradients
from safetensors import SafetensorError
from safetensors.torch import load_file

import shardwright as sw

peft = pytest.importorskip("peft")


def lora(targets=("q_proj", "down_proj"), **more):
    options = {"r": 3, "init_lora_weights": False, "task_type": "CAUSAL_LM"} | more
    return peft.LoraConfig(target_modules=list(targets), **options)


def step(model, inputs):
    loss = model(**inputs).loss
    if loss.requires_grad:
        loss.backward()
    gradients = whole_gradients(model)
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    model.zero_grad()
    return loss.detach(), gradients


def life(model, inputs, folder, source):
    """All that is seen of a model as its adapters are trained, switched, added and merged."""
    prompts = {"input_ids": inputs["input_ids"], "max_new_tokens": 3, "pad_token_id": 0}
    seen = {"default": step(model, inputs)}
    with torch.no_grad(), model.disable_adapter():
        seen["disabled"] = model(**inputs).loss, model.generate(**prompts)
    model.set_adapter("other")
    seen["other"] = step(model, inputs), model.generate(**prompts)
    model.load_adapter(source, "default")
    with pytest.raises(SafetensorError):
        model.load_adapter(source / "damaged", "loaded")
    model.load_adapter(source, "loaded")
    torch.manual_seed(1)
    model.add_adapter("added", lora(["v_proj", "q_proj"], r=2))
    model.delete_adapter("loaded")
    model.set_adapter("added")
    seen["added"] = step(model.train(), inputs)
    model.save_pretrained(folder / "adapters")
    model.set_adapter("other")
    model.merge_adapter(safe_merge=True)
    seen["merged"] = whole(model.named_parameters())
    with model.disable_adapter():
        seen["unmerged"] = model.generate(**prompts), whole(model.named_parameters())
    base = copy.deepcopy(model).merge_and_unload()
    base.save_pretrained(folder / "merged")
    seen["unloaded"] = step(base, inputs), base.generate(**prompts)
    return seen


@pytest.mark.parametrize(
    "layout", ["pp=2,micro=2", *(pytest.param(x, marks=slow) for x in ("zero=3", "tp=2"))]
)
def test_adapters_train_switch_merge_and_save(layout, tmp_path):
    base, inputs = models.build("llama")
    model = peft.get_peft_model(base, lora(modules_to_save=["lm_head"]))
    model.add_adapter("other", lora(["q_proj", "up_proj"], modules_to_save=["lm_head"]))
    model.save_pretrained(source := tmp_path / "source")
    (source / "damaged").mkdir()
    shutil.copy(source / "adapter_config.json", source / "damaged")
    (source / "damaged" / "adapter_model.safetensors").touch()
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout=layout)

    def on_rank():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module="shardwright")
            return life(plan.apply(model), inputs, tmp_path / "found", source)

    found = on_ranks(2, on_rank)
    close(found, [life(model, inputs, tmp_path / "wanted", source)] * 2)
    files = [x.relative_to(tmp_path / "wanted") for x in (tmp_path / "wanted").rglob("*.*")]
    assert len(files) == len(list((tmp_path / "found").rglob("*.*"))) == 10
    for name in files:
        there, here = (tmp_path / each / name for each in ("found", "wanted"))
        if name.suffix == ".safetensors":
            close(load_file(there), load_file(here))
        else:
            assert there.read_text() == here.read_text()


@slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [
        ("mixtral", "dp=2,ep=2,zero=3", {"targets": ["w1", "w2", "w3"]}),
        ("gpt2", "zero=3", {"targets": ["c_attn", "wpe"], "bias": "all"}),
        ("qwen2", "tp=2", {"use_dora": True}),
    ],
)
def test_other_kinds_of_adapter_merge_and_save(name, layout, options, tmp_path):
    base, inputs = models.build(name, torch.float32)
    model = peft.get_peft_model(base, lora(**options)).eval()
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout=layout)

    def run(model, folder):
        step(model, inputs)
        model.save_pretrained(folder, is_main_process=True)
        tokens = model.generate(input_ids=inputs["input_ids"], max_new_tokens=2)
        for x in model.parameters():
            x.data.mul_(1 - x.requires_grad)
        if folder.name == "found":
            sw.load_pretrained(model, folder)
        else:
            model.load_adapter(folder, "default")
        saved = load_file(folder / "adapter_model.safetensors")
        return saved, tokens, whole(model.merge_and_unload().named_parameters())

    found = on_ranks(2, lambda: run(plan.apply(model), tmp_path / "found"))
    close(found, [run(model, tmp_path / "wanted")] * 2)


@slow
@pytest.mark.parametrize(
    ("cluster", "layout"),
    [
        ("3xH100", "devices=2+1,zero=3+0,micro_batches=2"),
        ("2xH100+1xA100-80GB", "groups=replicas,tp=2+1,micro=2"),
        ("3xH100", "devices=2,zero=3"),
    ],
)
def test_adapters_switch_and_merge_under_groups_and_idle_ranks(cluster, layout):
    model, inputs = peft.get_peft_model(models.build("llama")[0], lora()), models.token_inputs(12)
    model.add_adapter("other", lora())
    plan = sw.evaluate(model, inputs, cluster=cluster, layout=layout)

    def run(model):
        model.set_adapter("other")
        trained, base = step(model, inputs), model.merge_and_unload()
        return trained, base.generate(inputs["input_ids"], max_new_tokens=2), step(base, inputs)

    def on_rank():
        with pytest.raises(sw.BadInputError, match="add that one first"):
            plan.apply(model).add_adapter("new", lora())
        return run(model)

    close(on_ranks(3, on_rank), [run(model)] * 3)


def test_adapters_on_a_meta_model_start_as_in_peft(tmp_path):
    base, inputs = models.build("llama", torch.float32)
    base.save_pretrained(tmp_path)

    def build(**options):
        with torch.device("meta"):
            empty = hf.AutoModelForCausalLM.from_config(base.config)
        return peft.get_peft_model(empty, lora(modules_to_save=["lm_head"], **options))

    model, narrow = build(init_lora_weights=True), build(init_lora_weights="orthogonal", r=2)
    with as_fake_rank(0, 1):
        sw.evaluate(model, inputs, cluster="1xH100", layout="dp=1").apply(model, init=tmp_path)
        close(model(**inputs).loss, base(**inputs).loss)
        first = model.base_model.model.model.layers[0].self_attn.q_proj.lora_A.default.weight
        assert 0.9 < first.full_tensor().abs().max() * 24**0.5 <= 1  # Kaiming's uniform bound.
        with pytest.raises(sw.BadInputError, match="only plain LoRA adapters"):
            sw.evaluate(narrow, inputs, cluster="1xH100", layout="dp=1").apply(
                narrow, init=tmp_path
            )
