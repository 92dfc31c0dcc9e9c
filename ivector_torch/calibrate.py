"""`python -m ivector_torch.calibrate`, which is `ivector-torch calibrate`."""

from ivector_torch.commands import launch

if __name__ == "__main__":
    launch("calibrate")
