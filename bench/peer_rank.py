"""One rank of a full fine-tune on the CPU, in fp32, sharded by FSDP2 or by DeepSpeed's ZeRO-3."""

import json
import shutil
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint
import torch.distributed.fsdp
import transformers
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_state_dict


class Fsdp2:
    def __init__(self, model: torch.nn.Module) -> None:
        mesh = distributed.init_device_mesh("cpu", (distributed.get_world_size(),))
        for part in (*model.model.layers, model):
            distributed.fsdp.fully_shard(part, mesh=mesh)
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters())

    def learn(self, ids: torch.Tensor) -> None:
        self.optimizer.zero_grad()
        self.model(ids, labels=ids).loss.backward()
        self.optimizer.step()

    def save(self, folder: Path) -> None:
        state = dict(zip(("weights", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))
        distributed.checkpoint.save(state, checkpoint_id=folder)


class DeepSpeed:
    def __init__(self, model: torch.nn.Module) -> None:
        import deepspeed

        settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
        optimizer = torch.optim.AdamW(model.parameters())
        self.engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]

    def learn(self, ids: torch.Tensor) -> None:
        self.engine.backward(self.engine(ids, labels=ids).loss)
        self.engine.step()

    def save(self, folder: Path) -> None:
        self.engine.save_checkpoint(str(folder))


def main(name: str, model_name: str, folder: Path) -> None:
    distributed.init_process_group("gloo")
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32, use_cache=False).train()
    peer = Fsdp2(model) if name == "FSDP2" else DeepSpeed(model)
    times = []
    for _ in range(3):
        peer.learn(torch.randint(32000, (1, 512)))
        distributed.barrier()
        began = time.perf_counter()
        peer.save(folder / "checkpoint")
        distributed.barrier()
        times.append(time.perf_counter() - began)
        if distributed.get_rank() == 0:
            shutil.rmtree(folder / "checkpoint")
            (folder / "figures.json").write_text(json.dumps({"save_seconds": statistics.median(times)}))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
