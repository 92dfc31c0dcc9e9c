"""`python -m ivector_torch.cluster`, which is `ivector-torch cluster`."""

from ivector_torch.commands import launch

if __name__ == "__main__":
    launch("cluster")
