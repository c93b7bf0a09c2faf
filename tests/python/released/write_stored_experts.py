"""Writes stored_experts.tar.xz. Run it only against commit 5b2a292, which released them."""

import peft
from released.write_frozen_and_experts import main, plain_mixture

import fuse8.torch as f8


def stored(model):
    return f8.convert(model, "block", store_frozen=True)


def adapted():
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return stored(peft.get_peft_model(plain_mixture(), lora))


def own_experts():
    layer = f8.Experts(4, 16, 32, bias=True)
    for weight in (layer.gate_up_proj, layer.down_proj):
        weight.requires_grad_(False)
    return stored(layer)


CASES = {"experts": own_experts, "mixture": adapted}

if __name__ == "__main__":
    main("stored_experts", CASES)
