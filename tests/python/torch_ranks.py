"""One rank of test_distributed.py: `torch_ranks.py BACKEND SIZE RANK FOLDER`."""

import copy
import dataclasses
import datetime
import functools
import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch_support import assert_same, two_blocks, usable

import fuse8.torch as f8
from fuse8 import _core


def reduced_recipe(device):
    return dataclasses.replace(usable("delayed", device), group=dist.group.WORLD)


def batch(step, rank, device):
    generator = torch.Generator().manual_seed(10 * step + rank)
    return ((1 + step + 3 * rank) * torch.randn(20, 32, generator=generator)).to(device)


def whole(state):
    return {key: t.full_tensor() if isinstance(t, DTensor) else t for key, t in state.items()}


def shard(model, parts, device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for part in (*parts, model):
        fully_shard(part, mesh=mesh)
    return model


def compare_with_one_process(model, wrapped, single, loss, device):
    """`single` sees every rank's batch between two updates, so its amaxes are the reduced ones."""
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.05, foreach=False) for m in (model, single)]
    rank, size = dist.get_rank(), dist.get_world_size()
    for step in range(4):
        loss(wrapped, batch(step, rank, device)).backward()
        with f8.reuse_weights():
            for other in range(size):
                loss(single, batch(step, other, device)).backward()
        for parameter in single.parameters():
            parameter.grad /= size
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(whole(model.state_dict()), dict(single.state_dict()), rtol=1e-6, atol=1e-7)


def training(wrapper, name, device):
    single = two_blocks(usable(name, device), device)
    model = f8.convert(
        copy.deepcopy(single), reduced_recipe(device) if name == "delayed" else single[1].recipe
    )
    wrapped = DistributedDataParallel(model) if wrapper == "ddp" else shard(model, list(model), device)
    compare_with_one_process(model, wrapped, single, lambda m, x: m(x).square().mean(), device)


def llama_under_fsdp2(device):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    plain = LlamaForCausalLM(LlamaConfig(vocab_size=60, attn_implementation="eager", **sizes)).to(device)
    plain.model.embed_tokens = None  # It would get no gradient.
    single = f8.convert(copy.deepcopy(plain), usable("delayed", device))
    model = f8.convert(plain, reduced_recipe(device))
    shard(model, model.model.layers, device)

    def loss(m, x):
        return m(inputs_embeds=x[None], use_cache=False).logits.square().mean()

    compare_with_one_process(model, model, single, loss, device)
    with mock.patch.object(_core, "quantize_many", wraps=_core.quantize_many) as joined:
        loss(model, batch(0, 0, device)).backward()
    assert joined.call_count == 8  # q, k and v, then gate and up, in two blocks and two directions.


def one_collective_for_each_step(device):
    model, x = two_blocks(reduced_recipe(device), device), batch(0, dist.get_rank(), device)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        for _ in range(3):
            model(x).sum().backward()
        assert all_reduce.call_count == 3
        with f8.reuse_weights():
            for _ in range(3):
                model(x).sum().backward()
        with torch.no_grad():
            model(x)
        assert all_reduce.call_count == 4


def ranks_run_different_layers(device):
    experts = [f8.Linear(32, 32, recipe=reduced_recipe(device), device=device) for _ in range(3)]
    rank, size = dist.get_rank(), dist.get_world_size()
    experts[rank](torch.full((4, 32), 7.0 * 2**rank, device=device)).sum().backward()
    assert [expert.fp8_scale[0].item() for expert in experts] == [64, 32][:size] + [1] * (3 - size)


def ddp_leaves_local_scales_alone(device):
    layer, rank = f8.Linear(32, 32, recipe=usable("delayed", device), device=device), dist.get_rank()
    layer.register_buffer("broadcast", torch.zeros(1, device=device))
    wrapped = DistributedDataParallel(layer)
    for size in (7.0, 1.0):
        wrapped(torch.full((4, 32), size * 2**rank, device=device)).sum().backward()
    assert layer.fp8_scale[0] == 64 / 2**rank


def distributed_checkpoint(device):
    saved, loaded = (two_blocks(reduced_recipe(device), device) for _ in range(2))
    for model in (saved, loaded):
        shard(model, list(model), device)
    saved(batch(0, dist.get_rank(), device)).sum().backward()
    set_model_state_dict(loaded, get_model_state_dict(saved))
    assert (loaded[1].fp8_scale != 1).all()
    assert_same(whole(loaded.state_dict()), whole(saved.state_dict()))


CASES = {
    **{
        f"{wrapper}_{name}": functools.partial(training, wrapper, name)
        for wrapper in ("ddp", "fsdp2")
        for name in ("current", "delayed", "block")
    },
    **{
        case.__name__: case
        for case in (
            llama_under_fsdp2,
            one_collective_for_each_step,
            ranks_run_different_layers,
            ddp_leaves_local_scales_alone,
            distributed_checkpoint,
        )
    },
}


def main(backend, size, rank, folder):
    torch.set_num_threads(1)
    device = "cuda" if backend == "nccl" else "cpu"
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, int(size), int(rank))
    outcomes = {}
    for name, case in CASES.items():
        torch.manual_seed(0)
        try:
            case(device)
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
    Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
