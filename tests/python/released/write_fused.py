"""Writes fused.tar.xz. Run it only against commit 877e2db, the first release with fused blocks and losses."""

import torch
import transformers
from released.write import FAMILIES, saved, unconverted, write

import fuse8.torch as f8

CASES = [(family, logits) for family in (*FAMILIES, "bert") for logits in (True, False)]
TOKENS = torch.arange(16).reshape(2, 8) * 5 % 12


def converted(family, logits):
    if family in FAMILIES:
        return f8.convert(unconverted(family), logits=logits)
    # Its loss is in its own forward, where the others' is a function that they hold.
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    dropouts = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.0)
    config = transformers.BertConfig(
        vocab_size=12, max_position_embeddings=8, initializer_range=0.2, **sizes, **dropouts
    )
    return f8.convert(transformers.BertForMaskedLM(config), logits=logits)


def gradients(model):
    model.zero_grad()
    loss = model(TOKENS, labels=TOKENS).loss
    loss.backward()
    return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters()}}


def case(family, logits):
    torch.manual_seed(0)
    model = converted(family, logits)
    gradients(model)  # Blocks are recognized on their first call.
    model.zero_grad()
    files = {"model": saved(model), "state": saved(model.state_dict()), "next": saved(gradients(model))}
    return {f"{family}-{logits}/{name}.pt": data for name, data in files.items()}


if __name__ == "__main__":
    version = {"transformers": transformers.__version__.encode()}
    write("fused", [*(case(*each) for each in CASES), version])
