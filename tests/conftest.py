import os

import pytest

# Read when torch starts. Tiny models gain nothing from threads, and several tests may be running.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The rates that a developer's `ballast doctor` recorded would change the plans."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from jobs import write_model

    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def job(tmp_path, llama):
    from jobs import Job

    return Job(tmp_path, llama)


@pytest.fixture
def disk(tmp_path):
    from launches import Disk

    return Disk(tmp_path)
