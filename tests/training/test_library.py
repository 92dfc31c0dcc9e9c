"""Training, adapting, calibrating and fine-tuning from Python, on one view and on the fused default."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import reference
import soundfile
import torch
from helpers import ROOT, array, close, compose, scores_of, speaker_vectors, train_with

from ivector_torch import Frames, InputError, IVectorSystem, Speakers
from ivector_torch.core.options import CONF
from ivector_torch.evaluation import eer
from ivector_torch.gmm import collect_statistics
from ivector_torch.model.extraction import analyzer_of
from ivector_torch.model.scoring import marked_calibrated, recalibrated
from ivector_torch.training.recipe import expand_groups, keys_of, recipe_of

ONE_VIEW = {"ubm.components": 16, "tv.rank": 20, "augmentation": 0, "speech_detector": "energy"}
LABELS = torch.arange(10).repeat_interleave(4)  # of `recordings`


@pytest.fixture(params=["trained", "trained_default"])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def system(folder, device):
    return IVectorSystem.load(folder / "model", device)


@pytest.fixture(scope="module")
def source(corpus):
    """Paths, their samples and their speakers."""
    paths = sorted((corpus / "source").glob("*/*.wav"))
    return paths, [torch.from_numpy(soundfile.read(p, dtype="int16")[0]) for p in paths], [p.parent.name for p in paths]


def all_pairs(system, recordings):
    first, second = torch.triu_indices(len(recordings), len(recordings), 1)
    return system.compare(recordings, recordings).detach().cpu()[first, second], LABELS[first] == LABELS[second]


def test_fit_on_a_corpus_or_on_paths_gives_the_commands_scores(trained, corpus, source, recordings, capsys):
    for data in ((corpus / "source",), (source[0], source[2])):
        found = IVectorSystem.fit(*data, options=ONE_VIEW | {"device": "cpu"})
        close(all_pairs(found, recordings)[0], list(scores_of(trained).values()), 1e-3)
    assert found.calibrated and capsys.readouterr() == ("", "")


def test_the_default_and_its_adaptation_give_the_commands_scores(trained_default, noisy, corpus, recordings, tmp_path):
    data = f"data.adapt={noisy}/adapt", f"data.eval={corpus}/eval"
    train_with(f"model={trained_default}/model", "+adapt=[iterative,auto]", *data, f"out={tmp_path}")
    default = IVectorSystem.fit(corpus / "source", options={"calibration_folds": 1})
    adapted = default.adapt(noisy / "adapt", ["iterative", "auto"])
    rows = (line.split() for line in (tmp_path / "scores.unadapted.txt").read_text().splitlines())
    close(all_pairs(default, recordings)[0], [float(row[2]) for row in rows], 1e-3)
    close(all_pairs(adapted, recordings)[0], list(scores_of(tmp_path).values()), 1e-3)
    assert adapted.fingerprint() != default.fingerprint() and adapted.info["notes"]


def test_tensors_train_adapt_and_calibrate_as_their_files_do(trained, source, recordings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths, samples, speakers = source
    stored = IVectorSystem.load(trained / "model")
    with pytest.warns(UserWarning, match="left out unusable audio .2 in all"):
        listed = [*samples, torch.zeros(9000), b"not audio"]
        found = IVectorSystem.fit(listed, [*speakers, "x", "y"], 8000, ONE_VIEW | {"device": "cpu"})
    close(found.embed(recordings), stored.embed(recordings), 1e-3)
    by_samples = stored.adapt(samples[:40], "iterative", (samples, speakers), 8000, {"adapt.iterations": 1})
    by_paths = stored.adapt(paths[:40], "iterative", (paths, speakers), options={"adapt.iterations": 1})
    close(by_samples.embed(recordings), by_paths.embed(recordings), 1e-3)
    skewed = marked_calibrated(recalibrated(stored, 3, 9), False)
    scores, is_target = all_pairs(skewed.calibrate(recordings, LABELS), recordings)
    assert scores[is_target].mean() > 0 > scores[~is_target].mean() and not skewed.calibrated
    assert not list(tmp_path.iterdir())


def test_embeddings_in_memory_train_a_back_end():
    vectors, labels = speaker_vectors(60, 5, 16, spread=2.0)
    system = IVectorSystem.fit(vectors[:250], labels[:250])
    scores = system.compare(vectors[250::5], vectors[251::5])
    assert system.calibrated and scores.argmax(1).tolist() == list(range(10))


@pytest.mark.parametrize(
    "keys",
    [
        *(f"{group.name}={path.stem}" for group in sorted(CONF.glob("*/")) for path in sorted(group.glob("*.yaml"))),
        "recipe=li2014 backend=plda norm=s tv.rank=7",
    ],
)
def test_options_compose_as_the_command_line_does(keys):
    typed = [f"+{key}" if key.startswith(("adapt", "recipe")) else key for key in keys.split()]
    found = recipe_of(expand_groups(dict(key.split("=") for key in keys.split())))
    assert keys_of(found) == keys_of(compose("train", *typed))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tv.rnak": 3}, "tv.rnak: there is no such key"),
        ({"recipe": "best of all"}, "choose from"),
        ({"adapt": "auto"}, "a call of its own"),
        ({"adapt": ["map", "iterative"]}, "cannot be combined"),
    ],
)
def test_wrong_options_are_named(options, message, corpus):
    with pytest.raises(InputError, match=message):
        IVectorSystem.fit(corpus / "source", options=options)


def test_compare_takes_recordings_vectors_and_models_of_several(system, recordings):
    found, vectors = system.compare(recordings[:2], recordings[2:5]), system.embed(recordings[:5])
    close(found, [[system.verify(a, b) for b in recordings[2:5]] for a in recordings[:2]], 1e-3)
    assert system.compare(vectors[:2], vectors[2:]).shape == system.compare(recordings[:2], vectors[2:]).shape == (2, 3)
    assert (
        torch.corrcoef(torch.stack([found.flatten(), system.compare(vectors[:2], vectors[2:]).flatten()]))[0, 1] > 0.9
    )
    close(system.compare([recordings[:3]], recordings[3]), [[system.verify(recordings[:3], recordings[3])]], 1e-3)


def test_the_posterior_is_that_of_the_equations(system, recordings):
    means, covariances = system.posterior(recordings[:2])
    close(means, system.embed(recordings[:2]))
    (batch,), start = analyzer_of(system).batches(recordings[:1], None, None), 0
    for view in system.embedders:
        statistics, block = view.summarize(next(iter(batch.pieces))), slice(start, start := start + view.dimension)
        model = array(view.subspace.matrix), array(view.subspace.variances)
        _, precision = reference.latent_posterior(array(statistics.counts[0]), array(statistics.first[0]), *model)
        close(covariances[0, block, block], np.linalg.inv(precision), 1e-3)
    assert covariances.shape == (2, start, start)


def test_an_optimiser_trains_every_part_and_nothing_stale_is_left(system, recordings, tmp_path):
    assert list(system.parameters()) and not any(one.requires_grad for one in system.parameters())
    before, speakers, some = system.embed(recordings[:2]), Speakers(system), recordings[:12]
    speakers.enroll("a", recordings[0]), speakers.save(tmp_path / "speakers")
    start, losses = {name: one.clone() for name, one in system.named_parameters()}, []
    optimizer = torch.optim.Adam(system.requires_grad_(True).parameters(), 1e-3, fused=True)
    assert system.calibrated
    for _ in range(3):
        scores, same = system.compare(some[::2], some[1::2]), (LABELS[:12:2, None] == LABELS[1:12:2]).double()
        losses.append(torch.nn.functional.binary_cross_entropy_with_logits(scores, same.to(scores)))
        optimizer.zero_grad(), losses[-1].backward(), optimizer.step()
    changed = [name for name, one in system.named_parameters() if not one.equal(start[name])]
    assert all(any(part in name for name in changed) for part in ("subspace", "ubm", "scorer", "combiner"))
    assert losses[-1] < losses[0] and not system.calibrated
    after = system.requires_grad_(False).embed(recordings[:2])
    system.save(tmp_path / "tuned")
    loaded = IVectorSystem.load(tmp_path / "tuned")
    close(after, loaded.embed(recordings[:2]))
    assert (after - before).abs().max() > 1e-2 and not loaded.calibrated
    frames = loaded.frontend([torch.randn(8000)])
    assert loaded.subspace(collect_statistics(loaded.ubm, frames)).isfinite().all()
    for attempt in (lambda: speakers.verify("a", recordings[1]), lambda: Speakers.load(tmp_path / "speakers", loaded)):
        with pytest.raises(InputError, match="another extractor"):
            attempt()


def test_a_frozen_weight_that_is_changed_in_place_counts_too(system, recordings):
    before = system.embed(recordings[0])
    system.subspace.matrix.mul_(0.5)
    assert not system.calibrated and (system.embed(recordings[0]) - before).abs().max() > 0.1
    system.subspace.matrix.mul_(2)
    assert system.calibrated and system.double().calibrated


def test_a_result_shares_no_weight_with_the_system_that_it_came_from(trained, corpus):
    system = IVectorSystem.load(trained / "model").requires_grad_(True)
    for result in (system.adapt(corpus / "adapt", "center"), system.calibrate(corpus / "eval")):
        assert not {one.data_ptr() for one in result.parameters()} & {one.data_ptr() for one in system.parameters()}
        assert not result.requires_grad and type(result) is IVectorSystem


class Stages(torch.nn.Module):
    def __init__(self, system):
        super().__init__()
        self.ubm, self.subspace = system.ubm, system.subspace

    def forward(self, features):
        return self.subspace(collect_statistics(self.ubm, Frames.pack([features])))


@pytest.mark.parametrize("batch", [(), (2,)])
def test_features_to_ivectors_exports_with_a_dynamic_length(batch, trained):
    system = IVectorSystem.load(trained / "model")
    module, length = system.embedders[0] if batch else Stages(system), {len(batch): torch.export.Dim("frames", min=2)}
    exported = torch.export.export(module, (torch.randn(*batch, 50, 72),), dynamic_shapes=(length,)).module()
    for frames in (7, 900):
        close(exported(features := torch.randn(*batch, frames, 72)), module(features))


def test_statistics_add_and_scale_and_frames_keep_their_times(system, source):
    samples = torch.cat([torch.zeros(16000), source[1][0] / 32768])
    frames = system.frontend([samples.to(system.device)])
    assert (
        2 <= frames.times.min() < 2.3 and frames.times.max() < len(samples) / 8000 and (frames.times.diff() > 0).all()
    )
    first, second = (collect_statistics(system.ubm, Frames.pack([part])) for part in frames.values.chunk(2))
    whole, joined = collect_statistics(system.ubm, frames), 0.5 * (first + second)
    for name in ("counts", "first", "second"):
        close(2 * getattr(joined, name), getattr(whole, name))


class LogSpectrum(torch.nn.Module):
    sample_rate = 8000

    def __init__(self, pooled):
        super().__init__()
        self.pooled, self.dropout, self.layer = pooled, torch.nn.Dropout(0.5), torch.nn.Linear(65, 24)

    def forward(self, waveforms):
        spectra = torch.stft(waveforms, 128, 80, window=torch.hann_window(128).to(waveforms), return_complex=True)
        frames = self.layer(self.dropout((spectra.abs().mT + 1e-3).log()))
        return frames.mean(1) if self.pooled else frames


@pytest.mark.parametrize(("role", "size"), [("frontend", 20), ("embedder", 24), ("fused", 44)])
def test_a_users_module_gets_back_ends_adaptation_and_storage(role, size, corpus, recordings, tmp_path, device):
    def given():
        module = LogSpectrum(pooled=role != "frontend")
        return {"embedder": ["ivector", module]} if role == "fused" else {role: module}

    system = IVectorSystem.fit(corpus / "source", options=ONE_VIEW | {"device": str(device)}, **given())
    assert system.calibrated and system.embed(recordings).shape == (40, size) and not system.requires_grad
    assert eer(*all_pairs(system, recordings)) < 0.45
    adapted = system.adapt(corpus / "adapt", "kaldi" if role == "embedder" else ["map", "kaldi"])
    adapted.save(tmp_path / "model")
    loaded = IVectorSystem.load(tmp_path / "model", **given())  # with other weights, which the stored ones replace
    close(all_pairs(loaded, recordings)[0], all_pairs(adapted, recordings)[0], 1e-3)
    loaded.requires_grad_(True).compare(recordings[:2], recordings[2:4]).sum().backward()
    assert all(one.grad.any() for name, one in loaded.named_parameters() if "layer.weight" in name)
    with pytest.raises(InputError, match="your own module LogSpectrum"):
        IVectorSystem.load(tmp_path / "model")
    with pytest.raises(InputError, match="do not fit"):
        IVectorSystem.load(tmp_path / "model", embedder=torch.nn.Linear(3, 3))


def test_a_module_of_the_wrong_shape_is_refused(corpus):
    with pytest.raises(InputError, match=r"\[1, dimension\], not \[1, 301, 24\]"):
        IVectorSystem.fit(corpus / "source", embedder=LogSpectrum(pooled=False))


def test_options_are_known_by_what_differs_from_their_defaults():
    from ivector_torch.core.model import identity_of
    from ivector_torch.training.recipe import Recipe

    changed = dataclasses.replace(Recipe(), tv=dataclasses.replace(Recipe().tv, rank=7))
    assert identity_of(Recipe()) == {} and identity_of(changed) == {"tv": {"rank": 7}}


def test_training_needs_no_hydra_and_a_mismatched_torchaudio_gets_one_line(tmp_path):
    (tmp_path / "torchaudio.py").write_text("raise OSError('undefined symbol')")
    code = (
        "import sys; sys.modules['hydra'] = sys.modules['omegaconf'] = None; sys.path.insert(0, sys.argv[1])\n"
        "try: import ivector_torch.frontend\nexcept ImportError as error: print(error)\n"
        "del sys.path[0]; import torch; from ivector_torch import IVectorSystem\n"
        "print(IVectorSystem.fit(torch.randn(40, 4), torch.arange(40) // 4, options={'backend': 'cosine'}).scorer)"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert "Install a matching pair: pip install" in done.stdout.splitlines()[0] and "Cosine" in done.stdout, (
        done.stderr
    )
