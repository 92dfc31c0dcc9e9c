"""Make a Kaldi data directory from your own copy of VoxCeleb or LibriSpeech. No audio is copied.

    python scripts/prepare_corpus.py voxceleb VOX/dev/wav data/vox-dev --meta vox1_meta.csv
    python scripts/prepare_corpus.py voxceleb VOX/wav data/vox-test --trials veri_test2.txt
    python scripts/prepare_corpus.py voxceleb VOX/wav data/vox-train --without-speakers-of veri_test2.txt
    python scripts/prepare_corpus.py librispeech LibriSpeech/test-clean data/test-clean --make-trials

It writes wav.scp, utt2spk, spk2gender where the genders are known, and trials if asked. VoxCeleb2's .m4a files
must first be converted to WAV or FLAC.
"""

import argparse
import random
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from ivector_torch.core.errors import InputError, first_few
from ivector_torch.core.trials import Label
from ivector_torch.io.atomic import replacing
from ivector_torch.io.lists.corpus import Utterance, read_corpus
from ivector_torch.io.lists.table import listed
from ivector_torch.io.lists.trials import read_trials

TARGETS_EACH, NONTARGETS_EACH = 10, 100  # per utterance, with --make-trials


def read_utterances(corpus: str, audio: Path) -> list[Utterance]:
    """Both corpora are laid out as speaker/session/file."""
    utterances = read_corpus(audio).utterances
    if odd := [u.id for u in utterances if u.id.count("/") != 2]:
        raise InputError(f"{audio}: expected speaker/session/file below it, found {first_few(odd)}")
    if corpus == "librispeech":
        return [u._replace(id=Path(u.id).stem) for u in utterances]
    return [u._replace(id=str(Path(u.id).with_suffix(".wav"))) for u in utterances]  # as the trial lists spell them


def read_genders(path: Path) -> dict[str, str]:
    """From SPEAKERS.TXT or vox*_meta.csv: a line starts with the speaker, and one of its fields is the gender."""
    genders = {}
    for line in path.read_text("utf-8-sig").splitlines():
        speaker, *fields = (field.strip(' "') for field in re.split(r"[|\t,;]", line))
        if found := [field.lower() for field in fields if field.lower() in ("m", "f")]:
            genders[speaker] = found[0]
    return genders


def make_trials(utterances: list[Utterance], genders: dict[str, str]) -> Iterator[str]:
    """A seeded sample: targets from another session, and impostors of the same gender."""
    generator, by_speaker, by_gender = random.Random(0), defaultdict(list), defaultdict(list)
    for utterance in utterances:
        by_speaker[utterance.speaker].append(utterance)
        by_gender[genders.get(utterance.speaker)].append(utterance)
    for one in utterances:
        session, peers = Path(one.source.path).parent, by_gender[genders.get(one.speaker)]
        same = [other for other in by_speaker[one.speaker] if Path(other.source.path).parent != session]
        for other in generator.sample(same, min(TARGETS_EACH, len(same))):
            yield f"{listed(one.id)} {listed(other.id)} target"
        for other in generator.sample(peers, min(NONTARGETS_EACH, len(peers))):
            if other.speaker != one.speaker:
                yield f"{listed(one.id)} {listed(other.id)} nontarget"


def prepare(arguments: argparse.Namespace) -> None:
    utterances, files = read_utterances(arguments.corpus, arguments.audio), {}
    if arguments.without_speakers_of:
        held = read_trials(arguments.without_speakers_of)
        speakers = {re.split("[/-]", name)[0] for name in held.enroll.names + held.test.names}
        utterances = [u for u in utterances if u.speaker not in speakers]
    if arguments.trials:
        trials = read_trials(arguments.trials)
        used = {*trials.enroll.names, *trials.test.names}
        utterances = [u for u in utterances if listed(u.id) in used]
        if missing := sorted(used - {listed(u.id) for u in utterances}):
            raise InputError(
                f"{arguments.trials}: {len(missing):,} files are not in {arguments.audio}: {first_few(missing)}"
            )
        keys = (
            [""] * len(trials)
            if trials.labels is None
            else [{Label.TARGET: " target", Label.SPOOF: " spoof"}.get(k, " nontarget") for k in trials.labels]
        )
        files["trials"] = [trials.describe(trial) + key for trial, key in enumerate(keys)]
    if not utterances:
        raise InputError(f"{arguments.audio}: no utterance is left")
    speakers, genders = sorted({u.speaker for u in utterances}), {}
    beside = arguments.audio.absolute().parent / "SPEAKERS.TXT"
    if meta := arguments.meta or (beside.exists() and beside):
        genders = read_genders(meta)
        if missing := [speaker for speaker in speakers if speaker not in genders]:
            raise InputError(f"{meta}: no gender for {len(missing):,} speakers: {first_few(missing)}")
        files["spk2gender"] = [f"{listed(speaker)} {genders[speaker]}" for speaker in speakers]
    if arguments.make_trials:
        files["trials"] = list(make_trials(utterances, genders))
    files["wav.scp"] = sorted(f"{listed(u.id)} {u.source.path}" for u in utterances)
    files["utt2spk"] = sorted(f"{listed(u.id)} {listed(u.speaker)}" for u in utterances)
    if arguments.out.exists() and any(arguments.out.iterdir()):
        raise InputError(f"{arguments.out}: is not empty; choose a new folder")
    with ExitStack() as stack:
        for name, lines in files.items():
            stack.enter_context(replacing(arguments.out / name)).write_text(
                "".join(f"{line}\n" for line in lines), "utf-8"
            )
    print(f"{arguments.out}: {len(utterances):,} utterances, {len(speakers):,} speakers: {', '.join(sorted(files))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", choices=["voxceleb", "librispeech"])
    parser.add_argument("audio", type=Path, help="the folder that holds the speakers' folders")
    parser.add_argument("out", type=Path)
    parser.add_argument("--meta", type=Path, help="the corpus's table of speakers (default: SPEAKERS.TXT beside AUDIO)")
    parser.add_argument("--without-speakers-of", type=Path, metavar="TRIALS", help="leave out a trial list's speakers")
    trials = parser.add_mutually_exclusive_group()
    trials.add_argument("--trials", type=Path, help="keep only this list's utterances, and copy the list")
    trials.add_argument("--make-trials", action="store_true")
    try:
        prepare(parser.parse_args())
    except (InputError, OSError, UnicodeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
