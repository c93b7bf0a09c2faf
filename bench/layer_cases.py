"""The comparisons of layers.py: their sizes, contenders and targets."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Contender:
    library: str  # BF16 (plain PyTorch), torchao or fuse8.
    recipe: str = ""
    compiled: bool = False
    one_thread: bool = False  # Backward runs on the calling thread, not on autograd's own.

    def __str__(self) -> str:
        name = " ".join(filter(None, (self.library, self.recipe, "compiled" if self.compiled else "eager")))
        return f"{name}, one thread" if self.one_thread else name


BF16 = Contender("BF16")
BF16_COMPILED = Contender("BF16", compiled=True)
TORCHAO = Contender("torchao", "float8", compiled=True)
OWN_NORM = Contender("fuse8")
OWN_EAGER = tuple(Contender("fuse8", recipe) for recipe in ("speculative", "current", "delayed", "block"))
# That of `convert`, and that of the layers.
OWN_DEFAULTS = OWN_EAGER[:2]


@dataclass(frozen=True)
class Target:
    """The fastest of `ours` must do `factor` times as well as `rival`: the rival's figure over its own."""

    ours: tuple[Contender, ...]
    rival: Contender
    factor: float
    figure: str = "ms"


@dataclass(frozen=True)
class Comparison:
    name: str
    model: str  # norm or mlp.
    contenders: tuple[Contender, ...]
    targets: tuple[Target, ...] = ()
    batch: int = 4
    sequence: int = 2048
    hidden: int = 4096
    ffn: int = 14336
    gated: bool = False  # RMSNorm and SwiGLU without biases, otherwise LayerNorm and GELU with them.

    @property
    def tokens(self) -> int:
        return self.batch * self.sequence

    def title(self) -> str:
        if self.model == "norm":
            return f"`LayerNorm` at {self.tokens}×{self.hidden}"
        kind = "RMSNorm and SwiGLU, no biases" if self.gated else "LayerNorm and GELU"
        return f"`LayerNormMLP` at {self.tokens} tokens, {self.hidden} → {self.ffn}, {kind}"

    def tiny(self) -> "Comparison":
        return replace(self, batch=2, sequence=16, hidden=128, ffn=384)


def _both_ways(*contenders: Contender) -> tuple[Contender, ...]:
    """For comparisons that the host's time decides."""
    return *contenders, *(replace(contender, one_thread=True) for contender in contenders)


def _each_default(factor: float) -> tuple[Target, ...]:
    return tuple(Target((contender,), BF16, factor) for contender in OWN_DEFAULTS)


_EAGER = (BF16, *OWN_EAGER)
_WITH_COMPILED = (BF16, BF16_COMPILED, TORCHAO, *OWN_EAGER)
_MLP_TARGETS = (
    Target(OWN_EAGER, BF16_COMPILED, 1.5),
    Target(OWN_EAGER, TORCHAO, 1),
    Target(OWN_EAGER, BF16, 1 / 0.75, "saved_bytes"),
)

COMPARISONS = {
    comparison.name: comparison
    for comparison in (
        Comparison("mlp_gelu", "mlp", _WITH_COMPILED, _MLP_TARGETS, ffn=16384),
        Comparison("mlp_swiglu", "mlp", _WITH_COMPILED, _MLP_TARGETS, gated=True),
        Comparison("mlp_small", "mlp", _EAGER, _each_default(1.3), 2, hidden=2048, ffn=8192),
        # So small that the host's time is the step's.
        Comparison("mlp_host", "mlp", _EAGER, _each_default(1), 1, 256, hidden=512, ffn=2048),
        Comparison("layer_norm", "norm", _both_ways(BF16, OWN_NORM), (Target((OWN_NORM,), BF16, 1.4),)),
    )
}
