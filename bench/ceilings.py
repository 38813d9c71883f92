"""What the machine can do at all, and Ballast's optimizer beside that."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from bench.peers import python_with_deepspeed
from bench.runs import BUILD, Bench, execute, on_two_cores

PRODUCTS = ((2048, 2048, 2048), (1024, 1536, 576))
WEIGHTS = 100_000_000
# The norm reads the gradient. The update reads it again, reads and writes three arrays, and writes the bf16 copy.
BYTES_FOR_EACH_WEIGHT = 4 + 4 + 3 * 8 + 2


def median_seconds(work: Callable[[], object], for_seconds: float = 0.7) -> float:
    work()
    times: list[float] = []
    while sum(times) < for_seconds or len(times) < 3:
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def torch_rate(shape: tuple[int, int, int]) -> float:
    torch.set_num_threads(1)
    rows, columns, depth = shape
    a, b, c = torch.randn(rows, depth), torch.randn(depth, columns), torch.empty(rows, columns)
    return 2 * rows * columns * depth / median_seconds(lambda: torch.mm(a, b, out=c))


def own_rate(shape: tuple[int, int, int]) -> float:
    return 2 * shape[0] * shape[1] * shape[2] / float(execute(BUILD / "bench/time_kernel", "matmul", *shape))


def matmul_rates() -> list[float]:
    """FLOP/s of one core while two are busy, for PyTorch's product and Ballast's, on large matrices."""
    with ThreadPoolExecutor(2) as cores:
        return [statistics.mean(cores.map(rate, [shape] * 2)) for rate in (torch_rate, own_rate) for shape in PRODUCTS]


def memory_bandwidth() -> float:
    """Bytes a second, read and written by two threads: the best of four streaming loops."""
    torch.set_num_threads(2)
    a, b, c = (torch.ones(WEIGHTS) for _ in range(3))
    loops = ((8, lambda: a.copy_(b)), (8, lambda: a.mul_(1.0)), (12, lambda: a.add_(b)), (16, lambda: a.addcmul_(b, c)))
    return max(size * WEIGHTS / median_seconds(loop) for size, loop in loops)


def adamw(bench: Bench) -> None:
    """the host's AdamW on 100M weights and 2 threads, with clipping and a bf16 copy"""
    python = python_with_deepspeed()
    threads = [*on_two_cores(), "OMP_NUM_THREADS=2"]
    rounds = [
        (memory_bandwidth(), float(execute(*threads, BUILD / "bench/time_kernel", "adamw", WEIGHTS))) for _ in range(3)
    ]
    bandwidth, seconds = map(statistics.median, zip(*rounds, strict=True))
    shares = [BYTES_FOR_EACH_WEIGHT * WEIGHTS / own / rate for rate, own in rounds]
    line = f"Ballast: {seconds:.3f} s, at {statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
    bench.report(f"{line} of {bandwidth / 1e9:.1f} GB/s; the target is 90%", statistics.median(shares) >= 0.9)
    for peer in ("torch's fused AdamW", "DeepSpeed's CPUAdam"):
        theirs = float(execute(*threads, python, "-m", "bench.peer_adamw", peer, WEIGHTS).split()[-1])
        bench.report(f"{peer}: {theirs:.3f} s, or {theirs / seconds:.2f} times as long", theirs > seconds)
