"""A host program may compile what holds a system, export an extractor, and choose torch's default device."""

import pytest
import soundfile
import torch
from helpers import close, random_gmm

from ivector_torch import InputError, IVectorSystem, Speakers
from ivector_torch.gmm import with_shortlists
from ivector_torch.tv.em import random_subspace


@pytest.fixture
def waveforms(recordings):
    return torch.stack([torch.from_numpy(soundfile.read(path, 8000, dtype="float32")[0]) for path in recordings[:6]])


class Holder(torch.nn.Module):
    def __init__(self, system, use):
        super().__init__()
        self.system, self.use = system, use

    def forward(self, waveforms):
        return self.use(self.system, 0.5 * waveforms).tanh()


@pytest.mark.parametrize(
    "use",
    [
        lambda system, audio: system(audio, sample_rate=8000),
        lambda system, audio: system.compare(audio[:2], audio, sample_rate=8000),
    ],
)
def test_a_compiled_module_gives_the_same_results_and_gradients(use, trained, waveforms):
    holder, results = Holder(IVectorSystem.load(trained / "model"), use), []
    for module in holder, torch.compile(holder, backend="eager"):
        result = module(audio := waveforms.clone().requires_grad_())
        results.append((result, *torch.autograd.grad(result.sum(), audio)))
    for compiled, plain in zip(*results, strict=True):
        close(compiled, plain, 1e-6)


@pytest.mark.parametrize("shortlist", [8, 3])
def test_an_extractor_exports_with_a_dynamic_batch_and_length(shortlist, trained):
    extractor = IVectorSystem.load(trained / "model").embedders[0]
    size = extractor.frontend.dimension
    ubm = with_shortlists(random_gmm(8, size), torch.randn(800, size), shortlist)
    extractor = type(extractor)(extractor.frontend, ubm, random_subspace(ubm, 5))
    shapes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("frames")},)
    exported = torch.export.export(extractor, (torch.randn(2, 50, size),), dynamic_shapes=shapes).module()
    for batch, frames in (1, 7), (5, 900):
        close(exported(features := torch.randn(batch, frames, size)), extractor(features))


def test_the_default_device_changes_nothing(trained_default, waveforms, recordings, tmp_path):
    """Meta tensors hold no values, so one that follows the default fails the test."""

    def results():
        system = IVectorSystem.load(trained_default / "model")
        speakers, stream = Speakers(system), system.stream(8000)
        speakers.enroll("a", recordings[:2])
        speakers.save(tmp_path / "speakers", overwrite=True)
        stream.push(waveforms[0])
        options = {"ubm.components": 2, "tv.rank": 3, "augmentation": 0, "speech_detector": "energy"}
        fitted = IVectorSystem.fit(recordings, [path.parent.name for path in recordings], options=options)
        return [
            system.embed(waveforms, 8000),
            system.embedders[0](system.frontend(list(waveforms))),
            stream.vector,
            [system.verify(*recordings[:2]), fitted.verify(*recordings[:2])],
            [Speakers.load(tmp_path / "speakers", system).identify(recordings[2]).ranking[0].score],
            [turn.end for turn in system.diarize(waveforms.flatten(), sample_rate=8000)],
        ]

    with torch.device("meta"):
        under_meta = results()
    for result, expected in zip(under_meta, results(), strict=True):
        close(result, expected, 1e-6)


@pytest.mark.parametrize("device", ["mps", torch.device("mps:0"), "xpu", "gpu"])
def test_a_device_of_another_kind_is_refused(device):
    with pytest.raises(InputError, match="expected auto, cpu, cuda or cuda:N"):
        IVectorSystem.load(device=device)
