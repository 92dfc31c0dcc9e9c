"""The jobs about single speakers: enroll, verify and identify."""

import math
from pathlib import Path

from ivector_torch.errors import InputError, first_few
from ivector_torch.io.atomic import followed, locked, require_writable
from ivector_torch.io.corpus import read_corpus
from ivector_torch.io.folders import require_outside_models
from ivector_torch.memory import choose_device
from ivector_torch.pipeline.apply import A_MODEL
from ivector_torch.pipeline.config import EnrollConfig, IdentifyConfig, ListeningConfig, VerifyConfig
from ivector_torch.pipeline.console import Console, format_table
from ivector_torch.pipeline.evidence import dataset_for, gather_evidence
from ivector_torch.pipeline.outputs import as_tuple, required
from ivector_torch.pipeline.run import open_run
from ivector_torch.speakers import Speakers, source_name
from ivector_torch.system import IVectorSystem

A_SPEAKERS_FILE = "the file of enrolled speakers"


def enroll(config: EnrollConfig) -> None:
    model, path = required(config.model, "model", A_MODEL), required(config.speakers, "speakers", A_SPEAKERS_FILE)
    if not config.remove:
        required(config.data.enroll, "data.enroll", "the audio to enrol")
    require_outside_models(path, f"speakers={path}")
    require_writable(path)
    lock = followed(path).with_name(f".{followed(path).name}.lock")  # the same through any link
    with open_run(config) as run:
        system, added = IVectorSystem.load(model, run.device), None
        if config.data.enroll:
            corpus = read_corpus(
                Path(config.data.enroll).expanduser(), config.data, not config.name, system.gender_dependent
            )
            names = [config.name or utterance.speaker or "" for utterance in corpus.utterances]
            if unnamed := [u.id for u, name in zip(corpus.utterances, names, strict=True) if not name]:
                raise InputError(f"{corpus.path}: no speaker for {first_few(unnamed)}. If it is one speaker, set name=")
            (evidence,) = gather_evidence(dataset_for("data.enroll", corpus, [system], run), [system])
            added = names, evidence, [source_name(utterance.source) for utterance in corpus.utterances]
        if not run.world.leads:
            return
        # Two commands at once must not lose each other's speakers.
        with locked(lock, f"{path}: another command is changing it", patience=60):
            speakers = Speakers.load(path, system) if path.exists() or config.remove else Speakers(system)
            speakers.remove(*as_tuple(config.remove))
            if added:
                speakers.add(*added)
            speakers.save(path, overwrite=True)
        run.console.say(f"{path} holds {len(speakers):,} speakers: {first_few(speakers.names)}")


def _load(config: ListeningConfig) -> tuple[IVectorSystem, Path]:
    model, test = required(config.model, "model", A_MODEL), required(config.test, "test", "the recording to test")
    return IVectorSystem.load(model, choose_device(config.device)), test


def verify(config: VerifyConfig) -> None:
    enrolled = as_tuple(config.enroll)
    if not enrolled or (config.speakers and len(enrolled) > 1):
        raise InputError(
            "enroll is missing: it names recordings of the speaker, or with speakers= one enrolled speaker"
        )
    system, test = _load(config)
    if config.speakers:
        score = Speakers.load(Path(config.speakers).expanduser(), system).verify(
            enrolled[0], test, channel=config.channel
        )
    else:
        score = system.verify([Path(path).expanduser() for path in enrolled], test, channel=config.channel)
    if not system.calibrated:
        print(f"score: {score:.4f}\nThe scores are not calibrated, so there is no decision.")
        return
    log_odds = score - system.threshold(config.prior)
    decision, probability = "same speaker" if log_odds >= 0 else "different speakers", (1 + math.tanh(log_odds / 2)) / 2
    print(f"log-likelihood ratio: {score:.4f}")
    print(f"decision: {decision} (the same with probability {probability:.3f}, at a prior of {config.prior:g})")


def identify(config: IdentifyConfig) -> None:
    path = required(config.speakers, "speakers", A_SPEAKERS_FILE)
    system, test = _load(config)
    found = Speakers.load(path, system).identify(test, config.top, config.unknown_prior, channel=config.channel)
    rows = [
        [one.name, f"{one.score:.2f}", "" if one.probability is None else f"{one.probability:.3f}"]
        for one in found.ranking
    ]
    if found.unknown_probability is None:
        verdict = "The scores are not calibrated, so this is only the closest speaker."
    else:
        verdict = f"None of them, with probability {found.unknown_probability:.3f}."
    table = format_table([["enrolled", "score", "probability"], *rows])
    Console().say(f"speaker: {found.speaker or 'unknown'}\n\n{table}\n\n{verdict}")
