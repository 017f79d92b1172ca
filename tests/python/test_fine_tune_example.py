"""examples/fine_tune.py on a tiny model: killed on four ranks, and resumed on two."""

import collections
import os
from pydoc_data.topics import topics

import pytest
from fine_tuning import TOLERANCE, compare
from trainer_cases import WORDS, llama, tokenizer


@pytest.mark.parametrize("lora", [2, 0] if os.environ.get("SHARDWRIGHT_SLOW_TESTS") else [2])
def test_it_ends_as_one_process_does(lora, tmp_path):
    common = collections.Counter(" ".join(topics.values()).split()).most_common(len(WORDS) - 3)
    tokenizer([*WORDS[:3], *(word for word, _ in common)]).save_pretrained(tmp_path / "model")
    llama().save_pretrained(tmp_path / "model")
    found = compare(tmp_path / "model", lora, tmp_path, length=24)
    assert len(set(found["losses"])) == 5
    assert found["loss_error"] < TOLERANCE
    assert found["norm_error"] < TOLERANCE
    assert len(found["texts"]) == 1
