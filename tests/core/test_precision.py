"""A host program's TF32 settings reach no kernel, and are left as they were."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT

from ivector_torch.core.linalg import kernel

BACKENDS = torch.backends
FLAGS = BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn


def precisions():
    return [flag.fp32_precision for flag in FLAGS]


def older_flags():
    """Reading one fails if the newer flags contradict it."""
    return torch.get_float32_matmul_precision(), BACKENDS.cuda.matmul.allow_tf32, BACKENDS.cudnn.allow_tf32


@pytest.fixture(autouse=True)
def restored():
    before = precisions()
    yield
    torch.set_float32_matmul_precision("highest")
    for flag, precision in zip(FLAGS, before, strict=True):
        flag.fp32_precision = precision


@pytest.mark.parametrize(
    "allow",
    [
        lambda: None,  # cuDNN allows it by default
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
        lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_kernels_compute_in_float32_and_restore_the_flags(allow):
    @kernel
    def failing():
        kernel(precisions)()  # an inner kernel restores nothing yet
        assert set(precisions()) <= {"ieee", "none"} and older_flags() == ("highest", False, False)
        raise KeyError

    allow()
    before = precisions()
    with pytest.raises(KeyError):
        failing()
    assert precisions() == before and BACKENDS.cudnn.allow_tf32


def test_a_command_turns_off_a_containers_tf32_before_torch_reads_it():
    names = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE"
    program = (
        "import os, sys; from ivector_torch.commands import starting\n"
        f"with starting(): print('torch' in sys.modules, *map(os.getenv, {names}))"
    )
    environment = os.environ | dict.fromkeys(names, "1")
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment, text=True)
    assert printed.split() == ["False", "0", "0"]
