from typing import Annotated, Literal

from pydantic import Field

from ivector_torch.core.options import Count, Fraction, Natural, NonNegative, Positive, option_set

Normalization = Literal["mean", "sliding_mean", "warp", "mva", "heq"]


@option_set
class FrontendOptions:
    # None: 16000, or 8000 if a quarter or more of the training or adaptation audio is below 16 kHz
    sample_rate: Annotated[int, Field(ge=4000, le=192000)] | None = None
    frame_ms: Annotated[float, Field(ge=5, le=200)] = 25.0  # the length of a frame
    hop_ms: Annotated[float, Field(ge=1, le=100)] = 10.0  # from one frame to the next
    preemphasis: Fraction = 0.97  # the share of the previous sample that is subtracted, which lifts the treble
    mel_bands: Count = 30  # in the filter bank
    scale: Literal["mel", "linear"] = "mel"  # how the bands are spaced: mel or linear
    low_hz: NonNegative = 20.0  # where the lowest band starts
    high_hz: Positive | None = None  # where the highest band ends. None: 95% of half the sample rate
    denoise: NonNegative = 0.0  # this many times each band's noise floor is subtracted
    cepstra: Count = 24  # per frame, with c0
    deltas: Annotated[int, Field(ge=0, le=3)] = 2  # orders of slopes over time to append
    delta_window: Count = 2  # frames on each side of a slope
    detect_speech: bool = True  # leave out the frames without speech
    speech_margin_db: NonNegative = 6.0  # how far speech stands above the noise floor, for detection by energy
    hangover: Natural = 10  # frames kept on each side of speech, for detection by energy
    drop_quietest: Fraction = 0.0  # the share of the detected frames to leave out
    normalize: tuple[Normalization, ...] = ("mean",)  # steps from mean, sliding_mean, warp, mva and heq, in order
    window: Annotated[int, Field(ge=2, le=10000)] = 301  # frames, for sliding_mean and warp

    def __post_init__(self) -> None:
        if self.cepstra > self.mel_bands:
            raise ValueError(f"cepstra ({self.cepstra}) cannot exceed mel_bands ({self.mel_bands})")

    @property
    def dimension(self) -> int:
        return self.cepstra * (self.deltas + 1)
