"""`python -m ivector_torch.extract`, which is `ivector-torch extract`."""

from ivector_torch.commands import launch

if __name__ == "__main__":
    launch("extract")
