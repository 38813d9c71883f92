"""Jobs that keep every background thread busy. `./run sanitize tsan` runs them under ThreadSanitizer."""

import pytest

from jobs import OFFLOAD_ALL, SIMULATED, Job, Run, ballast, model_with_tokenizer, write_lines


@pytest.mark.parametrize("changes", [{}, SIMULATED, SIMULATED | OFFLOAD_ALL], ids=["cpu", "simulated", "offloaded"])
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
