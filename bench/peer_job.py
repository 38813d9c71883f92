"""What a peer is asked to do, and what a run of any trainer is compared by."""

import statistics
from dataclasses import dataclass, field


@dataclass
class PeerJob:
    peer: str
    model: str  # a folder of fp32 weights
    rows: str  # JSON Lines of the model's arguments, taken in order
    steps: int
    lora: bool = False
    micro_batches: int = 1
    keeps_heap: bool = False  # glibc's malloc returns no memory to the system
    # FSDP2 keeps the weights gathered and the gradients whole for a step, and computes only labelled tokens' logits.
    tuned: bool = False
    saves: bool = False  # after each step
    disk: str | None = None  # a folder for DeepSpeed's weights and optimizer state
    experts: str | None = None  # transformers' experts_implementation. LoRA then adapts the experts too.


@dataclass
class Figures:
    first_step_began: float  # in seconds since the launch, once the launcher has it
    step_seconds: list[float] = field(default_factory=list)
    save_seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def step(self) -> float:
        """The first step is left out, as it warms the caches."""
        return statistics.median(self.step_seconds[1:])

    @property
    def spread(self) -> str:
        return f"{self.step:.2f} s ({min(self.step_seconds[1:]):.2f} to {max(self.step_seconds[1:]):.2f})"
