"""Writes frozen_and_experts.tar.xz. Run it only against commit e110ea9, which released these features."""

import json

import peft
import torch
import transformers
from released.write import describe, saved, unconverted, write
from released.write_fused import gradients

import fuse8.torch as f8


def plain_mixture():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(
        vocab_size=12, num_hidden_layers=1, num_local_experts=4, initializer_range=0.2, **sizes
    )
    return transformers.MixtralForCausalLM(config)


def frozen(family):
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return f8.convert(peft.get_peft_model(unconverted(family), lora), "block", store_frozen=True)


CASES = {
    "experts": lambda: f8.Experts(4, 16, 32, bias=True),
    "mixture": lambda: f8.convert(plain_mixture()),
    "frozen_llama": lambda: frozen("llama"),
    "frozen_gpt2": lambda: frozen("gpt2"),
    "gathered": lambda: f8.convert(unconverted("llama"), fp8_all_gather=True),
}


def step(model):
    if not isinstance(model, f8.Experts):
        return {name: value for name, value in gradients(model).items() if value is not None}
    model.zero_grad()
    y = model(torch.arange(128.0).reshape(8, 16).sin(), torch.arange(16).reshape(8, 2) % 4, torch.ones(8, 2))
    y.square().sum().backward()
    return {"y": y.detach(), **{name: p.grad for name, p in model.named_parameters() if p.requires_grad}}


def case(name, make):
    torch.manual_seed(0)
    model = make()
    step(model)  # Blocks are recognized on their first call.
    model.zero_grad()
    files = {"model": saved(model), "state": saved(model.state_dict()), "next": saved(step(model))}
    return {f"{name}/{file}.pt": data for file, data in files.items()}


def main(archive, cases):
    api = {name: describe(getattr(f8, name)) for name in f8.__all__}
    versions = {"transformers": transformers.__version__, "peft": peft.__version__}
    texts = {"api.json": json.dumps(api).encode(), "versions.json": json.dumps(versions).encode()}
    write(archive, [*map(case, cases, cases.values()), texts])


if __name__ == "__main__":
    main("frozen_and_experts", CASES)
