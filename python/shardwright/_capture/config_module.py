"""Builds, on the meta device, the transformers module that a config.json describes."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from shardwright._errors import BadInputError

# Where a config names no class, it gets the first of these heads that its type has.
_HEADS = (
    "IMAGE_TEXT_TO_TEXT",
    "SPEECH_SEQ_2_SEQ",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "MASKED_LM",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
    "VIDEO_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
)


class UnknownModel(BadInputError):
    """Nothing that is installed and may run can build it."""


@dataclass(frozen=True)
class OwnCode:
    """The Python that comes with a model. Make one only if the user has allowed it to run."""

    origin: str  # A folder, or a repository of the hub at a `commit`.
    commit: str

    def load(self, reference: str) -> Any:
        if self.commit and os.path.isdir(self.origin):
            raise BadInputError(
                f"transformers would take its code from the folder {self.origin!r}, and not from "
                "the hub; run this elsewhere"
            )
        own = "--" not in reference  # Or else it names another repository.
        revision = self.commit if own and self.commit else None
        return get_class_from_dynamic_module(reference, self.origin, revision=revision)


def _without_code(value: Any) -> Any:
    """Without the keys that have transformers load more: kernels, code, or another config."""
    if not isinstance(value, dict):
        return value
    return {
        key: _without_code(each)
        for key, each in value.items()
        if key not in ("trust_remote_code", "allow_all_kernels", "configuration_files")
        and (
            each in ("eager", "sdpa")
            or not key.lstrip("_").startswith(("attn_implementation", "experts_implementation"))
        )
    }


def _library_class(name: str) -> Any:
    """Old configs spell some names in other letter case, as in LLaMAForCausalLM."""
    for each in dir(transformers):
        found = getattr(transformers, each) if each.lower() == name.lower() else None
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    return None


def _usual_class(config: Any) -> Any:
    decodes = getattr(config, "is_decoder", False)
    heads = [f"MODEL_FOR_{head}_MAPPING" for head in _HEADS if head != "MASKED_LM" or not decodes]
    for mapping in (getattr(modeling_auto, name) for name in (*heads, "MODEL_MAPPING")):
        if type(config) in mapping:
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise UnknownModel("Name the model's class in `architectures`")


def _own_class(references: dict[str, str], wanted: str) -> str | None:
    """The entry of auto_map for the model, unless transformers has that class itself."""
    models = {key: each for key, each in references.items() if key.startswith("AutoModel")}
    for reference in models.values():
        if reference.rpartition(".")[2] == wanted:
            return reference
    if not models or _library_class(wanted):
        return None
    return models.get("AutoModelForCausalLM", next(iter(models.values())))


def _read_config(fields: dict[str, Any], kind: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields), encoding="utf-8")
        if kind is None:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return kind.from_pretrained(folder)


def _class_and_config(fields: dict[str, Any], wanted: str, code: OwnCode | None) -> tuple[Any, Any]:
    references = {k: v for k, v in (fields.get("auto_map") or {}).items() if isinstance(v, str)}
    model_type = fields.get("model_type")
    own = _own_class(references, wanted) if code else None
    kind = code.load(own) if code and own else _library_class(wanted)
    if code and "AutoConfig" in references:
        config = _read_config(fields, code.load(references["AutoConfig"]))
    elif kind and (own or model_type is None):
        config = _read_config(fields, kind.config_class)
    elif model_type in transformers.CONFIG_MAPPING and (kind or not wanted):
        config = _read_config(fields, None)
        kind = kind or _usual_class(config)
        if not isinstance(config, kind.config_class):
            config = config.get_text_config()
        if not isinstance(config, kind.config_class):
            raise BadInputError(
                f"architectures names {wanted!r}, which is not a class of model_type {model_type!r}"
            )
    elif references and not code:
        raise UnknownModel(
            "Its auto_map names Python that comes with the model: read that code, and give "
            "--trust-remote-code to run it on this machine"
        )
    else:
        kind = config = None
    if kind is None:
        lacking = wanted if model_type in transformers.CONFIG_MAPPING else model_type or wanted
        raise UnknownModel(
            f"transformers {transformers.__version__} has no {lacking!r} either: check the name, "
            "or run `pip install --upgrade transformers`"
        )
    if code:
        config.name_or_path = code.origin
    return kind, config


def build_module(fields: dict[str, Any], code: OwnCode | None, warnings: list[str]) -> Any:
    """The first class of `architectures`, as AutoModel.from_config would make it."""
    names = fields.get("architectures") or [""]
    wanted = str(names[0] if isinstance(names, list) else names)
    try:
        kind, config = _class_and_config(_without_code(fields), wanted, code)
        with torch.device("meta"):
            model = kind._from_config(config)
    except BadInputError:
        raise
    except Exception as error:  # Every model has its own, and remote code may raise any.
        raise BadInputError(
            f"transformers cannot build the model: {type(error).__name__}: {error}"
        ) from None
    if kind.__name__.lower() != wanted.lower():
        warnings.append(f"assumed the class {kind.__name__}; `architectures` can name another")
    if fields.get("quantization_config"):
        warnings.append("quantization_config is ignored: the weights are planned at full width")
    return model
