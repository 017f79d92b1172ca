"""A small job for the tests of `evaluate --from`."""

MODEL = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "vocab_size": 4096,
    "max_position_embeddings": 4096,
}
EXPERTS = MODEL | {"model_type": "mixtral", "num_local_experts": 8, "num_key_value_heads": 8}
CLUSTER = "--cluster 2x4xH100"
FLAGS = "--micro-batch-size 1 --global-batch-size 32 --seq-length 1024 --bf16"


def keys_of(plan):
    """Those of its layout, and its job's options that are set."""
    options = {key: str(value) for key, value in plan["options"].items() if value}
    return options | dict(item.split("=") for item in plan["layout"].split(","))


def has(plan, expected):
    """Checks such as "tp=2,batch=32". A key with no value must be absent."""
    wanted = dict(item.split("=") for item in expected.split(","))
    assert {key: keys_of(plan).get(key, "") for key in wanted} == wanted


class Reader:
    """Evaluates files with the given contents."""

    def __init__(self, cli, write):
        self.cli, self.write = cli, write

    def arguments(self, text, flags, model):
        files = self.write(model), "--from", self.write(text, "job")
        return "evaluate", *files, "" if "--cluster" in flags else CLUSTER, flags

    def __call__(self, text, flags="", model=MODEL):
        return self.cli.json(*self.arguments(text, flags, model))

    def error(self, text, flags="", model=MODEL):
        return self.cli.error(*self.arguments(text, flags, model))

    def warnings(self, text, flags="", model=MODEL):
        return "\n".join(each for each in self(text, flags, model)["warnings"] if "job: " in each)
