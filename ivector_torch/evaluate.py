"""`python -m ivector_torch.evaluate`, which is `ivector-torch evaluate`."""

from ivector_torch.commands import launch

if __name__ == "__main__":
    launch("evaluate")
