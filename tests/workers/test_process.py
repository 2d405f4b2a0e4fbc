import os
import signal

import pytest

from prelite.workers.process import JobError, Worker, WorkerCrashError
from prelite_passes.errors import PreliteError


@pytest.fixture
def worker():
    worker = Worker("Python", preload="os")
    yield worker
    worker.stop()


def test_one_process_serves_every_job(worker):
    assert worker.pid is None
    assert worker.jobs("os").getpid() == worker.jobs("os").getpid() == worker.pid != os.getpid()


def test_jobs_follow_the_working_directory(worker, tmp_path, monkeypatch):
    worker.start()
    monkeypatch.chdir(tmp_path)
    assert worker.jobs("os").getcwd() == str(tmp_path)


def test_an_exception_is_an_error_and_the_process_lives_on(worker, tmp_path):
    pid = worker.jobs("os").getpid()
    with pytest.raises(JobError, match="No such file") as caught:
        worker.jobs("os").listdir(tmp_path / "missing")
    assert caught.value.kind == "FileNotFoundError"
    assert worker.jobs("os").getpid() == pid


def test_a_crash_is_an_error_and_the_next_job_gets_a_new_process(worker):
    pid = worker.jobs("os").getpid()
    with pytest.raises(WorkerCrashError, match=r"crashed \(Segmentation fault\)") as caught:
        worker.jobs("os").kill(pid, signal.SIGSEGV)
    assert isinstance(caught.value, PreliteError)
    assert worker.jobs("os").getpid() != pid
