"""Jobs that keep every background thread busy. `./run sanitize tsan` runs them under ThreadSanitizer."""

import pytest

from jobs import (
    OFFLOAD_ALL,
    QLORA,
    SCATTERED,
    SIMULATED,
    Job,
    Run,
    ballast,
    model_with_tokenizer,
    write_lines,
    write_model,
)


@pytest.mark.parametrize(
    "changes",
    [{}, SIMULATED, SIMULATED | OFFLOAD_ALL, SCATTERED | {"context_parallel_size": 2}],
    ids=["cpu", "simulated", "offloaded", "disk-and-shared-rows"],
)
def test_tokenising_gathering_saving_and_heartbeats_leave_the_curve_alone(tmp_path, changes):
    turns = (
        [{"role": "user", "content": f"{n} squared?"}, {"role": "assistant", "content": str(n * n)}]
        for n in range(3000)
    )
    data = [
        {
            "path": str(write_lines(tmp_path / "chat.jsonl", ({"messages": pair} for pair in turns))),
            "type": "chat_template",
        }
    ]
    job = Job(tmp_path, model_with_tokenizer(tmp_path / "model"), datasets=data, max_steps=12, **changes)
    expected = job.train(dataset_num_proc=2).curve
    config = job.config(save_steps=1, save_strategy="steps", save_total_limit=2)
    run = Run(job.output, ballast("launch", config, "-n", 2, "--profile"))
    assert run.curve == pytest.approx(expected, rel=1e-4)
    assert "ThreadSanitizer" not in "".join(log.read_text() for log in run.folder.glob("logs/*"))


@pytest.mark.parametrize("method", [{}, QLORA], ids=["full", "qlora"])
def test_weights_load_and_resume_alike_on_any_number_of_threads(tmp_path, method):
    """The MLP's matrices are five of the loader's pieces, so three threads take a whole round and a short one."""
    model = write_model(tmp_path / "model", hidden_size=258, intermediate_size=4500, num_hidden_layers=1)
    job = Job(tmp_path, model, max_steps=2, lr_scheduler="constant", **method)
    threads = {"OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "passive"}
    job.train(env=threads, output="resumed", max_steps=1)
    assert job.train(env=threads, output="resumed").curve == pytest.approx(job.train().curve, rel=1e-6)
