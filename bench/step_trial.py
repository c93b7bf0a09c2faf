"""Builds one contender's model, and measures its training step."""

import gc
import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_layers import GradientCheckpointingLayer

from bench.contenders import Contender
from bench.pool import Job, Setup
from bench.results import Cell
from bench.steps import Model
from bench.trial import TrainingTrial, compile_options, convert_with_torchao, empty_cache

HOST_TOKENS = 256
UNUSED = {"use_cache": False, "bos_token_id": None, "eos_token_id": None}


def build(model: Model, contender: Contender, device: str) -> nn.Module:
    # The same weights for all: the power that a GEMM draws, and so its speed, depends on the data.
    torch.manual_seed(0)
    with torch.device(device):
        config = AutoConfig.for_model(**model.config, max_position_embeddings=model.sequence, **UNUSED)
        network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    layers = [module for module in network.modules() if isinstance(module, GradientCheckpointingLayer)]
    if model.lora_rank:
        import peft

        # In BF16, since PEFT's usual FP32 adapters would slow the peers most.
        lora = peft.LoraConfig(r=model.lora_rank, target_modules="all-linear", init_lora_weights=False)
        network = peft.get_peft_model(network, lora, autocast_adapter_dtype=False).get_base_model()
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
    return torch.randint(model.config["vocab_size"], (model.batch, model.sequence), device=device)


def compiles_loss(contender: Contender) -> bool:
    """A converted model has fuse8's own."""
    return contender.compiled and contender.library != "fuse8"


class StepTrial(TrainingTrial):
    def __init__(self, job: Job, setup: Setup, eager_loss: bool = False) -> None:
        super().__init__(job, setup)
        self._graphs = counters["stats"]["unique_graphs"]
        self._network = build(job.case, job.contender, setup.device)
        if compiles_loss(job.contender) and not eager_loss:
            self._network.loss_function = torch.compile(ForCausalLMLoss, **compile_options(setup.device))
        self.leaves = [weight for weight in self._network.parameters() if weight.requires_grad]
        self._tokens = draw_tokens(job.case, setup.device)
        self.step()  # Compiles, fills the allocator's cache, and gives fuse8 its guesses of the scales.

    @classmethod
    def warm(cls, job: Job, setup: Setup) -> None:
        """Two layers and a small head do for compiling, and let all workers share the card."""
        model, device, vocabulary = job.case, setup.device, job.case.config["vocab_size"]
        layers = min(model.config["num_hidden_layers"], 1 if model.has_experts else 2)
        small = model.with_layers(layers).resized(vocab_size=256)
        try:
            cls(replace(job, case=small), setup, eager_loss=True)
            gc.collect()
            empty_cache()
            if compiles_loss(job.contender):  # At the model's shape, without its embedding and head.
                labels = draw_tokens(model, device)
                logits = torch.randn(*labels.shape, vocabulary, dtype=torch.bfloat16, device=device)
                loss = torch.compile(ForCausalLMLoss, **compile_options(device))
                loss(logits.requires_grad_(), labels, vocabulary).backward()
        except RuntimeError as error:
            # That is left to `measure`, which has the card to itself. Inductor wraps the error's type.
            if "out of memory" not in str(error):
                raise

    def forward_and_backward(self) -> None:
        loss = self._network(input_ids=self._tokens, labels=self._tokens).loss
        loss.backward()
        self._loss = loss.detach()

    def measure(self) -> Cell:
        figures = super().measure() | {"loss": self._loss.item()}
        if not math.isfinite(figures["loss"]):
            raise ArithmeticError("the loss is not finite")
        if self.job.contender.compiled:  # It would compile again for the short step.
            recompiles = counters["stats"]["unique_graphs"] - self._graphs
            return figures | {"recompiles": recompiles, "graph_breaks": sum(counters["graph_break"].values())}
        tokens, self._tokens = self._tokens, self._tokens[:1, :HOST_TOKENS]
        figures["host_us"] = self.host_us()
        self._tokens = tokens
        return figures
