"""`python -m ivector_torch.fuse`, which is `ivector-torch fuse`."""

from ivector_torch.commands import launch

if __name__ == "__main__":
    launch("fuse")
