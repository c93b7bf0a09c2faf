"""`monitor`, and the ways to read it."""

import math
import os
from typing import Any, NamedTuple

import torch
from torch import nn

from fuse8.torch._checks import check_choice
from fuse8.torch._convert.report import check_model
from fuse8.torch._experts.module import ExpertsModule
from fuse8.torch._frozen.storage import weights_of
from fuse8.torch._library import E4M3, E5M2
from fuse8.torch._monitor.recorder import ROLES, Group, Recorder, recorders
from fuse8.torch._nn.linear import FP8Module


class _Figures(NamedTuple):
    amax: float
    flushed: float
    clipped: float
    error: float
    redone: float


_Key = tuple[str, str]
# Of a healthy tensor, whose mantissas are spread evenly.
_USUAL_ERROR = {E4M3: 0.0265, E5M2: 0.053}


def _read(steps: list[dict[Group, torch.Tensor]]) -> dict[_Key, _Figures]:
    """By layer and role, over all these steps, in the order of the layers' calls."""
    found: dict[_Key, list[torch.Tensor]] = {}
    for device in {device for step in steps for _, device in step if device.type == "cuda"}:
        torch.cuda.synchronize(device)
    for group in dict.fromkeys(group for step in steps for group in step):
        totals = torch.stack([step[group] for step in steps if group in step]).cpu()
        for place, name in enumerate(group[0]):
            for index, role in enumerate(ROLES if name is not None else ()):
                found.setdefault((str(name), role), []).append(totals[:, place if index else 0, index])
    figures = {}
    for key, parts in found.items():
        rows = torch.cat(parts)
        _, values, flushed, clipped, squares, errors, casts, redone = rows.sum(0).tolist()
        if casts:
            shares = flushed / (values or 1), clipped / (values or 1), math.sqrt(errors / (squares or 1))
            figures[key] = _Figures(rows[:, 0].max().item(), *shares, redone / casts)
    return figures


def _overflows(steps: list[dict[Group, torch.Tensor]]) -> list[_Key]:
    """In the order in which Inf or NaN reached them: by step, then forward, then backward."""
    found: list[_Key] = []
    for step in steps:
        if not all(bool(totals.isfinite().all()) for totals in step.values()):
            keys = [key for key, figures in _read([step]).items() if not math.isfinite(figures.amax)]
            found += [key for key in keys if key[1] != "gradient"] + keys[::-1]
    return list(dict.fromkeys(found))


class Monitor:
    """What `monitor` returns. Reading it waits for the GPU, and works inside the context or after it.

    `last` limits a reading to that many of the latest steps. A step ends with its backward pass.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __enter__(self) -> "Monitor":
        watched = {place for other in recorders for place in other.layers.values()}
        if not watched.isdisjoint(self._recorder.layers.values()):
            raise RuntimeError(
                "monitor: model has layers that another monitor is watching, but they take one"
            )
        recorders.append(self._recorder)
        return self

    def __exit__(self, *_: object) -> None:
        recorders.remove(self._recorder)

    def _figures(self, operation: str, last: int | None) -> list[tuple[_Key, _Figures]]:
        if last is not None and (not isinstance(last, int) or last < 1):
            raise ValueError(f"{operation}: last is {last!r}, but it must be None or an int from 1 up")
        steps = self._recorder.steps[-(last or 0) :]
        figures = _read(steps)
        is_finite = all(math.isfinite(own.amax) for own in figures.values())
        first = [] if is_finite else _overflows(steps)
        order = dict.fromkeys([*first, *sorted(figures, key=lambda key: -self._harm(key, figures[key]))])
        return [(key, figures[key]) for key in order]

    def _harm(self, key: _Key, figures: _Figures) -> float:
        """An outlier flushes the other values but also hides their error, so neither tells alone."""
        recipe = getattr(self._recorder.layers[key[0]][0], "recipe", None)  # It may have been reverted.
        usual = _USUAL_ERROR[recipe.formats[ROLES.index(key[1])].dtype if recipe else E4M3]
        total = figures.flushed + figures.clipped + max(figures.error - usual, 0)
        return total if math.isfinite(total) else math.inf

    def as_dict(self, last: int | None = None) -> dict[str, float]:
        """Keys such as "fp8/model.layers.0.mlp.up_proj/input/flushed", with the worst tensors first."""
        return {
            f"fp8/{name}/{role}/{field}": value
            for (name, role), figures in self._figures("as_dict", last)
            for field, value in figures._asdict().items()
        }

    def table(self, rows: int | None = 20, last: int | None = None) -> str:
        """The worst tensors first; all of them for `rows=None`. `str` gives this too."""
        every = self._figures("table", last)
        width = max([len("Layer"), *(len(name) for (name, _), _ in every[:rows])])
        titles = "".join(f"{field.title():>10}" for field in _Figures._fields)
        lines = [f"{'Layer':{width}}  {'Tensor':8}{titles}"]
        for (name, role), (amax, *shares) in every[:rows]:
            lines.append(
                f"{name:{width}}  {role:8}{amax:10.3g}" + "".join(f"{share:10.2%}" for share in shares)
            )
        steps = len(self._recorder.steps[-(last or 0) :])
        return "\n".join([*lines, f"The worst {len(lines) - 1} of {len(every)} tensors, over {steps} steps."])

    def __str__(self) -> str:
        return self.table()

    def plot(self, path: str | os.PathLike[str] | None = None, field: str = "flushed") -> Any:
        """A matplotlib figure of one field, with layers against steps. It is saved if `path` is given."""
        check_choice("plot", "field", field, _Figures._fields)
        try:
            from fuse8.torch._monitor.chart import draw
        except ModuleNotFoundError as error:
            raise ImportError("plot: it needs matplotlib, which is not installed") from error
        steps = [
            {key: getattr(own, field) for key, own in _read([step]).items()} for step in self._recorder.steps
        ]
        if not steps:
            raise ValueError("plot: no layer has run inside the monitor, but it needs a step")
        figure = draw(list(self._recorder.layers), steps, field)
        if path is not None:
            figure.savefig(path)
        return figure


def monitor(model: nn.Module) -> Monitor:
    """`with monitor(model) as m:` gathers how well each FP8 layer's input, weight and gradient are cast.

    It changes no result and no fusion, but makes a step slower. Then `print(m)`.
    """
    check_model("monitor", model)
    layers: dict[str, tuple[nn.Module, str]] = {}
    for name, module in model.named_modules():
        if isinstance(module, FP8Module):
            layers[name or "(the model)"] = module, "weight"
        elif isinstance(module, ExpertsModule):
            layers |= {f"{name}.{key}".lstrip("."): (module, key) for key in weights_of(module)}
    if not layers:
        raise ValueError(
            f"monitor: model is a {type(model).__name__} with no FP8 layer, but it needs one; convert it"
        )
    return Monitor(Recorder(layers))
