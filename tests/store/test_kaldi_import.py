"""Imported models: against the equations everywhere, and against Kaldi's own programs where they are on PATH."""

import shutil

import kaldiio
import numpy as np
import pytest
import reference
import soundfile
import torch
from helpers import array, close, metrics_of, run_with, scores_of, train_with
from scipy import special, stats

from benchmarks import job
from ivector_torch import Frames, InputError, IVectorSystem
from ivector_torch.evaluation import eer
from ivector_torch.frontend.kaldi import KaldiFrontend, KaldiFrontendOptions, KaldiMfccOptions, KaldiVadOptions
from ivector_torch.store.kaldi import import_kaldi

needs_kaldi = pytest.mark.skipif(not shutil.which("ivector-extract"), reason="Kaldi's programs are not on PATH")


def text(values, triangle=False):
    rows = [row[: i + 1] for i, row in enumerate(values)] if triangle else np.atleast_2d(values)
    return " [" + "\n" * (np.ndim(values) > 1) + "\n".join("  " + " ".join(map(str, row)) for row in rows) + " ]\n"


@pytest.fixture
def handmade(tmp_path):
    """A full-covariance system in Kaldi's text form: 25 Gaussians, 6 features and rank 4."""
    random = np.random.default_rng(0)
    roots = np.eye(6) + 0.2 * random.normal(size=(2, 25, 6, 6))
    parts = {
        "weights": random.dirichlet([9] * 25),
        "means": random.normal(size=(25, 6)),
        "m": 0.2 * random.normal(size=(25, 6, 4)),
    }
    parts["ubm"], parts["ie"] = roots @ roots.swapaxes(2, 3)  # inverse covariances
    parts |= {
        "mean": random.normal(size=4),
        "lda": random.normal(size=(3, 5)),
        "plda": (0.1 * random.normal(size=3), np.eye(3) + 0.3 * random.normal(size=(3, 3)), np.array([3, 1, 0.0])),
    }
    scaled = np.einsum("cij,cj->ci", parts["ubm"], parts["means"])
    files = {
        "final.ubm": f"<FullGMM>\n<WEIGHTS>{text(parts['weights'])}<MEANS_INVCOVARS>{text(scaled)}<INV_COVARS>"
        + "".join(text(p, True) for p in parts["ubm"])
        + "</FullGMM>\n",
        "final.ie": "<IvectorExtractor> <w>  [ ]\n<w_vec>"
        + text(parts["weights"])
        + "<M> 25 "
        + "".join(map(text, parts["m"]))
        + "<SigmaInv>"
        + "".join(text(p, True) for p in parts["ie"])
        + "<IvectorOffset> 5 </IvectorExtractor>",
        "mean.vec": text(parts["mean"]),
        "transform.mat": text(parts["lda"]),
        "plda": "<Plda> " + "".join(map(text, parts["plda"])) + "</Plda>",
        "mfcc.conf": "--num-ceps=3 # few\n--sample-frequency=8000\n--dither=1\n--htk-compat=false\n",
        "vad.conf": "--vad-energy-threshold=5.5\n",
        "delta_opts": "--delta-window=3 --delta-order=1\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    return parts


def test_extraction_and_scoring_follow_kaldis_equations(handmade, tmp_path, device):
    import_kaldi(tmp_path).save(tmp_path / "model")
    system, frames = IVectorSystem.load(tmp_path / "model", device), torch.randn(80, 6)
    x, covariances = array(frames), np.linalg.inv(handmade["ubm"])
    rough = reference.log_joint(x, handmade["weights"], handmade["means"], np.diagonal(covariances, 0, 1, 2))
    exact = (
        np.log(handmade["weights"])
        + np.array(
            [stats.multivariate_normal.logpdf(x, *g) for g in zip(handmade["means"], covariances, strict=True)]
        ).T
    )
    posteriors = special.softmax(np.where(rough >= np.sort(rough)[:, [-20]], exact, -np.inf), 1)
    posteriors = np.where(posteriors < 0.025, 0, posteriors)
    posteriors /= posteriors.sum(1, keepdims=True)
    weighted, prior = handmade["m"].swapaxes(1, 2) @ handmade["ie"], np.array([5, 0, 0, 0])
    precision = np.eye(4) + np.tensordot(posteriors.sum(0), weighted @ handmade["m"], 1)
    expected = np.linalg.solve(precision, prior + np.einsum("crd,cd->r", weighted, posteriors.T @ x)) - prior
    close(system.embedders[0](Frames.pack([frames[:9], frames]))[1], expected, 1e-3)

    vectors, (centre, transform, psi) = torch.randn(3, 4), handmade["plda"]
    reduced = np.c_[array(vectors) - handmade["mean"], np.ones(3)] @ handmade["lda"].T
    rows = (reduced * np.sqrt(3) / np.linalg.norm(reduced, axis=1, keepdims=True) - centre) @ transform.T
    enrolled, test = (u * np.sqrt(3 / (u**2 / (psi + 1 / n)).sum()) for u, n in ((rows[:2].mean(0), 2), (rows[2], 1)))
    ratio = reference.plda_ratio(np.array([enrolled] * 2), test, np.zeros(3), np.diag(psi), np.eye(3))
    scorer = system.scorer
    close(scorer.matrix(scorer.enroll(vectors[:2], torch.tensor([0, 0])), scorer.probe(vectors[2:]))[0, 0], ratio)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("final.ie", "<w>  [ ]", "<w> [\n 1 2 ]", "use-weights=true"),
        ("final.ie", "<SigmaInv>", "", "final.ie, byte .*expected <SigmaInv>"),
        ("mfcc.conf", "=false", "=true", "mfcc.conf, line 4: the option --htk-compat=true is not supported"),
        ("mfcc.conf", "ceps=3", "ceps=4", "gives 8 features with deltas, but final.ie reads 6"),
        ("mfcc.conf", "--dither=1", "--window-type=blackman", "--window-type"),
        ("mean.vec", "[", "[ 1", "mean.vec.*shape"),
    ],
)
def test_what_cannot_be_imported_is_refused_by_name(name, old, new, message, handmade, tmp_path):
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        import_kaldi(tmp_path)


def test_an_imported_model_can_be_adapted(handmade, corpus, tmp_path):
    run_with("import_kaldi", f"kaldi={tmp_path}", f"out={tmp_path}/imported")
    keys = f"model={tmp_path}/imported/model", f"data.adapt={corpus}/adapt", f"data.eval={corpus}/eval"
    train_with(*keys, "+adapt=[map,kaldi]", f"out={tmp_path}/a")
    train_with(*keys, "+adapt=concat", f"data.train={corpus}/source", f"out={tmp_path}/b")
    assert [view.dimension for view in IVectorSystem.load(tmp_path / "b/model").embedders] == [4, 2]
    assert metrics_of(tmp_path / "a")["cllr"] != metrics_of(tmp_path / "a")["unadapted"]["cllr"]


@needs_kaldi
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"snip_edges": False, "num_ceps": 20, "high_freq": -200, "frame_length": 20, "energy_floor": 1},
        {"use_energy": False, "window_type": "hamming", "cepstral_lifter": 0, "remove_dc_offset": False},
        {"raw_energy": False, "window_type": "hanning", "preemphasis_coefficient": 0.9, "round_to_power_of_two": False},
    ],
)
def test_the_front_end_is_kaldis(options, recordings, tmp_path):
    samples = np.concatenate([soundfile.read(path, dtype="int16")[0] for path in recordings[:3]])[:-37]
    soundfile.write(tmp_path / "a.wav", samples, 8000)
    kaldi, mfcc = job.KaldiRecipe(tmp_path / "kaldi", 1), KaldiMfccOptions(sample_frequency=8000, **options)
    (kaldi.folder / "wav.scp").write_text("a ../a.wav\n")
    flags = " ".join(f"--{key.replace('_', '-')}={str(value).lower()}" for key, value in vars(mfcc).items())
    kaldi.call(
        f"compute-mfcc-feats --dither=0 {flags} scp:wav.scp ark:mfcc",
        "compute-vad --vad-energy-threshold=0 --vad-energy-mean-scale=1 --vad-frames-context=2 ark:mfcc ark:vad",
        "add-deltas --delta-window=3 ark:mfcc ark:deltas",
        "apply-cmvn-sliding --norm-vars=false --center=true --cmn-window=300 ark:deltas ark:centred",
        "select-voiced-frames ark:centred ark:vad ark:feats",
    )
    vad = KaldiVadOptions(vad_energy_threshold=0, vad_energy_mean_scale=1, vad_frames_context=2)
    frontend = KaldiFrontend(KaldiFrontendOptions(statics=mfcc.num_ceps, mfcc=mfcc, vad=vad, delta_window=3))
    ((_, expected),) = kaldiio.load_ark(str(kaldi.folder / "feats"))
    for found in frontend([torch.tensor(samples), torch.tensor(samples) / 32768]).unpack():
        close(found, expected, 1e-3)


@needs_kaldi
def test_a_model_that_kaldi_trained_gives_kaldis_ivectors_and_scores(corpus, tmp_path, monkeypatch):
    for part in ("source", "eval"):
        (tmp_path / part).mkdir()
        paths = {f"{path.parent.name}-{path.stem}": path for path in sorted((corpus / part).glob("*/*.wav"))}
        for name, path in paths.items():
            soundfile.write(tmp_path / part / f"{name}.wav", soundfile.read(path)[0].repeat(2), 16000)
        (tmp_path / part / "wav.scp").write_text("".join(f"{name} {tmp_path}/{part}/{name}.wav\n" for name in paths))
        (tmp_path / part / "utt2spk").write_text("".join(f"{name} {name.split('-')[0]}\n" for name in paths))
    pairs = [(a, b, a[:7] == b[:7]) for a in paths for b in paths if a < b]
    (tmp_path / "eval/trials").write_text("".join(f"{a} {b} {'non' * (not same)}target\n" for a, b, same in pairs))
    monkeypatch.setattr(job, "GAUSSIANS", 32)
    monkeypatch.setattr(job, "RANK", 20)
    kaldi = job.KaldiRecipe(tmp_path / "kaldi", 1)
    kaldi.run(tmp_path / "source", tmp_path / "eval")
    expected = np.stack([vector for _, vector in kaldiio.load_ark(str(kaldi.folder / "eval.ivec"))])
    scores = np.loadtxt(kaldi.folder / "scores", usecols=2)

    for form in ("binary", "text"):
        run_with("import_kaldi", f"kaldi={kaldi.folder}", f"out={tmp_path}/{form}")
        keys = f"model={tmp_path}/{form}/model", f"data.eval={tmp_path}/eval", f"out={tmp_path}/{form}"
        run_with("extract", *keys)
        run_with("score", *keys)
        kaldi.call(f"copy-vector scp:{tmp_path}/{form}/ivectors.scp ark:ours")  # Kaldi reads what we write
        found = np.stack([vector for _, vector in kaldiio.load_ark(str(kaldi.folder / "ours"))])
        assert torch.cosine_similarity(torch.tensor(found), torch.tensor(expected)).min() > 0.999
        close(list(scores_of(tmp_path / form).values()), scores, 0.01)
        assert metrics_of(tmp_path / form)["eer"] == pytest.approx(eer(scores, [same for *_, same in pairs]), abs=0.005)
        (kaldi.folder / "final.ubm").unlink(missing_ok=True)
        programs = {
            "gmm-global-copy": "final.dubm",
            "ivector-extractor-copy": "final.ie",
            "ivector-copy-plda": "plda",
            "copy-matrix": "transform.mat",
        }
        kaldi.call(*(f"{program} --binary=false {name} {name}" for program, name in programs.items()))
