"""Preference data, and TRL's own trainers on it."""

import random

import datasets
import transformers
import trl
from trl.experimental import cpo, orpo

import oracle
from jobs import Job, model_with_tokenizer, write_lines

datasets.disable_progress_bars()
REWARDS = {"chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected", "reward_margin": "rewards/margins"}


def random_pairs(count):
    """With its prompt, one answer of each has 22 letters and the other 15."""

    def pair(seed):
        chance = random.Random(seed)
        prompt = chance.randint(2, 9)
        chosen, rejected = chance.sample([22 - prompt, 15 - prompt], 2)
        lengths = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        return {key: "".join(chance.choices("abcdefgh ", k=length)) for key, length in lengths.items()}

    return [pair(seed) for seed in range(count)]


def single_answers(pairs):
    sides = ("chosen", "rejected")
    return [
        {
            "prompt": it["prompt"],
            "completion": it[sides[at % 3 == 0]].ljust(22 - len(it["prompt"]), "x"),
            "label": at % 3 > 0,
        }
        for at, it in enumerate(pairs)
    ]


def preference_job(folder, rl, lora=False, records=None, model=None, **settings):
    base = model_with_tokenizer(folder / "model", **model or {})
    job = Job(
        folder, base, rl=rl, global_batch_size=4, max_steps=5, learning_rate=1e-3, warmup_steps=0, sequence_len=24
    )
    job.records = records or (single_answers(random_pairs(12)) if rl == "kto" else random_pairs(12))
    job.settings["datasets"] = [{"path": str(write_lines(folder / "pairs.jsonl", job.records))}]
    job.settings |= {
        "adam_epsilon": 1e-6
    } | settings  # a gradient of about 1e-8 would turn its rounding into a whole step
    if lora:
        job.settings |= {"adapter": "lora", "lora_model_dir": str(oracle.write_adapter(folder / "adapter", base))}
    return job


def trl_trainer(rl, model, tokenizer, records, folder, **arguments):
    kinds = {"orpo": (orpo.ORPOConfig, orpo.ORPOTrainer), "simpo": (cpo.CPOConfig, cpo.CPOTrainer)}
    config, trainer = (kinds | {"kto": (trl.KTOConfig, trl.KTOTrainer)}).get(rl, (trl.DPOConfig, trl.DPOTrainer))
    arguments = {"ipo": {"loss_type": ["ipo"]}, "simpo": {"loss_type": "simpo"}}.get(rl, {}) | arguments
    usual = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    usual |= {"gradient_checkpointing": False, "train_sampling_strategy": "sequential", "remove_unused_columns": False}
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    data = datasets.Dataset.from_list(records)
    made = trainer(
        model, args=config(str(folder / "trl"), **usual | arguments), train_dataset=data, processing_class=tokenizer
    )
    made.remove_callback(transformers.PrinterCallback)
    return made


def train_with_trl(job, **arguments):
    settings = job.settings
    model = oracle.load(settings["base_model"], settings.get("lora_model_dir"), trainable=True)
    shared = ("max_steps", "learning_rate", "warmup_steps", "weight_decay", "logging_steps", "adam_epsilon")
    usual = {key: settings[key] for key in shared} | {"lr_scheduler_type": "cosine", "optim": "adamw_torch"}
    usual["per_device_train_batch_size"] = settings["global_batch_size"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["base_model"])
    trainer = trl_trainer(settings["rl"], model, tokenizer, job.records, job.folder, **usual | arguments)
    trainer.train()
    return oracle.Trained(trainer.model, [line for line in trainer.state.log_history if "loss" in line])
