"""`python -m ivector_torch.identify`, which is `ivector-torch identify`."""

from ivector_torch.commands import launch

if __name__ == "__main__":
    launch("identify")
