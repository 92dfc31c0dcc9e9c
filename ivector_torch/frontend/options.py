from typing import Annotated, Literal

from pydantic import Field

from ivector_torch.options import Count, Fraction, Natural, NonNegative, Positive, option_set

Normalization = Literal["mean", "sliding_mean", "warp", "mva", "heq"]


@option_set
class FrontendOptions:
    # None: 8000 if any training audio is below 16 kHz, else 16000
    sample_rate: Annotated[int, Field(ge=4000, le=192000)] | None = None
    frame_ms: Annotated[float, Field(ge=5, le=200)] = 25.0
    hop_ms: Annotated[float, Field(ge=1, le=100)] = 10.0
    preemphasis: Fraction = 0.97
    mel_bands: Count = 30
    scale: Literal["mel", "linear"] = "mel"  # how the bands are spaced
    low_hz: NonNegative = 20.0
    high_hz: Positive | None = None  # None: 95% of half the sample rate
    denoise: NonNegative = 0.0  # this many times each band's noise floor is subtracted
    cepstra: Count = 24  # c0 included
    deltas: Annotated[int, Field(ge=0, le=3)] = 2
    delta_window: Count = 2  # frames on each side
    detect_speech: bool = True
    speech_margin_db: NonNegative = 6.0  # above the noise floor
    hangover: Natural = 10  # frames kept on each side of speech
    drop_quietest: Fraction = 0.0  # share of the detected frames
    normalize: tuple[Normalization, ...] = ("mean",)  # applied in order, to the selected frames
    window: Annotated[int, Field(ge=2, le=10000)] = 301  # frames, for sliding_mean and warp

    def __post_init__(self) -> None:
        if self.cepstra > self.mel_bands:
            raise ValueError(f"cepstra ({self.cepstra}) cannot exceed mel_bands ({self.mel_bands})")

    @property
    def dimension(self) -> int:
        return self.cepstra * (self.deltas + 1)
