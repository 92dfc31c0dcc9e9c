"""`python -m ivector_torch COMMAND`, which is `ivector-torch COMMAND`."""

from ivector_torch.commands import main

if __name__ == "__main__":
    main()
