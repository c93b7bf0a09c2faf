"""Changes a module's class in place, so that its parameters, hooks and every reference to it stay."""

from torch import nn


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    old = type(module).forward
    module.__class__ = kind
    # Accelerate's hooks and transformers 4 keep the bound method that they found.
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is old:
            vars(module)[name] = kind.forward.__get__(module)
