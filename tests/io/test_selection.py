"""The keys that choose among the records, and among their turns."""

import json

import pytest
import transformers

from jobs import Job, ballast, model_with_tokenizer, random_sample, write_lines

SAMPLES = [random_sample(seed, 3 + seed % 17) for seed in range(41)]
TALK = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]


def prepare(job, dataset=None, status=0, **changes):
    sets = [job.settings["datasets"][0] | (dataset or {})]
    done = ballast(
        "prepare", job.config(**{"datasets": sets} | changes), "--export", job.folder / "out.jsonl", status=status
    )
    lines = [] if status else (job.folder / "out.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines], done.stdout + done.stderr


@pytest.fixture
def job(tmp_path, llama):
    return Job(tmp_path, llama, SAMPLES)


def test_shards_divide_the_records_and_a_weight_takes_a_share(job):
    shards = [prepare(job, {"shards": 3, "shards_idx": index})[0] for index in range(3)]
    assert [len(it) for it in shards] == [14, 14, 13] and shards[0] != SAMPLES[:14]
    assert sorted((it for shard in shards for it in shard), key=SAMPLES.index) == SAMPLES
    half, _ = prepare(job, {"shards": 3, "shards_idx": 1, "weight": 0.5})
    assert len(half) == 7 and all(it in shards[1] for it in half)
    assert prepare(job, {"weight": 0.3}, dataset_num_proc=1)[0] != prepare(job, {"weight": 0.3}, seed=1)[0]
    sliced, _ = prepare(job, {"weight": 0.001, "split": "train[30:]"})
    assert len(sliced) == 1 and sliced[0] in SAMPLES[30:]
    assert "must be below `shards`" in prepare(job, {"shards": 3, "shards_idx": 3}, 2)[1]


def test_repeated_and_short_samples_are_dropped_and_counted(job):
    tested = write_lines(job.folder / "test.jsonl", [SAMPLES[16], random_sample(99, 20)])
    changes = {"datasets": job.settings["datasets"] * 2, "test_datasets": [{"path": str(tested)}]}
    kept, report = prepare(job, dataset_exact_deduplication=True, min_sample_len=6, **changes)
    assert kept == [it for it in SAMPLES if len(it["input_ids"]) >= 6]
    assert (
        f"Dropped {len(kept)} that repeat" in report
        and "Dropped 9 shorter" in report
        and "Validation: 1 samples" in report
    )


def test_a_long_sample_is_cut_or_refused(job, tmp_path):
    kept, report = prepare(job, sequence_len=10, excess_length_strategy="truncate")
    assert kept == [{key: ids[:10] for key, ids in it.items()} for it in SAMPLES] and "Cut 18 down" in report
    assert (
        "data.jsonl, line 9: it has 11 tokens"
        in prepare(job, status=2, sequence_len=10, excess_length_strategy="raise")[1]
    )
    chats = {"path": str(write_lines(tmp_path / "chat.jsonl", [{"messages": TALK}])), "type": "chat_template"}
    job.settings["base_model"] = str(model_with_tokenizer(tmp_path / "model"))
    (whole,), (cut,) = (
        prepare(job, chats, sequence_len=size, excess_length_strategy="truncate")[0] for size in (99, 30)
    )
    assert cut == {key: ids[:30] for key, ids in whole.items()} and -100 in cut["labels"]


def test_packing_in_order_keeps_neighbours_together(job):
    job.settings |= {"sample_packing": True, "global_batch_size": 1, "max_steps": None, "learning_rate": 0}
    in_order = job.train().column("tokens")
    shuffled = job.train(shuffle=True, sample_packing_sequentially=True).column("tokens")
    assert (
        sorted(shuffled) == sorted(in_order) != sorted(job.train(shuffle=True).column("tokens"))
        and shuffled != in_order
    )


def test_only_the_last_turn_and_a_default_system_message(tmp_path):
    model = model_with_tokenizer(tmp_path / "model")
    own = [{"role": "system", "content": "Own."}, *TALK]
    path = write_lines(tmp_path / "chat.jsonl", [{"messages": TALK}, {"messages": own}])
    job = Job(
        tmp_path,
        model,
        datasets=[{"path": str(path), "type": "chat_template"}],
        sequence_len=99,
        chat_template="chatml",
    )
    decode = transformers.AutoTokenizer.from_pretrained(model).decode
    samples, _ = prepare(job, {"turns_to_train": "last"}, default_system_message="{{ 1 }}", sequence_len=999)
    for sample, system in zip(samples, ["{{ 1 }}", "Own."], strict=True):
        assert decode(sample["input_ids"]).startswith(f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\na")
        assert decode([label for label in sample["labels"] if label >= 0]).startswith("d")


def test_values_that_older_releases_accepted_for_these_keys_still_ask_for_nothing(job):
    idle = dict.fromkeys(["rl", "peft_use_dora", "min_sample_len", "default_system_message", "embedding_lr"], False)
    idle |= {
        "neftune_noise_alpha": 0,
        "lora_rank_pattern": {},
        "peft_layers_to_transform": [],
        "lr_scheduler_kwargs": {},
    }
    idle |= {"excess_length_strategy": "drop", "peft_trainable_token_indices": [], "rl_beta": False}
    job.train(output="run", max_steps=1)
    sets = [job.settings["datasets"][0] | {"weight": 1, "shards": 1, "shards_idx": 1}]
    assert "Resuming" in job.train(output="run", max_steps=2, datasets=sets, **idle).log
