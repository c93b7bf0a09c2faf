"""What a linear layer holds beside its parameters."""

from typing import Any

from fuse8.torch._recipes import DelayedScaling, Recipe, to_text
from fuse8.torch._state.history import History


class LayerState:
    """It is no buffer, so `.to(dtype)` and DDP's broadcast leave it alone."""

    def __init__(self, recipe: Recipe, history: History | None = None) -> None:
        self.recipe, self.recipe_text = recipe, to_text(recipe)
        self.history = History(recipe) if history is None and isinstance(recipe, DelayedScaling) else history

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerState, (self.recipe, self.history)
