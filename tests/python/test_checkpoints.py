"""Delayed scaling's entries, through the loaders of other libraries. torch_ranks.py has the sharded ones."""

import itertools
import json
import random

import accelerate
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch_cases import Subject, every_kind, scale_weights
from torch_support import assert_same, step, two_blocks, usable
from transformers import modeling_utils, trainer_utils

import fuse8.torch as f8

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def delayed(kind, device):
    return Subject(kind, usable("delayed", device), device)


def trained_otherwise(subject):
    model = subject.fresh()
    scale_weights(model, 3)
    for size in (5, 7):
        step(model, subject.batch(size), subject.batch(size))
    return model


def assert_goes_on_alike(loaded, saved, device):
    """Equal state_dicts alone would not show that the scales are in use."""
    assert_same(loaded.state_dict(), saved.state_dict())
    x, dy = 0.7 * torch.randn(2, 2, 24, 32, device=device)
    assert_same(step(loaded, x, dy), step(saved, x, dy))
    assert_same(loaded.state_dict(), saved.state_dict())


@pytest.mark.parametrize("start", [Subject.fresh, trained_otherwise])
def test_a_layer_s_keys_one_by_one_in_every_order(start, device):
    subject = delayed("Linear", device)
    state = subject.trained().state_dict()
    for order in itertools.permutations(state):
        layer = start(subject)
        for key in order:
            assert not layer.load_state_dict({key: state[key]}, strict=False).unexpected_keys
        assert_same(layer.state_dict(), state)


@every_kind
@pytest.mark.parametrize("count", [2, 3, 7])
def test_shards_in_any_order(kind, count, device):
    subject, shuffle = delayed(kind, device), random.Random(count).shuffle
    saved, loaded = subject.trained(), trained_otherwise(subject)
    for _ in range(2):  # The first load must leave nothing behind that confuses the second.
        entries = list(saved.state_dict().items())
        shuffle(entries)
        for shard in range(count):
            loaded.load_state_dict(dict(entries[shard::count]), strict=False)
        assert_goes_on_alike(loaded, saved, device)


def test_load_sharded_checkpoint(device, tmp_path):
    subject = delayed("Llama", device)
    saved, loaded = subject.trained(), subject.fresh()
    state = saved.state_dict()
    files = {key: f"{index % 3}.safetensors" for index, key in enumerate(state)}
    for file in set(files.values()):
        save_file({key: t for key, t in state.items() if files[key] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    # It moved in transformers 5.
    homes = (trainer_utils, modeling_utils)
    load = next(home.load_sharded_checkpoint for home in homes if hasattr(home, "load_sharded_checkpoint"))
    load(loaded, tmp_path)
    assert_goes_on_alike(loaded, saved, device)


class BlocksConfig(transformers.PretrainedConfig):
    model_type = "two_blocks"
    recipe_name, device_name = "delayed", "cpu"


class Blocks(transformers.PreTrainedModel):
    """A model that builds fuse8's layers itself."""

    config_class = BlocksConfig

    def __init__(self, config):
        super().__init__(config)
        recipe = usable(config.recipe_name, config.device_name)
        self.mlp, self.linear = f8.LayerNormMLP(32, 48, "swiglu", recipe), f8.Linear(32, 32, recipe=recipe)
        self.post_init()

    def forward(self, x):
        return self.linear(self.mlp(x))


def from_pretrained(folder, config, device):
    return Blocks.from_pretrained(folder, config=config).to(device)


def from_pretrained_onto_a_device(folder, config, device):
    return Blocks.from_pretrained(folder, config=config, device_map={"": 0 if device == "cuda" else device})


def load_checkpoint_and_dispatch(folder, config, device):
    with accelerate.init_empty_weights():
        model = Blocks(config)
    device_map = {"": 0 if device == "cuda" else device}
    return accelerate.load_checkpoint_and_dispatch(model, str(folder / "model.safetensors"), device_map)


@pytest.mark.parametrize(
    "load", [from_pretrained, from_pretrained_onto_a_device, load_checkpoint_and_dispatch]
)
@pytest.mark.parametrize(
    ("before", "after"), [("delayed", "delayed"), ("current", "delayed"), ("speculative", "speculative")]
)
def test_loaders_that_set_each_tensor_themselves(load, before, after, device, tmp_path):
    saved = Blocks(BlocksConfig(recipe_name=before, device_name=device)).to(device)
    step(saved, torch.randn(20, 32, device=device))
    saved.save_pretrained(tmp_path)
    loaded = load(tmp_path, BlocksConfig(recipe_name=after, device_name=device), device)
    assert_goes_on_alike(loaded, f8.convert(saved, usable(after, device), lambda *_: True), device)
    assert not list(loaded.buffers())


def with_adapter(model):
    config = peft.LoraConfig(r=4, target_modules=["fc2"], modules_to_save=["1"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def base_model(name, device):
    torch.manual_seed(1)
    return two_blocks(usable(name, device), device)


def save_adapter(name, device, folder):
    model = with_adapter(base_model(name, device))
    saved_layer = model.base_model.model[1].modules_to_save.default
    saved_layer.weight.data *= 3
    step(model, torch.randn(20, 32, device=device))
    model.save_pretrained(folder)
    return model, saved_layer


@pytest.mark.parametrize(("before", "after"), itertools.product(["current", "delayed"], repeat=2))
def test_an_adapter_that_saves_a_whole_layer(before, after, device, tmp_path):
    saved, _ = save_adapter(before, device, tmp_path)
    assert not [key for key in load_file(tmp_path / "adapter_model.safetensors") if "fp8_" in key]
    loaded = peft.PeftModel.from_pretrained(base_model(after, device), tmp_path, torch_device=device)
    assert_same(f8.plain_state_dict(loaded.state_dict()), f8.plain_state_dict(saved.state_dict()))
    x = torch.randn(20, 32, device=device)
    # Scales that have seen nothing are current scaling's.
    assert_same(loaded(x), f8.convert(saved, usable("current", device), lambda *_: True)(x))


def test_an_adapter_of_the_first_release_keeps_its_scales(device, tmp_path):
    _, layer = save_adapter("delayed", device, tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    entries = {f"base_model.model.1.{key}": t.cpu().clone() for key, t in layer.state_dict().items()}
    save_file({**{key: t.clone() for key, t in load_file(file).items()}, **entries}, file)
    loaded = peft.PeftModel.from_pretrained(base_model("delayed", device), tmp_path, torch_device=device)
    assert (layer.fp8_scale != 1).all()
    assert_same(loaded.base_model.model[1].modules_to_save.default.state_dict(), layer.state_dict())


@every_kind
@pytest.mark.parametrize("way", ["plain_state_dict", "allow_partial_load"])
def test_a_plain_distributed_checkpoint(kind, way, device, tmp_path):
    subject = delayed(kind, device)
    plain, model = subject.plain(), subject.trained()
    scale_weights(plain, 4)
    dcp.save(plain.state_dict(), checkpoint_id=tmp_path)
    state = f8.plain_state_dict(model.state_dict()) if way == "plain_state_dict" else model.state_dict()
    planner = dcp.DefaultLoadPlanner(allow_partial_load=way == "allow_partial_load")
    dcp.load(state, checkpoint_id=tmp_path, planner=planner)
    model.load_state_dict(state)
    assert_same(f8.plain_state_dict(model.state_dict()), dict(plain.state_dict()))
    subject.assert_trains_near(model)
