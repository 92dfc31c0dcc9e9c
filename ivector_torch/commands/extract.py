"""Write one i-vector per utterance, as a Kaldi archive and as NumPy arrays.

ivector-torch extract model=RUN/model data.eval=EVAL out=DIR
"""

from dataclasses import field

from ivector_torch.commands.claim import Claim
from ivector_torch.commands.fingerprints import fingerprint
from ivector_torch.commands.job import A_MODEL, JobOptions, open_job
from ivector_torch.commands.outputs import SKIPPED, list_skipped, required
from ivector_torch.commands.score import EvalData
from ivector_torch.core.errors import InputError
from ivector_torch.core.options import option_set
from ivector_torch.io.corpus import read_corpus
from ivector_torch.io.vectors import VECTOR_FILES, write_vectors
from ivector_torch.runs.dataset import Dataset
from ivector_torch.runs.passes import vectors_of
from ivector_torch.systems import store

_REMEDY = "\nskip_unusable=true extracts the others"


@option_set
class Config(JobOptions):
    data: EvalData = field(default_factory=EvalData)
    skip_unusable: bool = False  # list recordings without speech in skipped.txt instead of stopping
    overwrite: bool = False  # replace other vectors in `out`


def run(config: Config) -> None:
    model = required(config.model, "model", A_MODEL)
    data = required(config.data.eval, "data.eval", "the audio to extract from")
    with open_job(config) as job:
        system, out, console = job.load(config.model), job.out, job.run.console
        dataset = Dataset.of("data.eval", read_corpus(data, config.data, labels=False), job.run)
        if dataset.kind == "embeddings":
            raise InputError(f"{data}: holds embeddings already")
        stored, files = store.checksum(model), (*VECTOR_FILES, *[SKIPPED] * config.skip_unusable)
        job.claim(Claim("extract", fingerprint("extract", stored, dataset.key), files, [model], stored))
        if not config.skip_unusable:
            dataset.require_all_usable(_REMEDY)  # what the headers show, before the long part
        utterances, vectors = vectors_of(system, dataset)
        if not (config.skip_unusable and utterances):
            dataset.require_all_usable(_REMEDY if utterances else "")
        if job.run.world.leads:
            ids, values = [utterance.id for utterance in utterances], vectors.float().cpu().numpy()
            write_vectors(out.path, out.stage, ids, values, system.embedder_fingerprint())
            list_skipped(out, console, list(dataset.problems.values()))
            out.commit()
            console.say(f"Wrote {len(vectors):,} vectors of {vectors.shape[1]} dimensions to {out.path}/ivectors.*")
