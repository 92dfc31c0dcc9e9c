"""The jobs that run a stored model over a corpus: score, extract and calibrate."""

import torch

from ivector_torch import store
from ivector_torch.backend import fit_calibration
from ivector_torch.errors import InputError
from ivector_torch.evaluation import DetectionCurve
from ivector_torch.evaluation.summary import MetricOptions, require_both_kinds
from ivector_torch.io.corpus import read_corpus
from ivector_torch.io.vectors import VECTOR_FILES, write_vectors
from ivector_torch.pipeline.build import UNCALIBRATED, UNLABELLED
from ivector_torch.pipeline.claim import MODEL, Claim
from ivector_torch.pipeline.config import CalibrateConfig, ExtractConfig, ScoreConfig
from ivector_torch.pipeline.evaluation_set import EvaluationSet
from ivector_torch.pipeline.evidence import dataset_for
from ivector_torch.pipeline.fingerprints import fingerprint, utterances_fingerprint
from ivector_torch.pipeline.outputs import RESULT_FILES, SKIPPED, list_skipped, publish, required
from ivector_torch.pipeline.run import open_run
from ivector_torch.speakers import extractor_digest
from ivector_torch.system import IVectorSystem
from ivector_torch.trials import Label

A_MODEL = "a stored model, such as RUN/model"


def score(config: ScoreConfig) -> None:
    model = required(config.model, "model", A_MODEL)
    required(config.data.eval, "data.eval", "the audio to score")
    with open_run(config) as run:
        system = IVectorSystem.load(model, run.device)
        evaluation = EvaluationSet.read(config.data, system.gender_dependent)
        stored = store.checksum(model)
        inputs = fingerprint("score", stored, evaluation.fingerprint(), config.metrics)
        run.claim(Claim("score", inputs, RESULT_FILES, [model, config.data.eval, config.data.trials], stored))
        notes = [str(note) for note in system.info.get("notes", [])]
        for note in notes:
            run.console.say(note)
        results = evaluation.score({"result": system}, config.metrics, run)
        if run.world.leads:
            publish(run.out, run.console, evaluation.trials, results, notes)


def extract(config: ExtractConfig) -> None:
    model, data = (
        required(config.model, "model", A_MODEL),
        required(config.data.eval, "data.eval", "the audio to extract from"),
    )
    with open_run(config) as run:
        system, corpus = IVectorSystem.load(model, run.device), read_corpus(data, config.data, labels=False)
        if corpus.kind == "embeddings":
            raise InputError(f"{data}: holds embeddings already")
        stored, files = store.checksum(model), (*VECTOR_FILES, *[SKIPPED] * config.skip_unusable)
        inputs = fingerprint("extract", stored, utterances_fingerprint(corpus.utterances))
        run.claim(Claim("extract", inputs, files, [model], stored))
        dataset, remedy = dataset_for("data.eval", corpus, [system], run), "\nskip_unusable=true extracts the others"
        if not config.skip_unusable:
            dataset.require_all_usable(remedy)  # what the headers show, before the long part
        (vectors,) = dataset.extract(system.extractors, finish=lambda shard, items: [system.vectors(items)])
        if not (config.skip_unusable and dataset.usable):
            dataset.require_all_usable(remedy if dataset.usable else "")
        if run.world.leads:
            ids, out = [utterance.id for utterance in dataset.usable], run.out
            write_vectors(out.path, out.stage, ids, vectors.float().cpu().numpy(), extractor_digest(system))
            list_skipped(out, run.console, list(dataset.problems.values()))
            out.commit()
            run.console.say(f"Wrote {len(vectors):,} vectors of {vectors.shape[1]} dimensions to {out.path}/ivectors.*")


def calibrate(config: CalibrateConfig) -> None:
    model = required(config.model, "model", A_MODEL)
    required(config.data.eval, "data.eval", "labelled audio from where the system will run")
    with open_run(config) as run:
        system = IVectorSystem.load(model, run.device)
        evaluation = EvaluationSet.read(config.data, system.gender_dependent)
        is_target = torch.from_numpy(require_both_kinds(evaluation.trials) == Label.TARGET)
        inputs = fingerprint("calibrate", store.checksum(model), evaluation.fingerprint(), config.prior)
        run.claim(Claim("calibrate", inputs, RESULT_FILES, [model, config.data.eval], inputs, stores_model=True))
        results = evaluation.score({"result": system}, MetricOptions(resamples=0), run)
        if not run.world.leads:
            return
        scores = torch.from_numpy(results[0].scores[evaluation.trials.bona_fide])
        calibration = fit_calibration(scores, is_target, config.prior)
        new, scale, offset = system.recalibrated(calibration), float(calibration.weights), float(calibration.offset)
        new.info["notes"] = [note for note in system.info.get("notes", []) if note not in (UNCALIBRATED, UNLABELLED)]
        new.info["fingerprint"] = inputs
        run.out.commit(new)
        before, after = DetectionCurve(scores, is_target), DetectionCurve(scale * scores + offset, is_target)
        run.console.say(f"Scores become {scale:.4g} × score {offset:+.4g}.")
        run.console.say(
            f"Cllr here: {before.cllr():.3f} before, {after.cllr():.3f} after, {after.min_cllr():.3f} at best."
        )
        run.console.say(f"Stored the model in {run.out.path / MODEL}")
