"""Write one i-vector per utterance, for Kaldi and NumPy, or Kaldi's online i-vectors.

ivector-torch extract model=run/model data.eval=eval out=vectors
ivector-torch extract data.eval=eval online=true period=10 out=online
"""

from collections.abc import Iterator

import numpy as np

from ivector_torch.commands.job import AudioData, Job, JobOptions, open_job
from ivector_torch.commands.outputs import SKIPPED, required
from ivector_torch.core.errors import InputError, UnusableAudio
from ivector_torch.core.options import Count, Positive, option_set
from ivector_torch.io.lists.corpus import read_corpus
from ivector_torch.io.lists.vectors import ONLINE_FILES, ONLINE_SCP, VECTOR_FILES, write_online_vectors, write_vectors
from ivector_torch.model.analyzer import in_batches
from ivector_torch.model.extraction import embedder_fingerprint
from ivector_torch.model.stream import online_matrices
from ivector_torch.runs.dataset import Dataset, located
from ivector_torch.runs.passes import vectors_of

EXTRACTOR_ID = "final.ie.id"  # by which Kaldi's scripts check that training and decoding share an extractor
_REMEDY = "\nskip_unusable=true extracts the others"


@option_set
class Config(JobOptions):
    data: AudioData = AudioData()
    online: bool = False  # a matrix per utterance, whose rows are the i-vectors of the audio so far
    period: Count = 10  # with `online`: frames of 10 ms from one row to the next
    half_life: Positive | None = None  # with `online`: seconds of later speech after which speech counts half
    skip_unusable: bool = False  # list recordings without speech in skipped.txt instead of stopping


def run(config: Config) -> None:
    data = required(config.data.eval, "data.eval", "the audio to extract from")
    if not config.online and (config.period, config.half_life) != (Config.period, None):
        raise InputError("period and half_life need online=true")
    with open_job(config) as job:
        dataset = Dataset.of("data.eval", read_corpus(data, config.data, labels=False), job.run)
        if dataset.kind == "embeddings":
            raise InputError(f"{data}: holds vectors already, and extract reads audio or features")
        if config.online and dataset.kind != "audio":
            raise InputError(f"{data}: online=true reads audio, and not feats.scp")
        command = "extract online" if config.online else "extract"
        files = (*ONLINE_FILES, EXTRACTOR_ID) if config.online else VECTOR_FILES
        skipped = [SKIPPED] * config.skip_unusable
        job.claim_results(command, (*files, *skipped), dataset.key, config.period, config.half_life)
        _check_usable(dataset, config)  # what the headers show, before the long part
        job.finish(dataset, (_write_online if config.online else _write_whole)(job, dataset, config))


def _check_usable(dataset: Dataset, config: Config) -> None:
    has_usable = any(utterance.id not in dataset.problems for utterance in dataset.utterances)
    if not (config.skip_unusable and has_usable):
        dataset.require_all_usable(_REMEDY if has_usable else "")


def _write_whole(job: Job, dataset: Dataset, config: Config) -> str:
    """Stage the files, and say what they hold."""
    utterances, vectors = vectors_of(job.system, dataset)
    _check_usable(dataset, config)
    if job.leads:
        ids, values = [utterance.id for utterance in utterances], vectors.float().cpu().numpy()
        write_vectors(job.out.path, job.out.stage, ids, values, embedder_fingerprint(job.system))
    return f"{len(vectors):,} vectors of {vectors.shape[1]} dimensions to {job.out.path}/ivectors.*"


def _write_online(job: Job, dataset: Dataset, config: Config) -> str:
    """The same for matrices, which go to the file as they come."""
    if job.run.world.size > 1:
        raise InputError("online=true runs in one process. Split the data, and start a command for each part")
    dataset.warn_if_narrow(job.system)
    ids = [utterance.id for utterance in dataset.utterances]
    write_online_vectors(job.out.path, job.out.stage, ids, _online_matrices(job, dataset, config), config.period)
    job.out.stage(EXTRACTOR_ID).write_text(f"{embedder_fingerprint(job.system)}\n")
    _check_usable(dataset, config)
    count = sum(utterance.id not in dataset.problems for utterance in dataset.utterances)
    return f"{count:,} matrices with a row every {config.period} frames to {job.out.path / ONLINE_SCP}"


def _online_matrices(job: Job, dataset: Dataset, config: Config) -> Iterator[tuple[str, np.ndarray]]:
    decoded = dataset.map_recordings(f"online extraction, {dataset.name}", lambda recording: recording)
    for batch in in_batches(decoded, lambda pair: pair[1].seconds):
        recordings = [recording for _, recording in batch]
        try:
            matrices = list(online_matrices(job.system, recordings, config.period, config.half_life))
        except UnusableAudio as problem:  # A long recording, which comes alone, is decoded only now.
            matrices = [problem]
        for (utterance, _), matrix in zip(batch, matrices, strict=True):
            if isinstance(matrix, UnusableAudio):
                dataset.problems[utterance.id] = located(utterance, matrix)
            else:
                yield utterance.id, matrix.numpy()
