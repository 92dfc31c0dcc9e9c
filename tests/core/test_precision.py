"""A host program's TF32 settings reach no kernel, and are left as they were."""

import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import ROOT

from ivector_torch.core.linalg import kernel
from ivector_torch.core.precision import tensor_cores

BACKENDS = torch.backends
FLAGS = BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn


def precisions():
    return [flag.fp32_precision for flag in FLAGS]


def all_flags():
    def or_refusal(read):
        try:
            return read()
        except RuntimeError:
            return "refused"

    general = BACKENDS.fp32_precision, BACKENDS.cudnn.fp32_precision, BACKENDS.mkldnn.fp32_precision
    older = (
        torch.get_float32_matmul_precision,
        lambda: BACKENDS.cuda.matmul.allow_tf32,
        lambda: BACKENDS.cudnn.allow_tf32,
    )
    return [*general, *precisions(), *map(or_refusal, older)]


def reset():
    torch.set_float32_matmul_precision("highest")
    for flag in BACKENDS, BACKENDS.cudnn, BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul:
        flag.fp32_precision = "none"


@pytest.fixture(autouse=True)
def restored():
    yield
    reset()


SETTINGS = [
    lambda: None,  # cuDNN allows TF32 by default
    lambda: torch.set_float32_matmul_precision("high"),
    lambda: torch.set_float32_matmul_precision("medium"),
    lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
    lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    lambda: setattr(BACKENDS.cudnn, "fp32_precision", "tf32"),
    *(lambda name=name: setattr(BACKENDS, "fp32_precision", name) for name in ("tf32", "bf16", "ieee", "none")),
]


@pytest.mark.parametrize("uses_cuda", [False, True])
def test_kernels_compute_in_float32_and_the_hosts_settings_act_as_if_none_had_run(uses_cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: uses_cuda)

    @kernel
    def failing():
        kernel(precisions)()  # an inner kernel restores nothing yet
        assert set(precisions() if uses_cuda else [BACKENDS.mkldnn.matmul.fp32_precision]) <= {"ieee", "none"}
        raise KeyError

    def call():
        with pytest.raises(KeyError):
            failing()

    def history(steps):
        reset()
        return [(step(), all_flags())[1] for step in steps]

    for before, after in itertools.product(SETTINGS, repeat=2):
        expected = history([before, lambda: None, after])
        assert history([before, call, after]) == expected


def test_the_flags_stay_off_until_the_last_thread_has_left():
    torch.set_float32_matmul_precision("medium")
    both_inside, first_has_left = threading.Barrier(2, timeout=20), threading.Event()

    @kernel
    def outlast():
        both_inside.wait()
        first_has_left.wait(20)
        return BACKENDS.mkldnn.matmul.fp32_precision

    with ThreadPoolExecutor(1) as pool:
        last = pool.submit(outlast)
        kernel(both_inside.wait)()
        first_has_left.set()
    assert last.result() == "ieee" and torch.get_float32_matmul_precision() == "medium"


def test_a_command_turns_off_a_containers_tf32_before_torch_reads_it():
    names = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE"  # at 0, the second would forbid ours too
    program = (
        "import os, sys; from ivector_torch.commands import starting\n"
        f"with starting(): print('torch' in sys.modules, *map(os.getenv, {names}))"
    )
    environment = os.environ | dict.fromkeys(names, "1")
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment, text=True)
    assert printed.split() == ["False", "0", "1"]


def test_tensor_cores_never_round_another_threads_products(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)

    @kernel
    def allowed():
        with tensor_cores():
            return BACKENDS.cuda.matmul.allow_tf32

    before = all_flags()
    with ThreadPoolExecutor(1) as other:
        assert allowed() and not kernel(lambda: other.submit(allowed).result())()
    assert all_flags() == before
