"""Tiny forms of real models, with sizes that divide badly, and inputs for them."""

import torch
import torchvision
import transformers as hf

BATCH, SEQ, VOCABULARY = 4, 7, 53
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
ENCODER = {k: v for k, v in DECODER.items() if k != "num_key_value_heads"}
TOKENS = {"bos_token_id": 0, "eos_token_id": 0}

BUILDERS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(
            vocab_size=VOCABULARY, n_embd=24, n_layer=2, n_head=4, n_positions=16, **TOKENS
        )
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**ENCODER, max_position_embeddings=16)),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**ENCODER, image_size=12, patch_size=4, num_labels=5)
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=VOCABULARY,
            d_model=24,
            d_kv=6,
            d_ff=40,
            num_layers=2,
            num_heads=4,
            decoder_start_token_id=0,
        )
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, tie_word_embeddings=True)),
    "qwen2": lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**DECODER | {"num_key_value_heads": 1})),
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=6)),
    "gemma": lambda: hf.GemmaForCausalLM(hf.GemmaConfig(**DECODER, head_dim=8)),
    "gemma2": lambda: hf.Gemma2ForCausalLM(
        hf.Gemma2Config(**DECODER, head_dim=6, sliding_window=3)
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(**DECODER, num_local_experts=4, output_router_logits=True)
    ),
    "resnet": lambda: tiny_resnet(),
}


def tiny_resnet():
    """ResNet-50's own blocks, one for each stage, and thin."""
    model = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1, 1, 1, 1])
    model.inplanes = 10
    model.conv1 = torch.nn.Conv2d(3, 10, 7, 2, 3, bias=False)
    model.bn1 = torch.nn.BatchNorm2d(10)
    block = torchvision.models.resnet.Bottleneck
    model.layer1, model.layer2 = model._make_layer(block, 4, 1), model._make_layer(block, 5, 2, 2)
    model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(20, 5)
    return model


def token_inputs(batch=BATCH, seq=SEQ, seed=0):
    draw = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCABULARY, (batch, seq), generator=draw)
    labels = ids.clone()
    labels[0], labels[1, 3:] = -100, -100  # So ranks have different numbers of labels, or none.
    return {"input_ids": ids, "labels": labels}


def build(name, dtype=torch.float64):
    """Returns the model and its inputs. No weight is left at 0 or 1, where faults could hide."""
    torch.manual_seed(0)
    model = BUILDERS[name]().to(dtype)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 20)
    if name == "resnet":
        return model, (torch.randn(BATCH, 3, 20, 20, dtype=dtype),)
    if name == "vit":
        pixels = torch.randn(BATCH, 3, 12, 12, dtype=dtype)
        return model, {"pixel_values": pixels, "labels": torch.tensor([-100, 1, 4, 2])}
    inputs = token_inputs()
    if name in ("bert", "qwen2"):
        inputs["attention_mask"] = (torch.arange(SEQ) < torch.tensor([[7], [4], [7], [6]])).long()
    return model, inputs


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gate = torch.nn.Linear(6, 5), torch.nn.Parameter(torch.ones(5))

    def forward(self, x):
        return self.linear(x) * self.gate


class Block(torch.nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.drop = torch.nn.LayerNorm(8), torch.nn.Dropout(dropout)
        self.up, self.down = torch.nn.Linear(8, 10), torch.nn.Linear(10, 8)

    def forward(self, x):
        return x + self.drop(self.down(self.up(self.norm(x)).tanh()))


class Stack(torch.nn.Module):
    """A language model that is quick to capture, with a tied head and a spare parameter."""

    def __init__(self, layers=2, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(12, 8)
        self.layers = torch.nn.ModuleList(Block(dropout) for _ in range(layers))
        self.head = torch.nn.Linear(8, 12, bias=False)
        self.head.weight = self.embed.weight
        self.gain = torch.nn.Parameter(torch.tensor(0.5))
        self.spare = torch.nn.Parameter(torch.ones(2))
        self.settings = {"scale": 1.0}

    def forward(self, ids, labels):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        logits = (self.head(x) * self.gain).flatten(0, 1)
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        loss = torch.nn.functional.cross_entropy(wide, labels.flatten())
        return {"loss": loss * self.settings["scale"]}


def stack_inputs(seed=0, batch=4):
    draw = torch.Generator().manual_seed(seed)
    return {key: torch.randint(12, (batch, 3), generator=draw) for key in ("ids", "labels")}


class Net(torch.nn.Module):
    """forward(x) is function(self, x)."""

    def __init__(self, function, **members):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.linear = function, torch.nn.Linear(6, 5)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)
