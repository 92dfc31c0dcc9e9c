"""`python -m ivector_torch.diarize`, which is `ivector-torch diarize`."""

from ivector_torch.commands import launch

if __name__ == "__main__":
    launch("diarize")
