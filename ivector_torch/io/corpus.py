"""Corpora as lists of utterances with their speakers. No audio is read here."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ivector_torch.core.errors import InputError, first_few
from ivector_torch.core.options import Natural, option_set
from ivector_torch.io import listings
from ivector_torch.io.audio import AUDIO_SUFFIXES, Clip, is_audio
from ivector_torch.io.folder import from_folder
from ivector_torch.io.listings import read_keyed
from ivector_torch.io.manifest import from_manifest
from ivector_torch.io.sources import GENDERS, KINDS, Utterance
from ivector_torch.io.table import listed

EMBEDDING_FILES = ("ivector.scp", "xvector.scp", "ivectors.npz", "ivectors.scp", "xvectors.scp", "embeddings.npz")


@option_set
class ReadingOptions:
    channel: Natural | None = None  # of recordings with several, from 0, where no list names a channel or side
    allow_commands: bool = False  # run all of wav.scp's shell commands; otherwise only plain conversions are read
    use_features: bool = False  # read feats.scp even where there is a wav.scp


@dataclass(frozen=True)
class Corpus:
    path: Path
    utterances: list[Utterance]

    @property
    def folder(self) -> Path:
        """Where utt2spk, trials and enroll are."""
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def kind(self) -> str:
        """audio, features or embeddings."""
        return KINDS[type(self.utterances[0].source)]

    @property
    def labelled(self) -> bool:
        return any(utterance.speaker is not None for utterance in self.utterances)

    def subset(self, utterances: Iterable[Utterance]) -> "Corpus":
        return Corpus(self.path, list(utterances))


def read_corpus(
    path: Path,
    options: ReadingOptions | None = None,
    labels: bool = True,
    genders: bool = False,
    must_exist: bool = True,
) -> Corpus:
    """Without `labels`, no file of speakers is opened. Without `must_exist`, a list may name audio that is missing."""
    options = options or ReadingOptions()
    corpus = Corpus(path, _utterances(path, options, labels, must_exist))
    folder, utterances = corpus.folder, corpus.utterances
    if labels and (folder / "utt2spk").exists() and (path.is_dir() or corpus.kind == "embeddings"):
        table = read_keyed(folder / "utt2spk", "utterance speaker")
        speakers = dict(zip(map(listed, table.text(0)), table.text(1), strict=True))
        if missing := [u.id for u in utterances if listed(u.id) not in speakers]:
            raise InputError(f"{table.path}: no speaker for {len(missing):,} utterances: {first_few(missing)}")
        utterances = [u._replace(speaker=speakers[listed(u.id)]) for u in utterances]
    if labels and genders and (folder / "spk2gender").exists():
        known = _genders(folder / "spk2gender")
        if missing := sorted({u.speaker for u in utterances if u.speaker and listed(u.speaker) not in known}):
            raise InputError(f"{folder / 'spk2gender'}: no gender for {len(missing):,} speakers: {first_few(missing)}")
        utterances = [u._replace(gender=known.get(listed(u.speaker or ""))) for u in utterances]
    if options.channel is not None:
        utterances = [with_channel(utterance, options.channel) for utterance in utterances]
    return corpus.subset(utterances)


def with_channel(utterance: Utterance, channel: int) -> Utterance:
    """Choose a channel, unless one is chosen already."""
    clip = utterance.source
    if isinstance(clip, Clip) and clip.channel is None:
        return utterance._replace(source=clip._replace(channel=channel))
    return utterance


def _utterances(path: Path, options: ReadingOptions, labels: bool, must_exist: bool) -> list[Utterance]:
    if not path.exists():
        raise InputError(f"{path}: no such data directory, folder of audio, manifest or file of embeddings")
    if not path.is_dir():
        if path.name in ("wav.scp", "feats.scp"):
            raise InputError(f"{path}: give the data directory itself, {path.parent}")
        if path.suffix.lower() in (".scp", ".ark", ".npz"):
            return listings.from_embeddings(path)
        if is_audio(path):
            return [Utterance(path.name, Clip(str(path.absolute())))]
        return from_manifest(path, labels, must_exist)
    if options.use_features or ((path / "feats.scp").exists() and not (path / "wav.scp").exists()):
        return listings.from_feats_scp(path)
    if (path / "wav.scp").exists():
        return listings.from_wav_scp(path, options.allow_commands, must_exist)
    if audio := from_folder(path, labels):
        return audio
    if embeddings := next((path / name for name in EMBEDDING_FILES if (path / name).exists()), None):
        return listings.from_embeddings(embeddings)
    raise InputError(f"{path}: has no wav.scp, feats.scp, embeddings or audio files ({', '.join(AUDIO_SUFFIXES)})")


def _genders(path: Path) -> dict[str, str]:
    table = read_keyed(path, "speaker gender")
    genders = [GENDERS.get(word.lower(), "") for word in table.text(1)]
    table.require(np.array(genders) != "", "the gender m or f")
    return dict(zip(map(listed, table.text(0)), genders, strict=True))
