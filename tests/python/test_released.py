"""What users stored with the release opens whole, and the calls that it took are still taken.

The fixtures stand for users' files: when a test here fails, mend the library and leave them as they are.
"""

import copy
import dataclasses
import functools
import io
import json
import tarfile
from importlib import metadata

import pytest
import torch
import transformers
from released import write_frozen_and_experts, write_fused, write_stored_experts
from released.write import (
    FAMILIES,
    FOLDER,
    LAYERS,
    NAMES,
    RECIPES,
    build,
    forward,
    parameters,
    saved,
)
from torch_support import assert_same, error, step

import fuse8.torch as f8
from fuse8.torch._chain.autograd import NO_RECIPE
from fuse8.torch._library import ACTIVATIONS

# Another order of summation can flip the odd FP8 rounding. The GPU's less exact accumulation flips many.
TOLERANCES = {"cpu": 0.01, "cuda": 0.2}
FREE_DEFAULTS = {("convert", "recipe")}
CASES = [(kind, recipe) for kind, (_, _, recipes) in LAYERS.items() for recipe in recipes]
CASES += [(family, recipe) for family in FAMILIES for recipe in NAMES]
every_case = pytest.mark.parametrize(("kind", "name"), CASES)
delayed_cases = pytest.mark.parametrize("kind", [kind for kind, name in CASES if name == "delayed"])


def major_minor(version):
    return tuple(int(part) for part in version.split(".")[:2])


INSTALLED = major_minor(transformers.__version__)
WRITTEN = {major_minor(path.name.split("-")[1]): path for path in FOLDER.glob("transformers-*.tar.xz")}
NEAREST = min(sorted(WRITTEN), key=lambda v: (abs(v[0] - INSTALLED[0]), abs(v[1] - INSTALLED[1])))


@functools.cache
def files_of(path):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


ARCHIVES = {
    "frozen_and_experts": write_frozen_and_experts.CASES,
    "stored_experts": write_stored_experts.CASES,
}
LATEST = files_of(FOLDER / "stored_experts.tar.xz")
APIS = {"first": json.loads((FOLDER / "api.json").read_text()), "latest": json.loads(LATEST["api.json"])}


def load(group, file, device="cpu", weights_only=True):
    path = WRITTEN[NEAREST] if group.startswith(FAMILIES) else FOLDER / "layers.tar.xz"
    data = files_of(path)[f"{group}/{file}.pt"]
    return torch.load(io.BytesIO(data), map_location=device, weights_only=weights_only)


def unpickled(kind, name, device="cpu"):
    if kind in FAMILIES and NEAREST != INSTALLED:
        try:
            twin = load(f"{kind}-unconverted", "model", device, weights_only=False)
            forward(twin, load(f"{kind}-{name}", "next", device)["x"]).sum().backward()
        except Exception as failure:
            pytest.skip(
                f"transformers {transformers.__version__} cannot run even the unconverted {kind} in "
                f"{WRITTEN[NEAREST].name}: {failure!r}"
            )
    return load(f"{kind}-{name}", "model", device, weights_only=False)


def restored(kind, name, device="cpu"):
    model = build(kind, name).to(device)
    model.load_state_dict(load(f"{kind}-{name}", "state"))
    return model


def skip_without_product(name, device):
    if device == "cuda" and name in ("block", "mxfp8"):
        try:
            f8.Linear(128, 128, recipe=name, device=device)(torch.ones(128, 128, device=device))
        except NotImplementedError as failure:
            pytest.skip(str(failure))


def assert_takes_the_released_step(model, kind, name, device="cpu", call=None):
    stored = load(f"{kind}-{name}", "next", device)
    results = step(model, stored["x"], stored["dy"], lambda x: forward(model if call is None else call, x))
    for actual, expected in ((results, stored["results"]), (model.state_dict(), stored["state"])):
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            # The gradient's scale is far larger than the other two, and would hide them.
            pairs = zip(actual[key], value, strict=True) if "fp8_scale" in key else [(actual[key], value)]
            assert actual[key].dtype == value.dtype, key
            assert all(error(a, b) < TOLERANCES[device] for a, b in pairs), key


def assert_trains(model, kind, name, device="cpu"):
    stored = load(f"{kind}-{name}", "next", device)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    for _ in range(10):
        optimizer.zero_grad()
        loss = (forward(model, stored["x"]) - stored["dy"]).square().sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.95 * losses[0]


def outline(model):
    """What the public interface says of each module."""
    classes = (f8.Linear, f8.LayerNorm, f8.RMSNorm, f8.LayerNormLinear, f8.LayerNormMLP)
    attributes = ("recipe", "in_features", "out_features", "normalized_shape", "eps", "activation")
    return {
        name: ([isinstance(module, kind) for kind in classes], [getattr(module, a, None) for a in attributes])
        for name, module in model.named_modules()
        if isinstance(module, classes) or hasattr(module, "recipe")
    }


@every_case
def test_a_pickled_model_holds_what_it_held(kind, name, device):
    model = unpickled(kind, name, device)
    assert_same(model.state_dict(), load(f"{kind}-{name}", "state"))
    assert outline(model) == outline(build(kind, name))
    assert repr(model).startswith(type(model).__name__)


@every_case
def test_a_state_dict_loads_whole(kind, name, device):
    assert_same(restored(kind, name, device).state_dict(), load(f"{kind}-{name}", "state"))


@every_case
@pytest.mark.parametrize("opened", [unpickled, restored])
def test_a_stored_model_computes_the_same_and_trains_on(opened, kind, name, device):
    skip_without_product(name, device)
    model = opened(kind, name, device)
    assert_takes_the_released_step(model, kind, name, device)
    assert_trains(model, kind, name, device)


@every_case
def test_a_pickled_model_can_be_copied_and_saved_again(kind, name):
    model = unpickled(kind, name)
    for duplicate in (copy.deepcopy(model), torch.load(io.BytesIO(saved(model)), weights_only=False)):
        assert_takes_the_released_step(duplicate, kind, name)
    assert_same(model.state_dict(), load(f"{kind}-{name}", "state"))


@delayed_cases
def test_a_pickled_model_can_be_moved(kind, device):
    assert_takes_the_released_step(unpickled(kind, "delayed").to(device), kind, "delayed", device)


@delayed_cases
def test_a_pickled_model_can_be_converted_again(kind):
    model = f8.convert(unpickled(kind, "delayed"), "block")
    model.load_state_dict(load(f"{kind}-block", "state"))
    assert_takes_the_released_step(model, kind, "block")


@pytest.mark.parametrize("kind", ["gated_mlp", "sequential", *FAMILIES])
def test_a_pickled_model_compiles(kind):
    model = unpickled(kind, "delayed")
    call = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_takes_the_released_step(model, kind, "delayed", call=call)


def assert_has_fields(value, fields):
    for name, expected in fields.items():
        actual = getattr(value, name)
        if isinstance(expected, dict):
            assert isinstance(actual, f8.Quantized)
            assert_has_fields(actual, expected)
        elif isinstance(expected, torch.Tensor):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
            assert_same(actual.flatten().view(torch.uint8), expected.flatten().view(torch.uint8))
        else:
            assert actual == expected, name


VALUE_CLASSES = {
    "recipes": (f8.CurrentScaling, f8.DelayedScaling, f8.BlockScaling, f8.MXFP8Scaling),
    "casts": (f8.Cast,),
    "quantized": (f8.Quantized,),
    "norms": (f8.NormResult, f8.Quantized),
}


@pytest.mark.parametrize("group", VALUE_CLASSES)
@pytest.mark.parametrize("weights_only", [False, True])
def test_pickled_dataclasses_keep_their_fields(group, weights_only):
    # The allowlist goes by each class's module and name, so it notices a move that an alias would hide.
    with torch.serialization.safe_globals(list(VALUE_CLASSES[group])):
        values = load("values", group, weights_only=weights_only)
    for name, fields in load("values", "expected")[group].items():
        assert type(values[name]) in VALUE_CLASSES[group]
        assert_has_fields(values[name], fields)
        # This reads every field of today's class, including those that the pickle lacks.
        assert_has_fields(dataclasses.replace(values[name]), fields)


@pytest.mark.parametrize("name", RECIPES)
def test_a_pickled_recipe_is_still_that_recipe(name):
    recipe = load("values", "recipes", weights_only=False)[name]
    assert recipe == RECIPES[name] and hash(recipe) == hash(RECIPES[name])
    model = f8.convert(build("sequential", "current"), recipe)
    model.load_state_dict(load(f"sequential-{name}", "state"))
    assert_takes_the_released_step(model, "sequential", name)


def test_pickled_casts_and_their_results_give_the_same_values(device):
    expected = load("values", "expected", device)
    casts, quantized = (load("values", group, device, weights_only=False) for group in ("casts", "quantized"))
    for name, values in expected["dequantized"].items():
        assert_same(f8.dequantize(quantized[name], torch.float32), values)
        assert_same(f8.dequantize(f8.quantize(expected["x"], casts[name]), torch.float32), values)


def assert_takes_released_calls(label, function, released):
    today = parameters(function)
    added = {parameter["name"]: parameter for parameter in today}
    for position, old in enumerate(released):
        where = f"{label}: {old['name']}"
        assert old["name"] in added, f"{where} is gone"
        new = added.pop(old["name"])
        assert new["kind"] in (old["kind"], "POSITIONAL_OR_KEYWORD"), f"{where} is now {new['kind']}"
        if old["kind"] != "KEYWORD_ONLY":
            assert today.index(new) == position, f"{where} has moved"
        if "default" in old:
            assert "default" in new, f"{where} is now required"
            if (label, old["name"]) not in FREE_DEFAULTS:
                assert new["default"] == old["default"], f"{where} has another default"
    for name, new in added.items():
        assert "default" in new or new["kind"].startswith("VAR_"), f"{label}: {name} is new and required"


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in APIS for name in APIS[release]])
def test_the_released_calls_are_still_taken(release, name):
    assert name in f8.__all__
    thing, released = getattr(f8, name), APIS[release][name]
    assert_takes_released_calls(name, thing, released["parameters"])
    for method, its_parameters in released.get("methods", {}).items():
        assert_takes_released_calls(f"{name}.{method}", getattr(thing, method), its_parameters)
    for attribute in released.get("properties", []):
        assert hasattr(thing, attribute), attribute
    for base in released.get("torch_bases", []):
        assert issubclass(thing, getattr(torch.nn, base)), base
    if "fields" in released:
        fields = [field.name for field in dataclasses.fields(thing)]
        assert [field for field in fields if field in released["fields"]] == released["fields"]


def assert_near(results, expected):
    assert results.keys() == expected.keys()
    for key, value in expected.items():
        # A key's bias has a gradient of 0, but for rounding.
        assert (results[key] - value).norm() < TOLERANCES["cpu"] * value.norm() + 1e-6, key


def load_fused(family, logits, file):
    data = files_of(FOLDER / "fused.tar.xz")[f"{family}-{logits}/{file}.pt"]
    return torch.load(io.BytesIO(data), weights_only=file != "model")


@pytest.mark.parametrize(("family", "logits"), write_fused.CASES)
@pytest.mark.parametrize("pickled", [True, False])
def test_a_model_with_fused_blocks_and_loss_takes_the_released_step(pickled, family, logits):
    written = files_of(FOLDER / "fused.tar.xz")["transformers"].decode()
    if pickled and major_minor(written) != INSTALLED:
        pytest.skip(f"the pickle is tied to transformers {written}")
    fresh = write_fused.converted(family, logits)
    fresh.load_state_dict(load_fused(family, logits, "state"))
    model = load_fused(family, logits, "model") if pickled else fresh
    assert_near(write_fused.gradients(model), load_fused(family, logits, "next"))
    tokens = write_fused.TOKENS
    assert (model(tokens, labels=tokens).logits is not None) == logits
    assert_same(f8.revert(model).state_dict(), load_fused(family, logits, "state"))


@pytest.mark.parametrize(("archive", "name"), [(key, name) for key in ARCHIVES for name in ARCHIVES[key]])
@pytest.mark.parametrize("pickled", [True, False])
def test_experts_and_frozen_weights_take_the_released_step(pickled, archive, name):
    files = files_of(FOLDER / f"{archive}.tar.xz")

    def stored(file):
        return torch.load(io.BytesIO(files[f"{name}/{file}.pt"]), weights_only=file != "model")

    written = json.loads(files["versions.json"])
    is_other = any(major_minor(metadata.version(p)) != major_minor(v) for p, v in written.items())
    if name != "experts" and (is_other if pickled else name == "mixture" and INSTALLED < (5, 0)):
        pytest.skip(f"the file is tied to {written}")
    model = stored("model") if pickled else ARCHIVES[archive][name]()
    if not pickled:
        model.load_state_dict(stored("state"))
    assert_same(model.state_dict(), stored("state"))
    assert_near(write_frozen_and_experts.step(model), stored("next"))


INDICES, ONES = torch.zeros(4, 1, dtype=torch.int64), torch.ones(4, 1)
# Steps as programs that were exported earlier describe them, with their tensors and their result on ones.
EXPORTED_STEPS = [
    (["linear", [8], False, False, 1.0], [torch.ones(8, 8)], 8),
    (["linear", [8], False, False, 1.0, False, [[8, 0.5]]], [torch.ones(8, 8)] * 3, 40),
    (["expert_linear", 1, 1, False, False, 8, False], [INDICES, torch.ones(1, 8, 8)], 8),
    (
        ["experts", 1, 1, False, False, 8, ACTIVATIONS["relu"], 0],
        [INDICES, ONES, *[torch.ones(1, 8, 8)] * 2],
        64,
    ),
]


@pytest.mark.parametrize(("fields", "own", "wanted"), EXPORTED_STEPS)
def test_the_steps_of_exported_programs_still_run(fields, own, wanted):
    tensors = [torch.ones(4, 8), *own]
    inputs = [(str(tensor.dtype), tensor.dim(), False) for tensor in tensors]
    text = json.dumps(["block", 8, [fields], NO_RECIPE, "torch.float32", inputs, False])
    torch.testing.assert_close(torch.ops.fuse8.chain(tensors, [], text)[0], torch.full((4, 8), float(wanted)))
