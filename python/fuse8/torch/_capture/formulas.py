"""Finds norms, activations and rotations by their values, however they are written.

A candidate is a part of the graph that starts at one tensor, ends in another of the same shape, and shows
nothing in between to the rest. It is made of smooth operations, so agreement on random inputs settles it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fuse8.torch._activations import unfused
from fuse8.torch._capture import nodes
from fuse8.torch._capture.nodes import example, is_barrier, is_float, name_of, shape_of
from fuse8.torch._capture.probe import Probe
from fuse8.torch._library import GATED_ACTIVATIONS, NORMS, PLAIN_ACTIVATIONS

_ELEMENTWISE = nodes.CASTS | nodes.ARITHMETIC


@dataclass
class Region:
    start: Node
    path: list[Node]  # In order, up to the end.
    operands: dict[Node, tuple[int, ...]]  # The other tensors that it reads, with their small shapes.
    probe: Probe

    def __post_init__(self) -> None:
        self.end, self.shape = self.path[-1], (*self.probe.tokens, self.probe.width)
        self._generator = torch.Generator().manual_seed(0)

    def draw(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float64, device="cpu")

    def __call__(self, x: Tensor, *operands: Tensor) -> Any:
        return self.probe.run(self.path, {self.start: x, **dict(zip(self.operands, operands, strict=True))})

    def computes(self, formula: Callable[..., Tensor], scales: tuple[float, ...] = (1.0,)) -> bool:
        self.probe.scalars.clear()
        for scale in scales * math.ceil(256 / math.prod(self.shape)):
            inputs = [self.draw(self.shape) * scale, *map(self.draw, self.operands.values())]
            found = self(*inputs)
            # The two GELUs are 5e-4 apart, and constants are often written with six digits.
            if found is None or not torch.allclose(found, formula(*inputs), rtol=1e-5, atol=2e-5):
                return False
        for scalar in self.probe.scalars:
            guard_scalar(scalar)
        return True


def _grow(probe: Probe, start: Node, allowed: set[str]) -> tuple[list[Node], dict[Node, tuple[int, ...]]]:
    """All that can be computed from `start` and from tensors that broadcast over it."""
    probe.values = {start: torch.ones((*probe.tokens, probe.width), dtype=torch.float64, device="cpu")}
    inside, operands = {start: None}, {}
    waiting = set(start.users)
    while waiting:
        waiting.remove(node := min(waiting))
        name = name_of(node)
        if name not in allowed or is_barrier(node):
            continue
        own = next(arg for arg in node.all_input_nodes if arg in inside)
        for arg in node.all_input_nodes:
            is_new = arg not in probe.values and is_float(arg) and name in nodes.ARITHMETIC | nodes.REDUCTIONS
            if is_new and (shape := probe.shape_beside(arg, own)) is not None:
                operands[arg] = shape
                probe.values[arg] = probe.values[start].new_ones(shape)
        if probe.step(node):
            inside[node] = None
            waiting.update(node.users)
    return list(inside)[1:], operands


def _regions(start: Node, allowed: set[str], needed: set[str]) -> Iterator[Region]:
    """The candidates that have one of the `needed` operations, the longest first."""
    if (
        not is_float(start)
        or 0 in shape_of(start)
        or not any(name_of(user) in allowed for user in start.users)
    ):
        return
    reached = frontier = {start}
    while (
        frontier := {user for node in frontier for user in node.users if name_of(user) in allowed} - reached
    ):
        reached = reached | frontier
    if not any(name_of(node) in needed for node in reached - {start}):
        return
    probe = Probe(start)
    grown, operands = _grow(probe, start, allowed)
    for end in reversed(grown):
        if not is_float(end) or shape_of(end) != shape_of(start):
            continue
        members = {end}
        for node in reversed(grown):
            if any(user in members for user in node.users):
                members.add(node)
        path = [node for node in grown if node in members]
        is_closed = all(user in members for node in path[:-1] for user in node.users)
        if is_closed and any(name_of(node) in needed for node in path):
            read = [arg for node in path for arg in node.all_input_nodes if arg in operands]
            yield Region(start, path, {arg: operands[arg] for arg in read}, probe)


class Norm(NamedTuple):
    region: Region
    kind: str
    eps: float


def find_norm(start: Node) -> Norm | None:
    """Its operands are gamma and beta, as far as it has them."""
    for region, kind in product(_regions(start, _ELEMENTWISE | nodes.REDUCTIONS, nodes.REDUCTIONS), NORMS):
        width = region.probe.width
        if len(region.operands) > (2 if kind == "layer" else 1) or set(region.operands.values()) - {(width,)}:
            continue

        def centered(x: Tensor, kind: str = kind) -> Tensor:
            return x - x.mean(-1, keepdim=True) if kind == "layer" else x

        # So small an input is only divided by the root of epsilon.
        tiny = region.draw(region.shape) * 1e-12
        y = region(tiny, *(tiny.new_full((width,), value) for value in (1, 0)[: len(region.operands)]))
        if y is None:
            continue
        eps = float(f"{(centered(tiny) / y).square().median().item():.7g}")
        eps = 0.0 if eps < 1e-22 else eps

        def formula(
            x: Tensor, gamma: Any = 1, beta: Any = 0, eps: float = eps, centered: Any = centered
        ) -> Any:
            return centered(x) * (centered(x).square().mean(-1, keepdim=True) + eps).rsqrt() * gamma + beta

        if math.isfinite(eps) and region.computes(formula, (1.0, math.sqrt(eps) or 1e-3, 1e3)):
            return Norm(region, kind, eps)
    return None


def find_activations(start: Node) -> Iterator[tuple[Region, str]]:
    """Each with its name. A gated one has the other half as its operand."""
    for region in _regions(start, _ELEMENTWISE | nodes.CURVES, nodes.CURVES):
        if len(region.operands) > 1 or any(shape_of(b) != shape_of(start) for b in region.operands):
            continue
        for name in GATED_ACTIVATIONS if region.operands else PLAIN_ACTIVATIONS:
            if region.computes(lambda *inputs, name=name: unfused(name, *inputs), (2.0, 20.0, 1e4)):
                yield region, name
                break


class Rotation(NamedTuple):
    region: Region
    cos: Node
    sin: Node
    width: int
    interleaved: bool
    angle_per_element: bool


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, width: int, interleaved: bool) -> Tensor:
    index = torch.arange(width, device="cpu")
    pair = index // 2 if interleaved else index % (width // 2)
    partner = index ^ 1 if interleaved else (index + width // 2) % width
    angle = index if cos.shape[-1] == width else pair
    turned = x[..., :width] * cos[..., angle] + (index - partner).sign() * x[..., partner] * sin[..., angle]
    return torch.cat([turned, x[..., width:]], -1)


def find_rotation(start: Node) -> Rotation | None:
    for region in _regions(start, _ELEMENTWISE | nodes.LAYOUTS | nodes.JOINS, nodes.JOINS):
        if len(region.operands) != 2:
            continue
        (first, shape), (second, other) = region.operands.items()
        tables = [example(table) for table in (first, second)]
        if shape != other or tables[0].dtype != tables[1].dtype or any(t.requires_grad for t in tables):
            continue
        leading = zip(reversed(shape_of(first)[:-1]), reversed(shape_of(start)[:-1]), strict=False)
        if len(shape) > len(region.shape) or any(own not in (1, size) for own, size in leading):
            continue
        for width, interleaved, order in product((shape[-1], 2 * shape[-1]), (False, True), (1, -1)):

            def formula(
                x: Tensor, *tables: Tensor, form: Any = (width, interleaved), order: int = order
            ) -> Tensor:
                cos, sin = tables[::order]
                return _rotated(x, cos, sin, *form)

            if width % 2 == 0 and width <= region.probe.width and region.computes(formula):
                cos, sin = (first, second)[::order]
                return Rotation(region, cos, sin, width, interleaved, width == shape[-1])
    return None
