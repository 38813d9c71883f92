"""The same job, trained by transformers' own Trainer, with peft."""

from dataclasses import dataclass

import peft
import torch
import transformers

from jobs import model_class


def load(model, adapter=None, trainable=False):
    config = transformers.AutoConfig.from_pretrained(model)
    # The usual attention leaves out Gemma 2's cap on the scores.
    options = {"attn_implementation": "eager"} if config.model_type == "gemma2" else {}
    options["experts_implementation"] = "eager"  # the usual one needs sizes that the tiny models avoid
    loaded = model_class(config).from_pretrained(model, dtype=torch.float32, **options)
    return peft.PeftModel.from_pretrained(loaded, adapter, is_trainable=trainable) if adapter else loaded


def write_adapter(folder, model, **settings):
    """Both matrices are random: with B at zero, A would have no gradient at first."""
    torch.manual_seed(1)
    config = {"r": 5, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | settings
    base = load(model)
    if hasattr(base.config, "vision_config") and "target_modules" not in settings:
        linears = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear)]
        config["target_modules"] = [name for name in linears if name.startswith("model.language_model.")]
    if "target_modules" not in settings and any(name.endswith("gate_up_proj") for name, _ in base.named_parameters()):
        config.setdefault("target_parameters", ["experts.gate_up_proj", "experts.down_proj"])
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **config))
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            if "lora_B" in name:
                weight *= 0.1
    adapted.save_pretrained(folder)
    return folder


def padded(samples):
    longest = max(len(sample["input_ids"]) for sample in samples)

    def column(values, filler):
        return torch.tensor([row + [filler] * (longest - len(row)) for row in values])

    return {
        "input_ids": column((sample["input_ids"] for sample in samples), 0),
        "labels": column((sample["labels"] for sample in samples), -100),
        "attention_mask": column(([1] * len(sample["input_ids"]) for sample in samples), 0),
    }


@torch.no_grad()
def logits(model, samples):
    return torch.cat([model.eval()(torch.tensor([sample["input_ids"]])).logits[0] for sample in samples])


@torch.no_grad()
def loss(model, samples):
    return model.eval()(**padded(samples)).loss.item()


def relative_error(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


@dataclass
class Trained:
    model: torch.nn.Module
    steps: list

    def column(self, name):
        return [line[name] for line in self.steps]


def train(job, model=None, one_at_a_time=False, own_optimizer=None, **changes):
    settings = job.settings | changes
    rows = settings["global_batch_size"]
    transformers.logging.disable_progress_bar()
    arguments = transformers.TrainingArguments(
        output_dir=job.folder / "oracle",
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        per_device_train_batch_size=1 if one_at_a_time else rows,
        gradient_accumulation_steps=rows if one_at_a_time else 1,
        optim=settings.get("optimizer", "adamw_torch"),
        lr_scheduler_type=settings.get("lr_scheduler", "cosine"),
        **{
            key: settings[key]
            for key in (
                *("max_steps", "learning_rate", "warmup_steps", "weight_decay", "logging_steps"),
                *("max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon"),
                *("neftune_noise_alpha", "lr_scheduler_kwargs"),
            )
            if key in settings
        },
    )
    model = model or load(settings["base_model"], settings.get("lora_model_dir"), trainable=True)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=job.samples, data_collator=padded, optimizers=(own_optimizer, None)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return Trained(model, [line for line in trainer.state.log_history if "loss" in line])
