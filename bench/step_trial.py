"""Builds one contender's model, and measures its training step."""

import gc
import math
import statistics
import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_layers import GradientCheckpointingLayer

import kernel_times
from host import BaseHost, compile_options, convert_with_torchao
from step_cases import HOST_TOKENS, Contender, Model

ROUND_SECONDS = 0.2


def configure(model: Model) -> PretrainedConfig:
    extra: dict[str, Any] = {}
    if model.family != "gpt_neox":
        extra |= {"num_key_value_heads": model.kv_heads, "head_dim": model.head_size}
    if model.window:
        # A shallow model still gets a layer of each kind.
        extra |= {"sliding_window": model.window, "sliding_window_pattern": min(model.layers, 6)}
    return AutoConfig.for_model(
        model.family,
        hidden_size=model.hidden,
        intermediate_size=model.ffn,
        num_hidden_layers=model.layers,
        num_attention_heads=model.heads,
        vocab_size=model.vocabulary,
        tie_word_embeddings=model.tied,
        max_position_embeddings=model.sequence,
        use_cache=False,
        bos_token_id=None,
        eos_token_id=None,
        **extra,
    )


def build(model: Model, contender: Contender, device: str) -> nn.Module:
    # The same weights for all: the power that a GEMM draws, and so its speed, depends on the data.
    torch.manual_seed(0)
    with torch.device(device):
        config = configure(model)
        network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    layers = [module for module in network.modules() if isinstance(module, GradientCheckpointingLayer)]
    if contender.library == "fuse8":
        import fuse8.torch as f8

        f8.convert(network, **contender.options)
    for layer in layers:
        if contender.library == "torchao":
            convert_with_torchao(layer, device)
        if contender.compiled:
            layer.compile(**compile_options(device))
    return network.train()


def draw_tokens(model: Model, device: str) -> Tensor:
    torch.manual_seed(1)
    return torch.randint(model.vocabulary, (model.batch, model.sequence), device=device)


def compile_loss(model: Model, device: str) -> None:
    """Runs the compiled loss at the model's shape, without the memory of its embedding and head."""
    labels = draw_tokens(model, device)
    logits = torch.randn(*labels.shape, model.vocabulary, dtype=torch.bfloat16, device=device)
    loss = torch.compile(ForCausalLMLoss, **compile_options(device))
    loss(logits.requires_grad_(), labels, model.vocabulary).backward()


class Trial:
    def __init__(self, model: Model, contender: Contender, device: str, eager_loss: bool = False) -> None:
        self.case = model, contender
        self._on_gpu = device == "cuda"
        self._leftover = torch.cuda.memory_allocated() if self._on_gpu else 0
        self._network = build(model, contender, device)
        if contender.compiles_loss and not eager_loss:
            self._network.loss_function = torch.compile(ForCausalLMLoss, **compile_options(device))
        self._parameters = list(self._network.parameters())
        self._tokens = draw_tokens(model, device)
        self._step()  # Compiles, fills the allocator's cache, and gives fuse8 its guesses of the scales.

    def measure(self, rounds: int) -> dict[str, Any]:
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        steps = math.ceil(1e3 * ROUND_SECONDS / self._time(1))
        rounds_ms = [self._time(steps) for _ in range(rounds)]
        row: dict[str, Any] = {"ms": statistics.median(rounds_ms), "rounds_ms": rounds_ms}
        if self._on_gpu:
            row["peak_bytes"] = torch.cuda.max_memory_allocated() - self._leftover
            row["leftover_gib"] = self._leftover // 2**28 / 4  # Less is the libraries' workspaces.

        norms = [torch.linalg.vector_norm(weight.grad, dtype=torch.float32) for weight in self._parameters]
        row |= {"loss": self._loss.item(), "gradient_norm": torch.stack(norms).norm().item()}
        if not math.isfinite(row["loss"] + row["gradient_norm"]):
            raise ArithmeticError("the loss or a gradient is not finite")
        return row

    def host_ms(self) -> float:
        """The time to enqueue a short step. A full one fills the queue, and launches then wait."""
        tokens, self._tokens = self._tokens, self._tokens[:1, :HOST_TOKENS]
        times = [self._time(1, wait=False) for _ in range(4)]
        self._tokens = tokens
        return statistics.median(times[1:])

    def profile(self) -> list[dict[str, Any]]:
        """The kernels of one step. On the CPU, its outermost operators."""
        activities = torch.profiler.ProfilerActivity
        activity = activities.CUDA if self._on_gpu else activities.CPU
        self._time(1)  # After a short step, fuse8 would guess its scales wrong.
        with torch.profiler.profile(activities=[activity]) as profiler:
            self._time(1)
        # The raw events, since `key_averages` takes longer than the steps do.
        return kernel_times.summarize(
            (event.start_ns(), event.end_ns(), event.name())
            for event in profiler.profiler.kineto_results.events()
            if event.device_type().name == activity.name and not event.is_user_annotation()
        )

    def _step(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        loss = self._network(input_ids=self._tokens, labels=self._tokens).loss
        loss.backward()
        self._loss = loss.detach()

    def _time(self, steps: int, wait: bool = True) -> float:
        """Wall milliseconds per step."""
        self._wait()
        start = time.perf_counter()
        for _ in range(steps):
            self._step()
        if wait:
            self._wait()
        return 1e3 * (time.perf_counter() - start) / steps

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()


class Host(BaseHost):
    """What a worker process of steps.py does."""

    _trial: Trial

    def __init__(self, device: str, tuning_lock: Path | None) -> None:
        super().__init__(device, tuning_lock)
        warnings.filterwarnings("ignore", ".*Profiler clears events")

    def warm(self, model: Model, contender: Contender) -> None:
        """Loads and compiles. Two layers and a small head do for that, and let all workers share the card."""
        try:
            small = replace(model, layers=min(model.layers, 2), vocabulary=256)
            Trial(small, contender, self._device, eager_loss=True)
            self.unload()
            self.release()
            if contender.compiles_loss:
                compile_loss(model, self._device)
        except RuntimeError as error:
            # That is left to `measure`, which has the card to itself. Inductor wraps the error's type.
            if "out of memory" not in str(error):
                raise
        self.unload()
        gc.freeze()  # A full collection over PyTorch's and transformers' objects takes as long as a step.

    def measure(self, model: Model, contender: Contender, rounds: int) -> dict[str, Any]:
        graphs = counters["stats"]["unique_graphs"]
        row = self._load(model, contender).measure(rounds)
        if contender.compiled:
            row["recompiles"] = counters["stats"]["unique_graphs"] - graphs
            row["graph_breaks"] = sum(counters["graph_break"].values())
        else:  # A compiled model would compile again for the short step.
            row["host_ms"] = self._trial.host_ms()
        return row

    def profile(self, model: Model, contender: Contender) -> list[dict[str, Any]]:
        return self._load(model, contender).profile()

    def _load(self, model: Model, contender: Contender) -> Trial:
        if not hasattr(self, "_trial") or self._trial.case != (model, contender):
            self.unload()
            self.release()
            self._trial = Trial(model, contender, self._device)
        return self._trial
