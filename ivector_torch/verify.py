"""`python -m ivector_torch.verify`, which is `ivector-torch verify`."""

from ivector_torch.commands import launch

if __name__ == "__main__":
    launch("verify")
