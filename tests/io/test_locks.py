"""Locks on file systems that have no flock, as some Lustre and NFS mounts."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, run_with

from ivector_torch import InputError, IVectorSystem
from ivector_torch.io import atomic

HOLDER = """
import errno, fcntl, socket, sys
from pathlib import Path

def flock(*_):
    raise OSError(errno.ENOLCK, "No locks available")

fcntl.flock, socket.gethostname = flock, lambda: "another-node"
from ivector_torch.io import atomic

atomic._LEASE_SECONDS = 0.6
with atomic.locked(Path(sys.argv[1]), ""):
    print(flush=True)
    input()
"""


def without_flock(monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(atomic, "_LEASE_SECONDS", 0.6)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_lock_is_taken_and_released(number, tmp_path, monkeypatch):
    without_flock(monkeypatch, number)
    for _ in range(2):
        with atomic.locked(tmp_path / "new/.lock", "busy"):
            assert (tmp_path / "new/.lock.lease").exists()
    assert not (tmp_path / "new/.lock.lease").exists()


def test_another_nodes_job_keeps_others_out_until_it_is_killed(tmp_path, monkeypatch):
    without_flock(monkeypatch, errno.ENOLCK)
    line = [sys.executable, "-c", HOLDER, tmp_path / ".lock"]
    with subprocess.Popen(line, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(InputError, match="busy"), atomic.locked(tmp_path / ".lock", "busy"):
            pass
        holder.kill()
    assert "another-node" in (tmp_path / ".lock.lease").read_text()
    with atomic.locked(tmp_path / ".lock", "busy"):
        assert "another-node" not in (tmp_path / ".lock.lease").read_text()


def test_another_fault_is_not_taken_for_a_missing_flock(tmp_path, monkeypatch):
    without_flock(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="Input/output"), atomic.locked(tmp_path / ".lock", "busy"):
        pass


def test_a_run_goes_on_where_a_killed_one_left_its_leases(trained, corpus, tmp_path, monkeypatch):
    without_flock(monkeypatch, errno.ENOSYS)
    shutil.copytree(trained / "model", tmp_path / "model")
    with atomic.locked(tmp_path / ".lock", "busy"):
        lease = (tmp_path / ".lock.lease").read_bytes()
    for folder in (tmp_path, tmp_path / "model"):
        (folder / ".lock.lease").write_bytes(lease)
    keys = f"model={trained}/model", f"data.eval={corpus}/eval", f"out={tmp_path}", "overwrite=true"
    run_with("calibrate", *keys)
    assert IVectorSystem.load(tmp_path / "model").calibrated and not list(tmp_path.rglob("*.lease"))
