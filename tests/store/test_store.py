"""A stored model scores the same everywhere, and replacing a model or an enrolment file harms nothing else."""

import json
import os
import pickle
import resource
import stat
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from helpers import ROOT, close, speaker_vectors
from make_stored_fixture import AUDIO, STORED, load_fixture, scores_of_parts

from ivector_torch import InputError, IVectorSystem, Speakers
from ivector_torch.backend import BackendOptions, NormOptions, ScoreNorm, fit_backend, fit_norm
from ivector_torch.model.embedders import PrecomputedEmbedder
from ivector_torch.model.views import Subsystem
from ivector_torch.runs.run import Cache, Entry
from ivector_torch.store import models as store

BACK_ENDS = {  # with 12 speakers in 20 dimensions, PLDA has repeated eigenvalues, or zero ones
    "smoothed": (BackendOptions(), {}),
    "unsmoothed": (BackendOptions(smoothing=0), {}),
    "plda cosine": (BackendOptions(scoring="cosine"), {}),
    "factors": (BackendOptions(kind="factor_plda", lda_dim=8), {}),
    "factors cosine": (BackendOptions(kind="factor_plda", scoring="cosine", length="radial"), {}),
    "kaldi": (BackendOptions(smoothing=0), {"renormalize": True}),
    "cosine": (BackendOptions(kind="cosine", lda_dim=8), {}),
    "svm": (BackendOptions(kind="svm", lda_dim=8), {}),
}


def small_system(kind="smoothed", method="as"):
    """With its training embeddings and labels."""
    (options, changes), (vectors, labels) = BACK_ENDS[kind], speaker_vectors(12, 4, 20)
    scorer = fit_backend(vectors, labels, options).replace(**changes)
    norm = fit_norm(scorer, vectors, labels, NormOptions(method=method, top=10))
    return IVectorSystem([Subsystem(PrecomputedEmbedder(20), scorer, norm)]), vectors, labels


def scores(system, vectors):
    evidence = system.embeddings(vectors[:8] + 0.3)
    return system.score(system.enroll(evidence, torch.tensor([0, 0, 0, 1, 2, 3, 3, 4])), evidence)


def use_another_lapack(monkeypatch):
    """Its eigenvectors are as right, but have other signs and span repeated eigenvalues in another way."""
    eigh = torch.linalg.eigh

    def other(matrix):
        rotation = torch.linalg.qr(torch.randn_like(matrix)).Q
        values, vectors = eigh(rotation.T @ matrix @ rotation)
        return values, rotation @ vectors

    monkeypatch.setattr(torch.linalg, "eigh", other)


@pytest.mark.parametrize("method", ["as", "zt"])
@pytest.mark.parametrize("kind", BACK_ENDS)
def test_scores_do_not_depend_on_the_eigenvectors(kind, method, tmp_path, monkeypatch, device):
    system, vectors, _ = small_system(kind, method)
    expected = scores(system, vectors)
    system.save(tmp_path / "model")
    use_another_lapack(monkeypatch)
    close(scores(IVectorSystem.load(tmp_path / "model", device), vectors), expected, 1e-6)


def test_no_stored_type_depends_on_the_eigenvectors(monkeypatch):
    use_another_lapack(monkeypatch)
    folder = STORED / f"version{store.FORMAT_VERSION}"
    found = scores_of_parts(load_fixture(folder))
    assert found == pytest.approx(json.loads((folder / "scores.json").read_text()), rel=5e-3, abs=1e-3)


@pytest.mark.parametrize("method", ["as", "zt"])
@pytest.mark.parametrize("kind", list(BACK_ENDS)[:6])
def test_a_version_1_cohort_scores_as_it_did_and_then_keeps_its_scores(kind, method, tmp_path, monkeypatch, device):
    system, vectors, _ = small_system(kind, method)
    expected, (part,) = scores(system, vectors), system.subsystems
    models, probes, moments = part.norm.cohort(part.scorer)
    (scorer, norm), tensors = store.take_apart(
        [part.scorer, ScoreNorm(part.norm.options, models, probes, None, moments)]
    )
    tree, content = [{"extractor": None, "scorer": scorer, "norm": norm}], safetensors.torch.save(tensors)
    description = {"format": store.FORMAT, "format_version": 1, "tensors": "model.safetensors", "info": {}}
    description |= {"crc32": zlib.crc32(content), "subsystems": tree, "subsystems_crc32": store._checksum(tree)}
    (tmp_path / "model.json").write_text(json.dumps(description)), (tmp_path / "model.safetensors").write_bytes(content)
    loaded = IVectorSystem.load(tmp_path)
    use_another_lapack(monkeypatch)
    close(scores(loaded.to(device), vectors), expected, 1e-6)
    loaded.save(tmp_path, overwrite=True)
    close(scores(IVectorSystem.load(tmp_path), vectors), expected, 1e-6)


def test_the_cohort_follows_a_changed_back_end():
    system, vectors, labels = small_system(method="zt")
    before, (part,) = scores(system, vectors), system.subsystems
    changed = part.scorer.replace(within=part.scorer.within + torch.rand(20).diag())
    expected = scores(
        IVectorSystem(
            [Subsystem(PrecomputedEmbedder(20), changed, fit_norm(changed, vectors, labels, part.norm.options))]
        ),
        vectors,
    )
    close(scores(IVectorSystem([part.replace(scorer=changed)]), vectors), expected, 1e-9)
    assert (expected - before).abs().max() > 0.05


def test_prepared_speakers_follow_a_new_eigenbasis(monkeypatch):
    system, vectors, _ = small_system()
    speakers = Speakers(system)
    speakers.enroll("a", vectors[:3])
    expected = speakers.identify(vectors[3]).ranking[0].score
    use_another_lapack(monkeypatch)
    system.to("cpu")
    for same in (speakers, pickle.loads(pickle.dumps(speakers))):
        assert same.identify(vectors[3]).ranking[0].score == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda part: part["scorer"].update(type="HeavyTailedPLDA"),
        lambda part: part["scorer"].update(freedom=3),
        lambda part: part["scorer"].update(scoring="pairwise"),
        lambda part: part["norm"]["options"].update(method="tas"),
        lambda part: part["norm"]["options"].update(margin=1),
    ],
)
def test_a_model_from_a_newer_release_says_so(change, tmp_path):
    small_system()[0].save(tmp_path)
    description = store.read_description(tmp_path)
    change(description["system"]["subsystems"][0])
    description["system_crc32"] = store._checksum(description["system"])
    (tmp_path / "model.json").write_text(json.dumps(description))
    with pytest.raises(InputError, match="needs a newer release"):
        IVectorSystem.load(tmp_path)


def test_enrolments_from_a_newer_release_say_so(tmp_path):
    metadata = {"format": "ivector_torch speakers", "format_version": "99"}
    safetensors.torch.save_file({"voices": torch.ones(1)}, tmp_path / "new", metadata)
    with pytest.raises(InputError, match="needs a newer release"):
        Speakers.load(tmp_path / "new", small_system()[0])


def test_loading_while_others_save_gives_one_of_their_models(tmp_path):
    systems = [small_system()[0] for _ in range(3)]
    systems[0].save(tmp_path)

    def keep_saving(own):
        for system in own * 15:
            system.save(tmp_path, overwrite=True)

    with ThreadPoolExecutor(2) as pool:
        saving, seen = [pool.submit(keep_saving, own) for own in (systems[:2], systems[1:])], set()
        while not all(job.done() for job in saving):
            seen.add(IVectorSystem.load(tmp_path).scorer.fingerprint())
    assert [job.result() for job in saving] == [None, None]
    assert seen and seen <= {system.scorer.fingerprint() for system in systems}


def test_a_model_that_is_replaced_between_its_two_files_is_read_again(tmp_path, monkeypatch):
    old, new, read = small_system()[0], small_system()[0], store.read_description
    old.save(tmp_path)

    def read_then_replace(folder):
        monkeypatch.setattr(store, "read_description", read)
        description = read(folder)
        new.save(folder, overwrite=True)
        return description

    monkeypatch.setattr(store, "read_description", read_then_replace)
    assert IVectorSystem.load(tmp_path).scorer.fingerprint() == new.scorer.fingerprint()


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_model_keeps_its_link_and_modes_and_a_read_only_one_is_refused(tmp_path):
    old, new, real, link = small_system()[0], small_system()[0], tmp_path / "real", tmp_path / "link"
    link.symlink_to(real)
    old.save(link)
    for path in real.iterdir():
        path.chmod(0o600)
    new.save(link, overwrite=True)
    assert link.is_symlink() and [mode(path) for path in real.glob("model.*")] == [0o600, 0o600]
    for path in [*real.glob("model.*"), real]:
        path.chmod((before := mode(path)) & 0o555)
        with pytest.raises(InputError, match="read-only"):
            old.save(link, overwrite=True)
        path.chmod(before)
    (tmp_path / "links").mkdir()
    for path in real.glob("model.*"):
        (tmp_path / "links" / path.name).symlink_to(path)
    with pytest.raises(InputError, match="is a link"):
        old.save(tmp_path / "links", overwrite=True)
    for save in (old.save, Speakers(old).save):
        with pytest.raises(InputError, match="inside the stored model"):
            save(link / "inner")
    assert IVectorSystem.load(real).scorer.fingerprint() == new.scorer.fingerprint()


def test_a_cache_entry_has_the_umasks_mode_and_a_failed_write_names_its_cause(tmp_path):
    cache, entry, umask = Cache(tmp_path), Entry({"values": torch.ones(10_000)}), os.umask(0o002)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        cache.put("shared", entry)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        with pytest.raises(OSError) as failure:
            cache.put("large", entry)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        os.umask(umask)
    assert "File too large" in str(failure.value) and str(tmp_path) in str(failure.value)
    assert {path.name: mode(path) for path in tmp_path.iterdir()} == {"shared.safetensors": 0o664}


FORKING = """
import multiprocessing, sys, torch
from ivector_torch import IVectorSystem

torch.set_num_threads(2)
system = IVectorSystem.load(sys.argv[1])
torch.ones(10**6).exp()  # OpenMP's threads start, as they do when a large model loads

def verify(_):
    return system.verify(*sys.argv[2:]) * float(torch.ones(10**6).exp().log().mean())

with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map_async(verify, range(2)).get(60), verify(0), torch.get_num_threads())
"""


def test_a_forked_pool_can_use_a_loaded_model():
    line = [sys.executable, "-c", FORKING, STORED / "version1-shortlists/model", *AUDIO]
    *found, threads = map(float, subprocess.run(line, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout.split())
    assert found == pytest.approx([found[-1]] * 3, abs=1e-3) and threads == 2
