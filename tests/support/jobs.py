"""Tiny models and data sets, and `ballast` run on them as a user runs it."""

import copy
import functools
import json
import os
import random
import subprocess
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
import yaml

# No size divides evenly between 2, 3 or 4 ranks, or into the kernels' vectors and blocks.
VOCABULARY = 211
LLAMA = {
    "hidden_size": 42,
    "intermediate_size": 107,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
}
GPTJ = {"n_embd": 42, "n_head": 3, "n_layer": 3, "n_inner": 107, "rotary_dim": 6}
NEOX = {
    "hidden_size": 42,
    "intermediate_size": 107,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "rotary_pct": 0.3,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 224, "patch_size": 14}
LORA = {"adapter": "lora", "lora_r": 5, "lora_alpha": 12, "lora_target_linear": True}
QLORA = LORA | {"adapter": "qlora"}
# `ctest -L gpu` runs the tests that are marked `gpu` on CUDA, in place of both the CPU and the simulated device.
ON_CUDA = "BALLAST_TEST_CUDA" in os.environ
DEVICE = "cuda" if ON_CUDA else "cpu"
SIMULATED = {"device": "cuda" if ON_CUDA else "simulated"}


def offload(*parts):
    return {
        "offload": {part: "cpu" if part in parts else "none" for part in ("parameters", "optimizer", "activations")}
    }


OFFLOAD_ALL = offload("parameters", "optimizer", "activations")
# A scratch file has no name, so any folder on a disk will do, and tests can share it.
SCRATCH = os.environ.get("BALLAST_TEST_SCRATCH", "/var/tmp")


def placed(parameters="none", optimizer="none", activations="none", folder=SCRATCH):
    places = {"parameters": parameters, "optimizer": optimizer, "activations": activations}
    return {"offload": places | {"folder": str(folder)}}


ON_DISK = placed("nvme", "nvme", "nvme")
# Each kind of state has units in all three places, and a unit's weights are seldom where its optimizer's state is.
SCATTERED = placed("cpu:1+nvme:3", "cpu:2+nvme:1", "cpu:1+nvme:1")


def model_class(config):
    has_images = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM


def vision_config(family):
    if family.startswith("qwen3_5"):
        return {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}
    if family == "gemma4_unified":
        return {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}
    return VISION | {"position_embedding_size": 8, "num_key_value_heads": 2} if family == "gemma4" else dict(VISION)


def usual_value(family, name, weight):
    if name.endswith("A_log"):
        return -4.0  # a slow decay, so that a state that leaked between samples would show
    if name.endswith("router.scale"):
        return 6.0  # Gemma 4 divides by the root of the hidden size, which would leave its experts nearly tied
    if name.endswith(("scale", "scalar")):
        return 1.0
    if weight.dim() > 1 or not name.endswith("weight"):
        return 0.0
    adds_one = family.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next")) and "linear_attn" not in name
    return 0.2 if adds_one else 0.6 if family.startswith("gemma4") else 1.0


def write_model(folder, family="llama", dtype=torch.float32, shard_size="1GB", inside=None, **changes):
    """Every weight is random, norms and biases too, so that none can be mistaken for another.

    `inside` is the family of a model for images and text, of which this is then the text model.
    """
    torch.manual_seed(0)
    shape = {"gptj": GPTJ, "gpt_neox": NEOX}.get(family, LLAMA) | {
        "vocab_size": VOCABULARY,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(shape | changes))
    if inside:
        tied = config.tie_word_embeddings
        config = transformers.AutoConfig.for_model(
            inside, text_config=config.to_dict(), vision_config=vision_config(inside), tie_word_embeddings=tied
        )
    model = model_class(config).from_config(config)
    factors = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, weight in [*model.named_parameters(), *factors]:
        torch.nn.init.normal_(weight, mean=usual_value(family, name, weight), std=min(0.15, weight.shape[-1] ** -0.5))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return Path(folder)


def model_with_tokenizer(folder, family="llama", **changes):
    """It has a token for each byte, and two more."""
    vocabulary = {
        token: at for at, token in enumerate(["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())])
    }
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    return write_model(folder, family, vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=1, **changes)


def random_sample(seed, length, prompt=0):
    ids = random.Random(seed).choices(range(VOCABULARY), k=length)
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def random_samples(count, shortest=5, longest=47):
    lengths = random.Random(count).choices(range(shortest, longest + 1), k=count)
    return [random_sample(seed, length, length // 3) for seed, length in enumerate(lengths)]


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return Path(path)


@functools.cache
def gpu_count():
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True).stdout.count("GPU ")


def command(*words, ranks=1):
    if ON_CUDA and ranks > gpu_count() * (2 if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1" else 1):
        pytest.skip(f"needs {ranks} GPUs")
    # Beside several GPUs, a bare `ballast train` would start a rank for each.
    by_mpirun = ranks > 1 or (ON_CUDA and words[:1] == ("train",) and gpu_count() > 1)
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", str(ranks)] if by_mpirun else []
    return [*launcher, "ballast", *map(str, words)]


def ballast(*words, ranks=1, status=0, env=None):
    """A hang fails too. A `status` of None accepts any."""
    done = subprocess.run(
        command(*words, ranks=ranks), capture_output=True, text=True, timeout=240, env=os.environ | (env or {})
    )
    assert status in (None, done.returncode), f"exit status {done.returncode}\n{done.stderr}"
    return done


class Run:
    """What a launch left in its folder."""

    def __init__(self, folder, done):
        self.folder = folder
        self.final = folder / "final"
        self.status = done.returncode
        self.log = done.stderr
        metrics, summary = folder / "metrics.jsonl", folder / "summary.json"
        lines = [json.loads(line) for line in metrics.read_text().splitlines()] if metrics.exists() else []
        self.steps = [line for line in lines if "loss" in line]
        self.evaluations = {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}
        self.summary = json.loads(summary.read_text()) if summary.exists() else None

    def column(self, name):
        return [line[name] for line in self.steps]

    @property
    def curve(self):
        return self.column("loss") + self.column("grad_norm") + list(self.evaluations.values())

    @property
    def error(self):
        """The one error that was shown."""
        assert self.log.count("error:") == 1, self.log
        return self.log.split("error:")[1]


class Job:
    """A config in a folder of its own. Each call may change settings, and gets a new output_dir unless it names one."""

    def __init__(self, folder, model, samples=None, **settings):
        self.folder = Path(folder)
        self.samples = samples or random_samples(23)
        self.launches = 0
        self.settings = {
            "base_model": str(model),
            "datasets": [{"path": str(write_lines(self.folder / "data.jsonl", self.samples))}],
            "dataset_prepared_path": str(self.folder / "prepared"),
            "device": DEVICE,
            "bf16": False,
            "sequence_len": 48,
            "shuffle": False,
            "global_batch_size": 5,
            "max_steps": 10,
            "learning_rate": 2e-3,
            "warmup_steps": 2,
            "weight_decay": 0.1,
            "logging_steps": 1,
            "save_strategy": "no",
            "recovery_save_seconds": 0,
        } | settings

    def config(self, output=None, **changes):
        self.launches += 1
        self.output = self.folder / (output or f"run-{self.launches}")
        path = self.folder / f"job-{self.launches}.yaml"
        path.write_text(yaml.safe_dump(self.settings | {"output_dir": str(self.output)} | changes))
        return path

    def train(self, ranks=1, status=0, options=(), env=None, **changes):
        done = ballast("train", self.config(**changes), *options, ranks=ranks, status=status, env=env)
        return Run(self.output, done)

    def plan(self, ranks=1, env=None, **changes):
        options = ["-n", ranks] if ranks else []
        return json.loads(ballast("plan", self.config(**changes), "--json", *options, env=env).stdout)
