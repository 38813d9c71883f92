"""Prints the seconds that a peer's AdamW takes to clip, update and cast some weights."""

import sys

import torch

from bench.ceilings import median_seconds


def main(peer: str, count: int) -> None:
    weights = torch.nn.Parameter(torch.randn(count))
    weights.grad = torch.randn(count)
    half = torch.empty(count, dtype=torch.bfloat16)
    if peer.startswith("DeepSpeed"):
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        optimizer = DeepSpeedCPUAdam([weights], 1e-4, weight_decay=0.01)
    else:
        optimizer = torch.optim.AdamW([weights], 1e-4, fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_([weights], 1.0)
        optimizer.step()
        half.copy_(weights.detach())

    print(median_seconds(step, 2))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
