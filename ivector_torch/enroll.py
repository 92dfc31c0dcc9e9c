"""`python -m ivector_torch.enroll`, which is `ivector-torch enroll`."""

from ivector_torch.commands import launch

if __name__ == "__main__":
    launch("enroll")
