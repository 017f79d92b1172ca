"""Works out, from its class and its config, what a transformers module is trained on."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright._errors import BadInputError

_ASSUMED_SEQ = 1024  # For inspection. A model's maximum may take far too long to capture.
_ASSUMED_IMAGE_SIZE = 224
_ASSUMED_FRAMES = 1000  # Ten seconds of speech.
_MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "input_values")
# A model whose forward or config has one of these wants its images cut up by its processor.
_IMAGE_LAYOUTS = (
    "image_grid_thw",
    "image_grid_pinpoints",
    "aspect_ratio_ids",
    "pixel_attention_mask",
)
_PER_SAMPLE = ("Classification", "MultipleChoice", "NextSentencePrediction")


class Spec(NamedTuple):
    shape: tuple[int | str, ...]  # After the batch. "seq" stands for that size.
    dtype: torch.dtype = torch.int64


def _first(config: Any, *names: str) -> Any:
    return next((x for name in names if (x := getattr(config, name, None)) is not None), None)


class Example:
    """The keyword arguments of forward: those of a trainer, with labels where there is a loss."""

    def __init__(
        self, model: Any, seq: int, dims: Mapping[str, int], training: bool, assume_seq: bool
    ) -> None:
        """`seq` is 0 if it is not given."""
        self._model, self._config, self._class = model, model.config, type(model).__name__
        self._takes = inspect.signature(model.forward).parameters
        self._dims, self._used = dims, list[str]()
        self.warnings: list[str] = []
        text = self._config.get_text_config(decoder=True)
        self.positions: int = _first(text, "max_target_positions", "max_position_embeddings") or 0
        self.positions = max(self.positions, 0)  # XLNet's -1 means that there is no limit.
        self.seq = seq or min(self.positions or _ASSUMED_SEQ, _ASSUMED_SEQ)
        self.specs = self._inputs()
        self.flags: dict[str, bool] = {}
        self._add_targets(training)
        self.has_seq = any("seq" in spec.shape for spec in self.specs.values())
        self._check(seq_is_known=bool(seq) or assume_seq)

    def tensors(self, batch: int) -> dict[str, Any]:
        def tensor(spec: Spec) -> torch.Tensor:
            shape = [self.seq if isinstance(size, str) else size for size in spec.shape]
            return torch.empty([batch, *shape], dtype=spec.dtype, device="meta")

        return {name: tensor(spec) for name, spec in self.specs.items()} | self.flags

    def _size(self, name: str, usual: int, is_guess: bool = True) -> int:
        self._used.append(name)
        if name not in self._dims and is_guess:
            self.warnings.append(f"assumed {name} = {usual}; --dim {name}=N says otherwise")
        return self._dims.get(name, usual)

    def _inputs(self) -> dict[str, Spec]:
        specs = {}
        if "input_ids" in self._takes:
            choices = [self._size("choices", 4)] if self._class.endswith("MultipleChoice") else []
            specs["input_ids"] = Spec((*choices, "seq"))
        main = self._model.main_input_name
        media = [name for name in _MEDIA if name in self._takes]
        needed = [x for x in media if x == main or self._takes[x].default is inspect._empty]
        has_placeholders = _first(self._config, "image_token_id", "audio_token_id") is not None
        if specs and media and not needed and (self._model.can_generate() or has_placeholders):
            media = self._optional_media(media)
        for name in needed or media[:1]:
            shape = self._image() if name.startswith("pixel") else self._audio(name)
            specs[name] = Spec(shape, torch.float32)
        if not specs:
            raise BadInputError(
                f"{self._class} takes no text, images or speech of a known form; plan the module "
                "from Python, with example inputs"
            )
        return specs

    def _optional_media(self, media: list[str]) -> list[str]:
        """Of a language model, in whose text they take the place of some tokens."""
        is_cut_up = any(x in self._takes or hasattr(self._config, x) for x in _IMAGE_LAYOUTS)
        if "pixel_values" not in media or is_cut_up:
            self.warnings.append(
                f"assumed text alone, without {media[0]}; to count that encoder's work, plan the "
                "module from Python, with example inputs"
            )
            return []
        images = self._size("images", 0)
        if images > 1:
            raise BadInputError("--dim images may be 1; for more, plan the module from Python")
        return ["pixel_values"] * images

    def _image(self) -> tuple[int, ...]:
        config = _first(self._config, "vision_config", "encoder") or self._config
        size = _first(config, "image_size", "crop_size")
        if not isinstance(size, list | tuple):
            size = [self._size("image_size", size or _ASSUMED_IMAGE_SIZE, size is None)] * 2
        frames = _first(config, "num_frames", "frames_per_clip")
        channels = _first(config, "num_channels", "in_channels") or 3
        return (*([frames] if frames else []), channels, *size)

    def _audio(self, name: str) -> tuple[int | str, ...]:
        config = _first(self._config, "encoder_config", "encoder") or self._config
        bins = _first(
            config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"
        )
        if bins and hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
            return (bins, 2 * config.max_source_positions)  # Whisper's encoder takes just that.
        if bins and hasattr(config, "frequency_stride"):
            return (config.max_length, bins)  # A spectrogram, cut into patches.
        # Where there is text as well, the sequence is the text's.
        has_text = "decoder_input_ids" in self._takes or "input_ids" in self._takes
        if name == "input_values":
            samples_a_frame = 160
            return (
                self._size("samples", _ASSUMED_FRAMES * samples_a_frame) if has_text else "seq",
            )
        if bins is None:
            raise BadInputError(
                f"the config does not give the size of {name}; plan the module from Python, with "
                "example inputs"
            )
        return (self._size("frames", _ASSUMED_FRAMES) if has_text else "seq", bins)

    def _add_targets(self, training: bool) -> None:
        decodes = "decoder_input_ids" in self._takes
        generates = decodes and self._model.can_generate()
        length: int | str = "seq"
        if decodes and "input_ids" in self.specs and not self._class.endswith(_PER_SAMPLE):
            length = self._size("decoder_seq", self.seq)
        targets = self._labels(length) if training else {}
        self.specs |= targets
        # With these tokens, a model makes its decoder's inputs from the labels. A classifier makes
        # them from its own input.
        ids = [getattr(self._config, x, None) for x in ("pad_token_id", "decoder_start_token_id")]
        shifts = bool(targets) and None not in ids
        if decodes and not shifts and (generates or "labels" not in self._takes):
            self.specs["decoder_input_ids"] = Spec((length,))
        if training and not targets and "return_loss" in self._takes:
            self.flags["return_loss"] = True
        elif training and not targets:
            self.warnings.append(
                f"assumed a gradient for each output of {self._class}, and no loss"
            )

    def _labels(self, length: int | str) -> dict[str, Spec]:
        if "start_positions" in self._takes:
            return {"start_positions": Spec(()), "end_positions": Spec(())}
        if "labels" not in self._takes:
            return {}
        if self._class.endswith(("TokenClassification", "FrameClassification")):
            return {"labels": Spec(("seq",))} if "input_ids" in self.specs else {}
        if self._class.endswith(_PER_SAMPLE):
            return {"labels": self._class_label()}
        if self._class.endswith("SemanticSegmentation"):
            return {"labels": Spec(self.specs["pixel_values"].shape[-2:])}
        if "input_ids" not in self.specs and "decoder_input_ids" not in self._takes:
            return {}  # Such as boxes or transcripts, whose sizes depend on the data.
        pairs = [x for x in ("next_sentence_label", "sentence_order_label") if x in self._takes]
        return {"labels": Spec((length,))} | dict.fromkeys(pairs, Spec(()))

    def _class_label(self) -> Spec:
        problem, count = getattr(self._config, "problem_type", None), self._config.num_labels
        if not self._class.endswith("Classification"):
            return Spec(())
        if count == 1:
            return Spec((), torch.float32)
        if problem in ("regression", "multi_label_classification"):
            return Spec((count,), torch.float32)
        return Spec(())

    def _check(self, seq_is_known: bool) -> None:
        if unknown := self._dims.keys() - set(self._used):
            raise BadInputError(
                f"--dim {min(unknown)!r}: the model has no such dimension; it has "
                + (", ".join(map(repr, self._used)) or "only its batch and any sequence")
            )
        if self.has_seq and not seq_is_known:
            raise BadInputError("unbound dimensions: 'seq'; give --seq N")
        # Capture has no values, so it would not notice a position past the table's end.
        longest = max(self.seq if self.has_seq else 0, self._dims.get("decoder_seq", 0))
        if longest > self.positions > 0 and self._has_position_table():
            raise BadInputError(
                f"'seq' = {longest} is past the model's maximum of {self.positions}"
            )

    def _has_position_table(self) -> bool:
        offset = 2  # Some tables start with rows for padding.
        return any(
            isinstance(module, nn.Embedding)
            and any(word in name.rpartition(".")[2] for word in ("pos", "wpe"))
            and 0 <= module.num_embeddings - self.positions <= offset
            for name, module in self._model.named_modules()
        )
