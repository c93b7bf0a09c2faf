"""Draws sequences of what users do to a model, and holds each result near a freshly converted model's.

It runs FUSE8_TEST_DRAWS draws, from index FUSE8_TEST_FIRST of seed FUSE8_TEST_SEED. It stops at the first
that fails, and prints the sequence and the command that repeats it.
"""

import contextlib
import copy
import io
import os
import random

import torch
from torch_cases import KINDS, LAYERS, Subject, assert_as_near, matrices, recomputed, run_in_order
from torch_support import RECIPES, assert_same, step, usable

import fuse8.torch as f8

USUAL_DRAWS, ACTIONS_IN_A_DRAW = 40, 14
# Those that remember scales have the most to get wrong.
RECIPE_NAMES = [*RECIPES, "delayed", "delayed", "delayed", "speculative"]
HOOKS = ["register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"]


def do_nothing(*arguments):
    """A hook that can be pickled."""


class User:
    """Each action draws its own details, and notes them in `log` before it can fail."""

    def __init__(self, dice, device, log):
        self.dice, self.log = dice, log
        kind, name = self.choose(KINDS), self.choose(RECIPE_NAMES)
        self.subject = Subject(kind, usable(name, device), device)
        self.model, self.hooks = self.subject.fresh(), []
        self.norms = {name: weight.detach().norm() for name, weight in matrices(self.model).items()}
        self.size = self.grad_size = 1.0
        self.saved = [copy.deepcopy(self.model.state_dict())]

    def choose(self, options):
        choice = self.dice.choice(list(options))
        self.log[-1] += f" {choice!r}"
        return choice

    def batches(self, count):
        sizes = [self.dice.uniform(0.5, 2) for _ in range(count)]
        return [(self.subject.batch(k * self.size), self.subject.batch(k * self.grad_size)) for k in sizes]

    def add_a_hook(self):
        parts = [name for name, module in self.model.named_modules() if hasattr(module, "weight")]
        name = self.choose(parts)
        # An embedding's input has no gradient for a backward hook to see.
        ways = HOOKS[:2] if isinstance(self.model.get_submodule(name), torch.nn.Embedding) else HOOKS
        self.hooks.append(getattr(self.model.get_submodule(name), self.choose(ways))(do_nothing))

    def hook_every_linear_layer(self):
        for name in self.norms:
            self.hooks.append(self.model.get_submodule(name).register_forward_hook(do_nothing))

    def remove_the_hooks(self):
        while self.hooks:
            self.hooks.pop().remove()

    def freeze_or_thaw(self):
        name = self.choose(["", *self.norms])
        self.model.get_submodule(name).requires_grad_(self.choose([False, True]))

    def go_on_with_a_copy(self):
        # The hooks' handles are copied along, so that they still work.
        self.model, self.hooks = copy.deepcopy((self.model, self.hooks))

    def save_and_load_the_whole_model(self):
        file = io.BytesIO()
        torch.save((self.model, self.hooks), file)
        file.seek(0)
        self.model, self.hooks = torch.load(file, weights_only=False)

    def save(self):
        self.saved.append(copy.deepcopy(self.model.state_dict()))

    def load(self):
        state, way = self.saved[self.choose(range(len(self.saved)))], self.choose(["all", "plain", "shards"])
        if way == "shards":
            for key in self.dice.sample(list(state), len(state)):
                self.model.load_state_dict({key: state[key]}, strict=False)
        else:
            self.model.load_state_dict(state if way == "all" else f8.plain_state_dict(state))
        assert_same(f8.plain_state_dict(self.model.state_dict()), f8.plain_state_dict(state))

    def convert_again(self):
        if self.choose(["as it is", "reverted"]) == "reverted":
            f8.revert(self.model)
        self.subject = self.subject._replace(recipe=usable(self.choose(RECIPE_NAMES), self.subject.device))
        f8.convert(self.model, self.subject.recipe, filter=lambda name, module: True)

    def change_a_weight(self):
        # Weights that share a scale, as q, k and v do, cannot be far apart even in a fresh model.
        smallest = 2**-16 if self.subject.kind in LAYERS else 2**-5
        name, size = self.choose(self.norms), self.choose([smallest, 0.25, 1, 3])
        weight = matrices(self.model)[name]
        # From its first size, since attention with ever larger weights is chaotic in any precision.
        values = torch.randn(weight.shape).to(weight.device)
        values *= size * self.norms[name] / values.norm()
        if self.choose(["in place", "new data"]) == "in place":
            weight.data.copy_(values)
        else:
            weight.data = values

    def change_the_data(self):
        self.size, self.grad_size = self.choose([0.1, 1, 10]), self.choose([2**-30, 1, 1000])

    def overflow(self):
        ((x, dy),) = self.batches(1)
        dy[0, 0, 0] = float("inf")
        assert not step(self.model, x, dy)["dx"].isfinite().all()

    def abandon_a_pass(self):
        self.model(self.subject.batch(100).requires_grad_())

    def evaluate(self):
        ((x, _),) = self.batches(1)
        mode = getattr(torch, self.choose(["no_grad", "inference_mode"]))
        self.subject.assert_near(self.model, mode()(lambda model: model(x)))

    def train_in_high_precision(self):
        ((x, dy),) = self.batches(1)
        with f8.disabled():
            results = step(self.model, x, dy)
        exact = step(self.subject.plain(self.model), x, dy)
        assert_as_near(results, exact, exact)

    def train(self):
        order = self.choose(["F0 B0", "F0 B0", "F0 B0 F1 B1", "F0 F1 B0 B1", "F0 F1 B1 F2 B0 B2"])
        way = self.choose(["kept", "kept", "recomputed", "reentrant"])
        reusing = self.choose(["casting anew", "reusing weights"]) == "reusing weights"
        batches = self.batches(order.count("F"))
        call = None if way == "kept" else recomputed(self.model, way == "reentrant")
        with f8.reuse_weights() if reusing else contextlib.nullcontext():
            results = run_in_order(self.model, order, batches, call)
        # With no update between its passes, the fresh model has no scale to remember.
        with f8.reuse_weights():
            fresh = run_in_order(self.subject.fresh(self.model), order, batches)
        assert_as_near(results, fresh, run_in_order(self.subject.plain(self.model), order, batches))


ACTIONS = [
    *[User.train] * 5,
    *[User.change_a_weight] * 3,
    *[User.evaluate, User.change_the_data] * 2,
    User.add_a_hook,
    User.hook_every_linear_layer,
    User.remove_the_hooks,
    User.freeze_or_thaw,
    User.go_on_with_a_copy,
    User.save_and_load_the_whole_model,
    User.save,
    User.load,
    User.convert_again,
    User.overflow,
    User.abandon_a_pass,
    User.train_in_high_precision,
]


def run_draw(dice, device, log):
    torch.manual_seed(dice.getrandbits(32))
    user = User(dice, device, log)
    for action in (*dice.choices(ACTIONS, k=ACTIONS_IN_A_DRAW), User.train):
        log.append(action.__name__)
        action(user)


def test_sequences(device, request):
    usual = {"SEED": 8, "FIRST": 0, "DRAWS": USUAL_DRAWS}
    seed, first, count = (int(os.environ.get(f"FUSE8_TEST_{name}") or usual[name]) for name in usual)
    assert count > 0, "FUSE8_TEST_DRAWS leaves nothing to check"
    for index in range(first, first + count):
        log = ["start"]
        try:
            run_draw(random.Random(f"{seed} {index}"), device, log)
        except Exception as failure:
            settings = f"FUSE8_TEST_SEED={seed} FUSE8_TEST_FIRST={index} FUSE8_TEST_DRAWS=1"
            command = f"{settings} python -m pytest '{request.node.nodeid}'"
            raise AssertionError("\n".join([str(failure), *log, f"To repeat it: {command}"])) from failure
