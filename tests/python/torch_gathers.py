"""The cases of torch_ranks.py for `fp8_all_gather` and `store_frozen` under FSDP2."""

import contextlib
import copy
import functools
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch_families import LLAMA, build, loss_of
from torch_parallel import assert_as_near, full, line, mlp, mlp_plan, parallelize, step
from torch_support import RECIPES, chains, error, grouped, usable

import fuse8.torch as f8


def shard(model, parts, mesh, **options):
    for part in (*parts, model):
        fully_shard(part, mesh=mesh, **options)
        # Asked for an average, PyTorch 2.8's gloo gives the sum.
        part.set_force_sum_reduction_for_comms("gloo" in dist.get_backend())
    return model


@contextlib.contextmanager
def bytes_sent():
    """Those of each all-gather."""
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    sizes, gather = [], getattr(dist, name)

    def counted(output_tensor, input_tensor, **options):
        sizes.append(input_tensor.nbytes)
        return gather(output_tensor, input_tensor, **options)

    with mock.patch.object(dist, name, counted):
        yield sizes


def half_the_bytes_and_no_other_collective(device):
    found = []
    for in_fp8 in (False, True):
        layers = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(2))).to(device)
        model = f8.convert(layers, usable("speculative", device), fp8_all_gather=in_fp8)
        shard(
            model,
            [],
            line(device),
            mp_policy=MixedPrecisionPolicy(torch.bfloat16),
            reshard_after_forward=True,
        )
        with bytes_sent() as sizes, mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
            model(torch.randn(8, 256).to(device)).sum().backward()
        found.append(sizes)
    assert len(found[0]) == len(found[1]) == 2 and 0.5 < sum(found[1]) / sum(found[0]) < 0.502


def assert_sent_in_fp8(model):
    """At most a little more than a byte for each weight, where FP32 has four."""
    with bytes_sent() as sizes:
        model.reshard()
        model.unshard()
        model.reshard()
    assert 0 < sum(sizes) * dist.get_world_size() < 2 * sum(weight.numel() for weight in model.parameters())


def as_on_one_device(family, name, device):
    """No layer's rows can be shared evenly, and the head is the embedding."""
    sizes = {
        "hidden_size": 66,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 22,
        "intermediate_size": 131,
    }
    plain = build(family, device, tie_word_embeddings=True, attn_implementation="eager", **sizes)
    recipe = (usable if family == "Llama" else grouped)(name, device)
    single, model = (
        f8.convert(copy.deepcopy(plain), recipe, lambda n, _: not n.endswith(".gate"), fp8_all_gather=True)
        for _ in range(2)
    )
    shard(model, model.model.layers, line(device))
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.01) for m in (model, single)]
    for _ in range(2):
        for m, optimizer in zip((model, single), optimizers, strict=True):
            optimizer.zero_grad()
            loss_of(family, m, use_cache=False).backward()
        for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
            assert error(full(ours.grad), theirs.grad) < 0.05
            theirs.grad = full(ours.grad)
        for optimizer in optimizers:
            optimizer.step()
    state = f8.plain_state_dict(model.state_dict())
    assert all(type(value.to_local()) is torch.Tensor for value in state.values())
    plain.load_state_dict({key: full(value) for key, value in state.items()})
    torch.testing.assert_close(list(plain.parameters()), list(single.parameters()))
    assert_sent_in_fp8(model.model.layers[0])
    with f8.monitor(model) as m:
        assert chains(lambda: loss_of(family, model, use_cache=False).backward())[:2] == LLAMA[:2]
    assert m.as_dict()["fp8/model.layers.1.self_attn.k_proj/gradient/amax"] > 0
    model.unshard()
    assert torch.equal(model.lm_head.weight, plain.lm_head.weight)


def uneven(device):
    """On four ranks, the last has no row of the second weight."""
    return nn.Sequential(nn.Linear(200, 301, device=device), nn.Linear(301, 3, device=device))


def whichever_way_the_weights_come(device):
    plain, x, recipe = uneven("cpu").to(device), torch.randn(8, 200).to(device), usable("block", device)
    wanted = f8.convert(copy.deepcopy(plain), recipe)(x)
    source = shard(copy.deepcopy(plain), [], line(device))
    for assign, options in [
        (False, {}),
        (True, {}),
        (False, {"offload_policy": CPUOffloadPolicy(device == "cuda")}),
    ]:
        model = shard(f8.convert(uneven("meta"), recipe, fp8_all_gather=True), [], line(device), **options)
        if not assign:
            model.to_empty(device="cpu" if options else device)
        model.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
        assert error(model(x), wanted) < 1e-3
        assert_sent_in_fp8(model)


def an_overflow_shows(device):
    model = f8.convert(uneven(device), usable("speculative", device), fp8_all_gather=True)
    model[0].weight.data[300, 0] = torch.inf
    assert not shard(model, [], line(device))(torch.ones(2, 200, device=device)).isfinite().any()


def on_a_mesh_of_two_dimensions(parallel, device):
    mesh = init_device_mesh(device, (2, dist.get_world_size() // 2), mesh_dim_names=("first", "second"))
    plain, x = mlp(device), torch.randn(3, 24, 64).to(device)
    single, model = (
        f8.convert(copy.deepcopy(plain), usable("speculative", device), fp8_all_gather=True) for _ in range(2)
    )
    if parallel:
        parallelize(model, mesh["second"], mlp_plan(True))
    shard(model, [], mesh["first"] if parallel else mesh, reshard_after_forward=True)
    assert_as_near(step(model, x), step(single, x), step(plain, x))
    assert hasattr(model[1].weight._local_tensor, "fsdp_pre_all_gather") == (parallel or mesh.size(1) > 1)


def convert_comes_before_sharding(device):
    with pytest.raises(ValueError, match="convert: model is sharded by FSDP2"):
        f8.convert(shard(uneven(device), [], line(device)), fp8_all_gather=True)
    with pytest.raises(ValueError, match="revert: model is sharded by FSDP2"):
        f8.revert(shard(f8.convert(uneven(device), fp8_all_gather=True), [], line(device)))


def lora_on_stored_weights(wrapper, device):
    from test_adapters import with_lora

    plain = with_lora(build("Llama", device, attn_implementation="eager")).get_base_model().bfloat16()
    single, model = (
        f8.convert(copy.deepcopy(plain), usable("block", device), store_frozen=True) for _ in range(2)
    )
    if wrapper == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model, init_sync=False)  # gloo cannot broadcast FP8.
    else:
        policy = MixedPrecisionPolicy(torch.bfloat16 if wrapper == "mixed" else None)
        wrapped = shard(
            model.float() if wrapper == "mixed" else model, model.model.layers, line(device), mp_policy=policy
        )
    for m in (wrapped, single):
        loss_of("Llama", m, use_cache=False).backward()
    pairs = zip(model.parameters(), single.parameters(), strict=True)
    assert max(error(full(ours.grad), theirs.grad) for ours, theirs in pairs if theirs.requires_grad) < 0.15
    if wrapper != "ddp":
        assert_sent_in_fp8(model.model.layers[0])
        with pytest.raises(ValueError, match="as for merging an adapter, but it is sharded"):
            model.model.layers[0].mlp.up_proj.merge()


def lora_on_stored_experts(device):
    from test_frozen_experts import with_lora

    plain = with_lora(build("Mixtral", device, attn_implementation="eager")).get_base_model()
    single, model = (
        f8.convert(copy.deepcopy(plain), grouped("block", device), store_frozen=True) for _ in range(2)
    )
    shard(model, model.model.layers, line(device), mp_policy=MixedPrecisionPolicy(torch.float32))
    for m in (model, single):
        loss_of("Mixtral", m, use_cache=False).backward()
    pairs = zip(model.parameters(), single.parameters(), strict=True)
    assert max(error(full(ours.grad), theirs.grad) for ours, theirs in pairs if theirs.requires_grad) < 0.01
    assert model.model.layers[0].mlp.experts.get_base_layer().down_proj.dtype == torch.float8_e4m3fn


def a_plain_checkpoint_into_stored_shards(device):
    plain, x = uneven(device).requires_grad_(False), torch.randn(8, 200).to(device)
    wanted, model = (
        f8.convert(m.requires_grad_(False), usable("block", device), store_frozen=True)
        for m in (copy.deepcopy(plain), uneven(device))
    )
    shard(model, [], line(device))
    set_model_state_dict(model, plain.state_dict(), options=StateDictOptions(full_state_dict=True))
    assert torch.equal(model(x), wanted(x))


CASES = {
    **{f"gathered-{name}": functools.partial(as_on_one_device, "Llama", name) for name in RECIPES},
    "gathered-replicas": functools.partial(on_a_mesh_of_two_dimensions, False),
    "gathered-tensor_parallel": functools.partial(on_a_mesh_of_two_dimensions, True),
    **{
        f"stored-{name}": functools.partial(lora_on_stored_weights, name)
        for name in ("ddp", "fsdp2", "mixed")
    },
    **{
        case.__name__: case
        for case in (
            half_the_bytes_and_no_other_collective,
            whichever_way_the_weights_come,
            an_overflow_shows,
            a_plain_checkpoint_into_stored_shards,
            convert_comes_before_sharding,
        )
    },
}
if find_spec("transformers.integrations.moe"):  # Before it, experts were not stacked.
    CASES["gathered-experts"] = functools.partial(as_on_one_device, "Mixtral", "speculative")
    CASES["stored-experts"] = lora_on_stored_experts
