"""Preference training learns what TRL learns, on any ranks, and through a kill."""

import json
import shutil
import signal

import pytest

import oracle
import stand_ins
from families import FAMILIES
from jobs import LORA, ON_DISK, QLORA, SCATTERED, SIMULATED, ballast, offload
from launches import Launch
from preferences import REWARDS, preference_job, random_pairs, single_answers, train_with_trl

# Ballast's settings, and TRL's.
OBJECTIVES = {
    "dpo": ({"rl_beta": 0.3}, {"beta": 0.3}),
    "ipo": ({"rl_beta": 0.3}, {"beta": 0.3}),
    "orpo": ({"orpo_alpha": 0.7}, {"beta": 0.7}),
    "simpo": ({"rl_beta": 2, "simpo_gamma": 0.3, "cpo_alpha": 0.2}, {"beta": 2, "simpo_gamma": 0.3, "cpo_alpha": 0.2}),
    # With all the data in one batch, TRL's baseline is the same as Ballast's.
    # A prompt with another record's answer takes up to 31 tokens, and TRL wouldn't cut it.
    "kto": ({"kto_desirable_weight": 0.6, "global_batch_size": 12, "sequence_len": 32}, {"desirable_weight": 0.6}),
}
SCORES = "reference-scores.jsonl"
SAVING = {"save_strategy": "steps", "save_steps": 1}


def figures(run):
    names = ["loss", "grad_norm", "reward_accuracy", *REWARDS]
    return [line.get(name, 0) for line in run.steps for name in names] + list(run.evaluations.values())


def alike(expected):
    """A reward is the difference of two sums of about 100, so at first it is 0 but for their rounding."""
    return pytest.approx(expected, rel=1e-4, abs=1e-5)


def assert_same_as_trl(job, run, expected):
    for name in ("loss", "grad_norm"):
        assert run.column(name) == pytest.approx(expected.column(name), rel=1e-4), name
    for ours, theirs in REWARDS.items():
        assert run.column(ours) == alike(expected.column(theirs)), ours
    if job.settings["rl"] != "kto":
        assert run.column("reward_accuracy")[1:] == expected.column("rewards/accuracies")[1:]
    base = job.settings["base_model"]
    trained = oracle.load(base, run.final) if "adapter" in job.settings else oracle.load(run.final)
    assert oracle.relative_error(*(oracle.logits(it, job.samples[:2]) for it in (trained, expected.model))) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("rl", OBJECTIVES)
def test_each_objective_matches_trl_on_any_ranks(tmp_path, rl, lora):
    ours, theirs = OBJECTIVES[rl]
    job = preference_job(tmp_path, rl, lora, **ours)
    expected = train_with_trl(job, **theirs)
    assert rl != "kto" or max(expected.column("kl")) > 0.01, "the baseline must matter"
    assert_same_as_trl(job, job.train(), expected)
    uneven = {"batch_shares": [1, 0, 3], "state_shares": [2, 1, 4], "micro_batch_size": 1, "wave_size": 2}
    assert_same_as_trl(job, job.train(3, **uneven), expected)
    # Two pairs, or two of KTO's answers, fill a row.
    packed = {"sample_packing": True, "sequence_len": 47, "global_batch_size": job.settings["global_batch_size"] // 2}
    assert_same_as_trl(job, job.train(2, context_parallel_size=1 + lora, **packed, **SIMULATED, **SCATTERED), expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"rpo_alpha": 0.4, "dpo_norm_loss": True}, {"loss_type": ["sigmoid_norm", "sft"], "loss_weights": [1, 0.4]}),
        ({"dpo_loss_type": ["robust"], "dpo_label_smoothing": 0.2}, {"loss_type": ["robust"], "label_smoothing": 0.2}),
        (
            {"dpo_loss_type": ["hinge", "apo_zero", "apo_down"], "dpo_loss_weights": [0.5, 2, 1], "rl_beta": 0.5},
            {"loss_type": ["hinge", "apo_zero", "apo_down"], "loss_weights": [0.5, 2, 1], "beta": 0.5},
        ),
        # TRL's `sigmoid` leaves out the smoothing. Its `aot`, on one pair at a time, is the smoothed loss.
        (
            {"dpo_label_smoothing": 0.2},
            {"loss_type": ["aot"], "label_smoothing": 0.2}
            | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
        ),
    ],
    ids=["supervised-and-normalised", "robust", "several", "smoothed"],
)
def test_the_options_of_dpo(tmp_path, ours, theirs):
    job = preference_job(tmp_path, "dpo", **ours)
    assert_same_as_trl(job, job.train(2), train_with_trl(job, **theirs))


@pytest.mark.parametrize("rl", ["dpo", "orpo", "kto"])
def test_shuffled_and_evaluated_runs_do_not_depend_on_the_layout(tmp_path, rl):
    records = [{key: text[: 1 + at * 7 % 19] for key, text in it.items()} for at, it in enumerate(random_pairs(30))]
    job = preference_job(tmp_path, rl, records=records, model=FAMILIES["qwen3_moe"], shuffle=True, sample_packing=True)
    job.settings |= {"val_set_size": 7, "eval_steps": 2, "global_batch_size": 3, "max_grad_norm": 0}
    job.settings["model_config"] = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    alone = job.train()
    assert figures(job.train(3, micro_batch_size=1, context_parallel_size=2, **SIMULATED, **ON_DISK)) == alike(
        figures(alone)
    )
    last = json.loads((alone.folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["eval_reward_margin"] == pytest.approx(last["eval_chosen_reward"] - last["eval_rejected_reward"])
    assert (alone.folder / SCORES).exists() == (rl != "orpo") and "eval_perplexity" not in last


def test_an_evaluation_gives_the_loss_that_training_would(tmp_path):
    job = preference_job(tmp_path, "simpo", max_steps=1, global_batch_size=12)
    run = job.train(2, test_datasets=job.settings["datasets"])
    assert run.evaluations[0] == pytest.approx(run.column("loss")[0], rel=1e-6)


@pytest.fixture(params=["dpo", "kto"])
def job_and_figures(request, tmp_path):
    pairs = random_pairs(20)
    records = pairs if request.param == "dpo" else single_answers(pairs)
    job = preference_job(tmp_path, request.param, True, records, max_steps=7, shuffle=True, val_set_size=4, **SAVING)
    return job, alike(figures(job.train()))


def test_kills_during_the_references_pass_and_during_training(job_and_figures, disk):
    job, expected = job_and_figures
    disk.set(f"sync */{SCORES} hold")
    with Launch(job, 2, disk.env, output="run") as launch:
        scores = launch.folder / SCORES
        launch.wait_until(lambda: scores.exists() and scores.read_text().count("\n") == 5)
    # What a kill in the middle of the third line would leave.
    lines = scores.read_text().splitlines(keepends=True)
    scores.write_text("".join(lines[:2]) + lines[2][:50])
    disk.set("create */checkpoint-3.* hold")
    with Launch(job, 3, disk.env, output="run", batch_shares=[3, 1, 1]) as launch:
        launch.wait_until(lambda: launch.has_taken(3) and (launch.folder / "checkpoint-2").exists())
    assert "Scoring 3 batches" in launch.log and "warning" not in launch.log
    whole = scores.read_text()
    resumed = job.train(output="run", **SIMULATED)
    assert "Scoring" not in resumed.log and scores.read_text() == whole and whole.startswith(lines[0] + lines[1])
    assert figures(resumed) == expected


def test_a_stop_during_the_references_pass_keeps_its_work(tmp_path, disk):
    job = preference_job(tmp_path, "dpo")
    disk.set(f"write */{SCORES} hold")
    with Launch(job, 1, disk.env, output="run") as launch:
        launch.wait_until(lambda: "Scoring 3 batches" in launch.log)
        launch.process.send_signal(signal.SIGTERM)
        disk.set()
        stopped = launch.finish(75)
    assert stopped.summary["status"] == "stopped" and not stopped.steps
    left = 3 - (stopped.folder / SCORES).read_text().count("\n")
    assert left > 0 and f"Scoring {left} batches" in job.train(output="run").log


def test_scores_that_are_missing_or_damaged_come_from_the_first_weights_again(job_and_figures):
    job, expected = job_and_figures
    job.settings |= {"lr_scheduler": "constant", "save_total_limit": 9, "eval_strategy": "no"} | ON_DISK
    expected = figures(job.train())
    short = job.train(2, output="run", max_steps=2)
    assert "Scoring 2 batches" in short.log
    scores = short.folder / SCORES
    scores.write_text(scores.read_text().replace("-", "-1", 1))
    longer = job.train(2, output="run")
    assert "1 damaged line" in longer.log and "Scoring 3 batches" in longer.log and figures(longer) == alike(expected)

    beside = job.train(resume_from_checkpoint=str(longer.folder / "checkpoint-3"))
    copy = shutil.copytree(longer.folder / "checkpoint-3", job.folder / "copy/checkpoint-3")
    alone = job.train(resume_from_checkpoint=str(copy))
    assert "Scoring" not in beside.log and "Scoring 4 batches" in alone.log
    assert figures(beside) == alike(expected[-len(figures(beside)) :]) == figures(alone)


def test_the_scores_of_other_inputs_are_not_used(tmp_path):
    job = preference_job(tmp_path, "dpo", True, max_steps=1)
    old = job.train()
    oracle.write_adapter(tmp_path / "adapter", job.settings["base_model"], r=5, target_modules=["q_proj"])
    assert "the reference's weights" in job.train(status=2, output=old.folder.name, max_steps=2).error
    (tmp_path / "run").mkdir()
    shutil.copy(old.folder / SCORES, tmp_path / "run")
    run = job.train(output="run")
    assert "Scoring 1 batches" in run.log and run.column("chosen_reward") == alike([0])


@pytest.mark.parametrize("rl", ["dpo", "kto"])
@pytest.mark.parametrize("method", [{}, QLORA | {"peft_use_dora": True}], ids=["full", "qdora"])
def test_the_plan_holds_to_the_byte_and_is_that_of_supervised_training(tmp_path, rl, method):
    shape = {"hidden_size": 256, "intermediate_size": 700, "num_attention_heads": 8, "head_dim": 32}
    records = [{"prompt": "p", "chosen": "c" * 62, "rejected": "r" * 62}] * 4
    job = preference_job(tmp_path, rl, records=records, model=shape, sequence_len=64, max_steps=1, bf16=True, **method)
    job.settings |= SIMULATED | offload() | {"micro_batch_size": 2, "wave_size": 1, "gradient_checkpointing": True}
    planned = [rank["device_bytes"] for rank in job.plan(2)["ranks"]]
    for plan, rank in zip(planned, job.train(2, device_memory=planned).summary["ranks"], strict=True):
        assert 0.97 * plan <= rank["touched_device_bytes"] <= rank["peak_device_bytes"] <= plan
    rows = 2 if rl == "dpo" else 1
    supervised = job.plan(2, rl=None, micro_batch_size=2 * rows, global_batch_size=4 * rows)
    assert planned[0] < 1.01 * supervised["ranks"][0]["device_bytes"]


def test_a_v100_and_an_h100_follow_the_cpu_through_the_stand_ins(tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 16}
    job = preference_job(tmp_path, "dpo", model=shape, max_steps=2, rpo_alpha=1, batch_shares=[1, 1])
    expected = job.train(2)
    assert figures(stand_ins.train(job, stand_ins.V100_AND_H100)) == alike(figures(expected))
    rounded = stand_ins.train(job, stand_ins.V100_AND_H100, bf16="auto")
    assert rounded.column("loss") == pytest.approx(expected.column("loss"), rel=2**-8)
    assert rounded.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=8 * 2**-8)


def test_dropout_is_off_and_the_result_answers_and_is_reported(tmp_path):
    job = preference_job(tmp_path, "dpo", max_steps=2, **LORA)
    run = job.train(lora_dropout=0.5)
    assert "lora_dropout (preference" in run.log and run.curve == job.train().curve
    assert json.loads(ballast("generate", run.folder, "--prompt", "ab", "--max-tokens", 2, "--json").stdout)["ids"]
    ballast("report", run.folder)
    assert "Reward accuracy" in (run.folder / "report.html").read_text()


def test_a_reference_that_is_not_finite_is_refused(tmp_path):
    job = preference_job(tmp_path, "dpo")
    model = oracle.load(job.settings["base_model"])
    model.model.norm.weight.data[0] = float("nan")
    model.save_pretrained(job.settings["base_model"])
    run = job.train(2, status=1)
    assert "For the reference, the loss isn't finite" in run.error and not (run.folder / SCORES).read_text()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rl": "grpo"}, "one of dpo, ipo, orpo, simpo, kto"),
        ({"dpo_loss_type": ["sigmoid", "sft"], "dpo_loss_weights": [1]}, "1 weights for 2 losses"),
        ({"dpo_label_smoothing": 0.5}, "below 0.5"),
        ({"dpo_use_weighting": True}, "not supported"),
        ({"datasets": [{"path": "a/b", "type": "alpaca"}]}, "is for supervised data"),
        ({"datasets": [{"path": "a/b", "type": "chatml.other"}]}, "prompt_pairs"),
        ({"rl": None, "datasets": [{"path": "a/b", "type": "chatml.intel"}]}, "Add `rl: dpo`"),
    ],
)
def test_settings_that_cannot_be_honoured(job, settings, words):
    assert words in ballast("plan", job.config(**{"rl": "dpo"} | settings), status=2).stderr


def test_another_objectives_settings_are_named_in_the_notice(job):
    notice = ballast("plan", job.config(rl="ipo", simpo_gamma=1, dpo_label_smoothing=0.1, train_on_inputs=True)).stderr
    assert all(f"{key} (it isn't for" in notice for key in ("simpo_gamma", "dpo_label_smoothing", "train_on_inputs"))
