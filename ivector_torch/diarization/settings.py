"""The one configuration of diarization."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Settings:
    """Chosen on the development conversations of docs/diarization.md. scripts/tune_diarization.py searches again."""

    cell_seconds: float = 0.5  # Speech is cut into cells of about this length, and each cell gets one speaker.
    window_seconds: float = 1.4  # A cell's vector comes from the cells whose middles lie in a window around its own.
    pause_seconds: float = 0.15  # A longer pause ends a window, and is a likely place for another speaker to begin.
    emphasis: float = 0.5  # Each direction of the PLDA is scaled by its between-speaker variance to this power.

    block_seconds: float = 150.0  # So much speech is clustered at once. The speakers of the blocks are then linked.
    initial_seconds: float = 5.0  # A block starts with a cluster for every so much speech.
    kept_per_round: float = 0.7  # Between two runs of VBx, merges leave at least this share of the clusters.
    # The mean of n seconds of one voice lies at a squared distance of about noise_seconds / n from the true voice.
    noise_seconds: float = 1.0
    least_distance: float = 0.24  # Clusters merge if their squared distance, less that noise, is below this,
    split_distance: float = 6.0  # plus this over the dimension: in few dimensions, halves of one voice lie far apart.
    # With less speech than is ample they do too, so this times (1 / seconds − 1 / ample_seconds) is also added.
    short_distance: float = 5.0
    ample_seconds: float = 20.0
    linking_distance: float = 0.16  # The same across blocks, where no search for a split has widened the distances.
    least_share: float = 0.03  # Of a block's speech. A smaller cluster is mostly a repeated word, and not a voice.

    iterations: int = 2  # Of VBx, in each run.
    evidence_per_second: float = 60.0  # This scales the log-likelihoods, as VBx's F_A does.
    prior_seconds: float = 2.0  # The prior on a voice weighs as much as this much speech, as VBx's F_B / F_A does.
    stay_in_speech: float = 0.98  # The probability that a cell keeps the last speaker; otherwise one is drawn anew.
    stay_over_pause: float = 0.8

    # Voices closer than this are scored by the whole system, each on a sample. They merge if the log-likelihood ratio
    # reaches the least one, which grows with their distance beyond `least_distance`.
    doubtful_distance: float = 0.48
    sample_seconds: float = 15.0
    least_ratio: float = -0.5
    ratio_per_distance: float = 25.0
    uncalibrated_distance: float = 0.31  # For a system without such ratios, voices merge below this.
    single_view_share: float = 0.8  # Voices lie closer in a system with one view, so its distances are this share.

    bridged_seconds: float = 1.3  # A turn goes on through a pause of up to this length.
    margin_seconds: float = 0.1  # A turn reaches so far into the pauses around it.

    def for_single_view(self) -> "Settings":
        names = "least_distance", "linking_distance", "doubtful_distance", "uncalibrated_distance"
        return replace(self, **{name: self.single_view_share * getattr(self, name) for name in names})
