"""`python -m ivector_torch.score`, which is `ivector-torch score`."""

from ivector_torch.commands import launch

if __name__ == "__main__":
    launch("score")
