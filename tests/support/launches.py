"""`ballast train` in the background, for tests that act while it runs."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import places
from jobs import Run, command


def saved_steps(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


class Disk:
    """The rules of tests/stand_ins/faulty_disk.cpp."""

    def __init__(self, folder):
        self.rules = folder / "disk-rules"
        self.env = {"LD_PRELOAD": str(places.probe("stand_ins/libfaulty_disk.so")), "FAULTY_DISK": str(self.rules)}

    def set(self, *rules):
        draft = self.rules.with_suffix(".new")
        draft.write_text("".join(rule + "\n" for rule in rules))
        draft.replace(self.rules)


class Launch:
    def __init__(self, job, ranks=1, env=None, **changes):
        config = job.config(**changes)
        self.folder = job.output
        self.log_file = config.with_suffix(".log")
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(
                command("train", config, ranks=ranks), stderr=log, stdout=log, env=os.environ | (env or {})
            )
        self.has_mpirun = ranks > 1

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.is_running():
            self.kill(self.ranks())
            self.process.terminate()
        self.process.wait(60)

    @property
    def log(self):
        return self.log_file.read_text()

    def is_running(self):
        return self.process.poll() is None

    def has_taken(self, step):
        return f"step {step}/" in self.log

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while True:
            was_running = self.is_running()
            if condition():
                return
            assert was_running and time.monotonic() < deadline, self.log
            time.sleep(0.003)

    def ranks(self):
        """The ids of those that have been started."""
        if not self.has_mpirun:
            return [self.process.pid] if self.is_running() else []
        found = []
        for children in Path(f"/proc/{self.process.pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                found += map(int, children.read_text().split())
        return found

    @staticmethod
    def kill(ranks):
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank, signal.SIGKILL)

    def finish(self, status=0):
        assert self.process.wait(120) == status, self.log
        return Run(self.folder, subprocess.CompletedProcess([], status, stderr=self.log))
