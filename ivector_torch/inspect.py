"""`python -m ivector_torch.inspect`, which is `ivector-torch inspect`."""

from ivector_torch.commands import launch

if __name__ == "__main__":
    launch("inspect")
