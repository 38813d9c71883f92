"""One rank of a fine-tune on the CPU, in fp32, sharded by FSDP2 or by DeepSpeed's ZeRO-3. peers.py starts it."""

import json
import resource
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint
import torch.distributed.fsdp
import transformers
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_state_dict

from bench.peer_job import Figures, PeerJob

Row = dict[str, torch.Tensor]


def load(job: PeerJob) -> torch.nn.Module:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job.model, dtype=torch.float32, use_cache=False, experts_implementation=job.experts
    )
    if job.lora:
        import peft

        on_experts = {
            "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
            "target_parameters": ["gate_up_proj", "down_proj"],
        }
        targets = on_experts if job.experts else {"target_modules": "all-linear"}
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, **targets))
    return model.train()


def optimizer_for(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-4, fused=True)


class Fsdp2:
    def __init__(self, job: PeerJob) -> None:
        self.model, self.tuned = load(job), job.tuned
        mesh = distributed.init_device_mesh("cpu", (distributed.get_world_size(),))
        blocks = [part for part in self.model.modules() if isinstance(part, transformers.GradientCheckpointingLayer)]
        for block in blocks:
            distributed.fsdp.fully_shard(block, mesh=mesh, reshard_after_forward=not job.tuned)
        distributed.fsdp.fully_shard(self.model, mesh=mesh)
        self.optimizer = optimizer_for(self.model)

    def loss_of(self, row: Row) -> torch.Tensor:
        if not self.tuned:
            return self.model(**row).loss
        targets = row["labels"][0, 1:]
        labelled = (targets >= 0).nonzero()[:, 0]
        logits = self.model(row["input_ids"], position_ids=row.get("position_ids"), logits_to_keep=labelled).logits
        return torch.nn.functional.cross_entropy(logits[0], targets[labelled])

    def learn(self, rows: list[Row]) -> list[float]:
        losses = []
        for row in rows:
            if self.tuned:
                self.model.set_requires_gradient_sync(row is rows[-1])
                self.model.set_reshard_after_backward(row is rows[-1])
            loss = self.loss_of(row)
            (loss / len(rows)).backward()
            losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return losses

    def save(self, folder: Path) -> None:
        state = dict(zip(("weights", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))
        distributed.checkpoint.save(state, checkpoint_id=folder)


class DeepSpeed:
    def __init__(self, job: PeerJob) -> None:
        import deepspeed

        # Its defaults suit billions of weights, and would keep all of a small model gathered.
        weights = sum(file.stat().st_size for file in Path(job.model).glob("*.safetensors")) // 4
        zero = {"stage": 3, "reduce_bucket_size": weights // 3, "stage3_prefetch_bucket_size": weights // 25}
        zero |= {"stage3_max_live_parameters": weights // 4, "stage3_max_reuse_distance": weights // 4}
        on_disk = {"device": "nvme", "nvme_path": job.disk}
        buffers = {"buffer_size": 2**22, "max_in_cpu": 0}
        offloads = {"offload_optimizer": on_disk, "offload_param": on_disk | buffers, "sub_group_size": 2**23}
        settings: dict[str, Any] = {
            "zero_optimization": zero | (offloads if job.disk else {}),
            "gradient_clipping": 1.0,
        }
        settings |= {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": job.micro_batches}
        deepspeed.init_distributed("gloo")
        self.loads_sharded = transformers.integrations.HfDeepSpeedConfig(settings)  # for as long as it lives
        model = load(job)
        self.engine = deepspeed.initialize(model=model, optimizer=optimizer_for(model), config=settings)[0]

    def learn(self, rows: list[Row]) -> list[float]:
        losses = []
        for row in rows:
            loss = self.engine(**row).loss
            losses.append(loss.item())
            self.engine.backward(loss)
            self.engine.step()
        return losses

    def save(self, folder: Path) -> None:
        self.engine.save_checkpoint(str(folder))


def main(job_file: Path) -> None:
    job = PeerJob(**json.loads(job_file.read_text()))
    distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    peer = Fsdp2(job) if job.peer == "FSDP2" else DeepSpeed(job)
    records = [json.loads(line) for line in Path(job.rows).read_text().splitlines()]
    figures = Figures(first_step_began=time.time())
    for step in range(job.steps):
        first = (step * ranks + rank) * job.micro_batches
        own = (records[place % len(records)] for place in range(first, first + job.micro_batches))
        rows = [{name: torch.tensor([values]) for name, values in record.items()} for record in own]
        began = time.perf_counter()
        losses = torch.tensor(peer.learn(rows))
        labels = torch.stack([(row["labels"][0, 1:] >= 0).sum() for row in rows])
        sums = torch.stack([(losses * labels).sum(), labels.sum()])
        distributed.all_reduce(sums)
        figures.step_seconds.append(time.perf_counter() - began)
        figures.losses.append((sums[0] / sums[1]).item())
        if job.saves:
            began = time.perf_counter()
            peer.save(job_file.with_suffix(""))
            distributed.barrier()
            figures.save_seconds.append(time.perf_counter() - began)
            if rank == 0:
                shutil.rmtree(job_file.with_suffix(""))
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    distributed.all_reduce(peak, distributed.ReduceOp.MAX)
    figures.peak_bytes = peak.item()
    if rank == 0:
        job_file.with_suffix(".figures").write_text(json.dumps(vars(figures)))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
