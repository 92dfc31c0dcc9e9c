from ivector_torch.io.audio.clips import Header, read_audio, read_header  # noqa: F401
