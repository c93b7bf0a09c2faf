"""A real model on real English: the prose of Python's language reference."""

import copy
import math
import os
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from torch_support import name_of

import fuse8.torch as f8

MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def distilgpt2():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    except (OSError, RuntimeError) as failure:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"cannot download {MODEL}: {failure}")
    words = " ".join(topics[name] for name in ("objects", "exceptions", "naming")).split()
    tokens = tokenizer(" ".join(words), return_tensors="pt", truncation=True, max_length=1024).input_ids
    calibration, *batches = tokens.view(4, 1, 256)
    return model, calibration, batches, perplexity(model, batches)


def perplexity(model, batches):
    with torch.no_grad():
        return math.exp(sum(model(x, labels=x).loss.item() for x in batches) / len(batches))


@pytest.mark.parametrize("device", ["cpu"])
def test_distilgpt2(distilgpt2, recipe):
    plain, calibration, batches, expected = distilgpt2
    model = f8.convert(copy.deepcopy(plain), recipe)
    if name_of(recipe) == "delayed":
        # One step on other text, or the layers would still be using current scaling.
        model(calibration, labels=calibration).loss.backward()
        assert (model.transformer.h[0].mlp.c_fc.fp8_scale != 1).all()
    found = perplexity(model, batches)
    print(f"\n{name_of(recipe)}: perplexity {found:.2f}, against {expected:.2f} unconverted")
    assert expected < 200, "this is not a trained model on English text"
    assert 0 < abs(found / expected - 1) < 0.03
