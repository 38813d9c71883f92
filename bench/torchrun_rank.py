"""One rank of an elastic torchrun job, as its manual advises: it saves each step, and resumes when it is restarted."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import transformers
from torch import distributed


def main(model_folder: str, folder: Path) -> None:
    distributed.init_process_group("gloo")
    (folder / f"process-{os.uname().nodename}").write_text(str(os.getpid()))
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(parallel.parameters())
    checkpoint = folder / "checkpoint.pt"
    step = 0
    if checkpoint.exists():
        step, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    while True:
        ids = torch.randint(32000, (1, 64))
        optimizer.zero_grad()
        parallel(ids, labels=ids).loss.backward()
        optimizer.step()
        step += 1
        if distributed.get_rank() == 0:
            with (folder / "steps.jsonl").open("a") as steps:
                steps.write(json.dumps({"step": step, "process": os.getpid(), "time": time.time()}) + "\n")
            torch.save((step, model.state_dict(), optimizer.state_dict()), folder / "draft.pt")
            (folder / "draft.pt").replace(checkpoint)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
