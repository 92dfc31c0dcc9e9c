"""What the parts of a loaded model must satisfy, so that a file gives a model that works or is refused.

Each check raises ValueError with the cause. The store adds the file's name.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ivector_torch.backend import PLDA, SVM, Cosine, EmbeddingNorm, Projection, ScoreNorm
from ivector_torch.backend.fusion import ChannelTraits, Fusion
from ivector_torch.core.errors import UnknownToThisRelease
from ivector_torch.frontend import EnergyDetector, FrontendOptions
from ivector_torch.frontend.kaldi import KaldiFrontendOptions, KaldiMfccOptions
from ivector_torch.gmm import DiagonalGMM, PrunedGMM, ShortlistGMM
from ivector_torch.model.baselines import GMMUBM, JFA, SupervectorSVM
from ivector_torch.model.combiners import FusedScores, WeightedSum
from ivector_torch.model.embedders import FrameExtractor, IVectorExtractor, PrecomputedEmbedder, StatisticsExtractor
from ivector_torch.model.system import IVectorSystem
from ivector_torch.model.views import Subsystem
from ivector_torch.tv import Subspace

_LARGEST = 1e15  # far beyond any trained value, and its square still fits single precision
_MOST_FRAMES = 10_000  # in any window of a front end
_MOST_BANDS = 4096
# T's variance of a typical mean, over the UBM's own variance. Training gives about 1 or less; far above this limit,
# the identity in the i-vector's precision is lost to single precision.
_MOST_SPREAD = 10_000


def checked_tensor(name: str, tensor: Tensor) -> Tensor:
    """The kernels do not run in half precision, so a model that was stored in it opens in single precision."""
    tensor = tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
    allowed = (torch.int8, torch.int16) if name.endswith(".codes") else (torch.float32, torch.float64, torch.int64)
    _require(tensor.dtype in allowed, f"{name} is of type {tensor.dtype}")
    if tensor.numel():
        low, high = tensor.aminmax()
        _require(-_LARGEST < float(low) <= float(high) < _LARGEST, f"{name} holds NaN, infinite or huge values")
    return tensor


def check_arguments(cls: type, arguments: dict[str, Any]) -> None:
    """Before a part is built. Option sets check their own types, but leave some sizes unlimited."""
    if not dataclasses.is_dataclass(cls):
        for name, value in arguments.items():
            annotation = _argument_types(cls)[name]
            if _is_a(value, annotation):
                continue
            if isinstance(value, str) and typing.get_origin(annotation) is Literal:
                raise UnknownToThisRelease(f"the choice {cls.__name__}.{name}={value!r:.60}")
            raise ValueError(f"{cls.__name__}.{name} cannot be {value!r:.60}")
    if cls in _OPTION_LIMITS:
        for name, most in _OPTION_LIMITS[cls].items():
            value = arguments.get(name, 0)
            _require(type(value) in (int, float) and value <= most, f"{name} is not a number up to {most:,}")


def check_part(part: object) -> None:
    """After a part is built from parts that have passed."""
    if type(part).__name__ == "Quantized":
        _quantized(part)
    for cls in reversed(type(part).__mro__):
        if cls in _CHECKS:
            _CHECKS[cls](part)


def check_system(system: Any, info: dict[str, Any]) -> None:
    _require(isinstance(system, IVectorSystem), "it describes no system")
    _require(len({type(one) is PrecomputedEmbedder for one in system.embedders}) == 1, "only some parts read audio")
    _combiner_fits(system.combiner, [one.dimension for one in system.embedders])
    for key, kind in {"notes": list, "subspace_data": list, "data": dict, "recipe": dict}.items():
        _require(isinstance(info.get(key, kind()), kind), f"info.{key} is not a {kind.__name__}")
    _require(all(isinstance(entry, dict) for entry in info.get("data", {}).values()), "info.data describes no data")


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise ValueError(cause)


@functools.cache
def _argument_types(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls.__init__)  # type: ignore[misc]


def _is_a(value: Any, annotation: Any) -> bool:
    origin = typing.get_origin(annotation)
    if origin in (types.UnionType, typing.Union):
        return any(_is_a(value, member) for member in typing.get_args(annotation))
    if origin is Sequence:
        return isinstance(value, list) and all(_is_a(item, *typing.get_args(annotation)) for item in value)
    if origin is Literal:
        return isinstance(value, str) and value in typing.get_args(annotation)
    if annotation in (int, float):
        return type(value) in (int, annotation) and abs(value) < _LARGEST
    return annotation is Any or isinstance(value, list if origin is tuple else origin or annotation)


def _shapes(part: object, sizes: dict[str, int] | None = None, integers: bool = False, **specs: str) -> None:
    """Each named tensor of `part` has one axis per letter of its spec, and a letter is one size, above 0, throughout.

    The tensors also share one type. `sizes` gives the letters that are known already.
    """
    sizes, dtypes = dict(sizes or {}), set()
    for name, spec in specs.items():
        if (tensor := getattr(part, name)) is None:
            continue
        fits = tensor.dim() == len(spec) and all(
            0 < size == sizes.setdefault(letter, size) for letter, size in zip(spec, tensor.shape, strict=True)
        )
        expected = ", ".join(str(sizes.get(letter, letter)) for letter in spec)
        _require(fits, f"{type(part).__name__}.{name} is {list(tensor.shape)}, not [{expected}]")
        dtypes.add(tensor.dtype)
        _require(
            len(dtypes) == 1 and tensor.is_floating_point() != integers,
            f"{type(part).__name__}.{name} is of type {tensor.dtype}",
        )


def _positive(part: object, *names: str) -> None:
    for name in names:
        least = float(torch.as_tensor(getattr(part, name), dtype=torch.float64).min())
        _require(least > 1 / _LARGEST, f"{type(part).__name__}.{name} is not positive")


def _mixture_sizes(means: Tensor) -> dict[str, int]:
    return {"C": means.shape[0], "D": means.shape[1], "V": means.numel()}


def _quantized(part: Any) -> None:
    codes, steps = part.codes, part.steps
    _require(steps.shape in ((), (*codes.shape[:-1], 1)) and steps.numel(), "the steps do not fit their codes")
    _require(steps.is_floating_point() and not codes.is_floating_point(), "the codes or steps are of another type")
    _require(float(steps.abs().max()) * torch.iinfo(codes.dtype).max < _LARGEST, "the steps are huge")


def _diagonal_gmm(gmm: DiagonalGMM) -> None:
    _shapes(gmm, weights="C", means="CD", variances="CD")
    _positive(gmm, "variances")
    _require(gmm.weights.min() >= 0 and abs(float(gmm.weights.sum()) - 1) < 0.01, "the weights do not add up to 1")


def _shortlist_gmm(gmm: ShortlistGMM) -> None:
    _shapes(gmm, integers=True, lists="KS")
    _require(0 <= gmm.lists.min() <= gmm.lists.max() < len(gmm.means), "a shortlist names no Gaussian")
    _require(gmm.selector.means.dtype == gmm.means.dtype, "the selector is of another type than its UBM")


def _pruned_gmm(gmm: PrunedGMM) -> None:
    _shapes(gmm, _mixture_sizes(gmm.selector.means), means="CD", whiteners="CDD", precision_roots="CDD")
    _positive(gmm, "top")
    _require(gmm.selector.means.dtype == gmm.means.dtype, "the selector is of another type than its UBM")
    _require(0 <= gmm.min_posterior < 1, "min_posterior is not a probability")
    roots = gmm.precision_roots
    _require(roots is None or roots.diagonal(dim1=1, dim2=2).min() > 0, "a precision is not positive definite")


def _subspace(subspace: Subspace) -> None:
    _shapes(subspace, matrix="CDR", variances="CD", ubm_variances="CD")
    _shapes(subspace, _mixture_sizes(subspace.variances), counts="C")
    _positive(subspace, "variances", "ubm_variances")
    _require(
        (subspace.matrix.norm(dim=2).square() / subspace.ubm_variances).median() < _MOST_SPREAD,
        "T is too large for its variances",
    )


def _statistics_extractor(extractor: StatisticsExtractor) -> None:
    _shapes(extractor.ubm, {"D": extractor.frontend.dimension}, means="CD")


def _energy_detector(detector: EnergyDetector) -> None:
    _require(0 <= detector.hangover <= _MOST_FRAMES and detector.margin_db >= 0, "the detector is out of range")


def _projection(projection: Projection) -> None:
    _shapes(projection, {"2": 2}, mean="R", matrix="RK", radial_map="2N", reduction="KL")
    knots = projection.radial_map
    _require(knots is None or (knots.shape[1] > 1 and knots.diff().min() >= 0), "the radial map does not rise")


def _projected_size(projection: Projection) -> int:
    return (projection.matrix if projection.reduction is None else projection.reduction).shape[1]


def _plda(plda: PLDA) -> None:
    _shapes(plda, {"K": _projected_size(plda.projection)}, mean="K", between="KK", within="KK")
    _require(plda.mean.dtype == plda.projection.mean.dtype, "PLDA is of another type than its projection")
    _require(not torch.linalg.cholesky_ex(plda.within.double()).info, "PLDA.within is not positive definite")


def _svm(svm: SVM) -> None:
    _shapes(svm, {"K": _projected_size(svm.projection)}, background="NK")
    _require(svm.background.dtype == svm.projection.mean.dtype, "the SVM is of another type than its projection")
    _positive(svm, "cost")


def _supervector_svm(svm: SupervectorSVM) -> None:
    _shapes(svm, _mixture_sizes(svm.ubm.means), background="NV")
    directions = svm.nuisance  # there may be none
    _require(directions.dim() == 2 and len(directions) == svm.ubm.means.numel(), "the nuisance is not [C D, rank]")
    _require(directions.dtype == svm.background.dtype == svm.ubm.means.dtype, "the SVM's tensors differ in type")
    _positive(svm, "relevance", "cost")


def _jfa(jfa: JFA) -> None:
    sizes = _mixture_sizes(jfa.voices.variances)
    _shapes(jfa.channels, sizes, matrix="CDR")
    _shapes(jfa, sizes, diagonal="CD")
    _require(jfa.voices.matrix.dtype == jfa.channels.matrix.dtype == jfa.diagonal.dtype, "JFA's tensors differ in type")


def _score_norm(norm: ScoreNorm) -> None:
    packed = norm.probe_lengths is not None
    _shapes(norm, {"2": 2}, models="NW", probes="FD" if packed else "NW", model_moments="N2")
    if norm.probe_lengths is not None:
        _shapes(norm, {"N": len(norm.models)}, integers=True, probe_lengths="N")
        _positive(norm, "probe_lengths")
        _require(norm.probe_lengths.sum() == len(norm.probes), "the cohort's lengths do not add up to its frames")


def _embedding_norm(norm: EmbeddingNorm) -> None:
    _shapes(norm, {"2": 2}, embeddings="NR", model_moments="N2")
    _shapes(norm, {"N": len(norm.embeddings)}, integers=True, speakers="N")
    _require(norm.speakers is None or len(norm.speakers.unique()) > 1, "the cohort has one speaker")


def _subsystem(part: Subsystem) -> None:
    """The scorer reads what the extractor gives, and the cohort is of this scorer."""
    extractor, scorer, norm = part.embedder, part.scorer, part.norm
    mismatch = f"its extractor does not give what {type(scorer).__name__} reads"
    if (clean := part.clean_scorer) is not None:
        _require(
            isinstance(clean, PLDA) and extractor.dimension == len(clean.projection.mean),
            "its clean back end does not fit",
        )
    if isinstance(scorer, PLDA | Cosine | SVM):
        _require(extractor.dimension == len(scorer.projection.mean), mismatch)
        size = _projected_size(scorer.projection)
        if isinstance(norm, EmbeddingNorm):
            _require(isinstance(scorer, PLDA) or not norm.projected, "only PLDA reads a projected cohort")
            _shapes(norm, {"R": size if norm.projected else len(scorer.projection.mean)}, embeddings="NR")
        elif norm is not None and not isinstance(scorer, PLDA):  # version 1's is checked as it is migrated
            _cohort_rows(norm, size + isinstance(scorer, SVM), scorer.projection.mean)
    elif isinstance(scorer, GMMUBM | SupervectorSVM | JFA):
        means, reads_frames = scorer.diagonal if isinstance(scorer, JFA) else scorer.ubm.means, type(scorer) is GMMUBM
        _require(type(extractor) is (FrameExtractor if reads_frames else StatisticsExtractor), mismatch)
        own = extractor.get_parameter("ubm.means")
        _require((own.shape, own.dtype) == (means.shape, means.dtype), mismatch)
        if norm is not None:
            _cohort_rows(norm, means.numel() + isinstance(scorer, SupervectorSVM), means, reads_frames)


def _cohort_rows(norm: object, width: int, like: Tensor, of_frames: bool = False) -> None:
    fits = isinstance(norm, ScoreNorm) and (norm.probe_lengths is not None) == of_frames
    _require(fits and norm.models.dtype == like.dtype, "the cohort is not of this back end")  # type: ignore[attr-defined]
    _shapes(norm, {"W": width, "D": like.shape[-1]}, models="NW", probes="FD" if of_frames else "NW")


def _channel_traits(traits: ChannelTraits) -> None:
    sizes = {"3": 3, "B": traits.importance.numel() + 1}
    _shapes(traits, sizes, origin="R", basis="RK", importance="K", narrowness="B", limits="3")
    _require(traits.limits[1:].min() > 0, "the limits of the channel traits are not positive")


def _fusion(fusion: Fusion) -> None:
    usual = fusion.traits(fusion.traits.origin[None])
    inputs = fusion.traits.of_pairs(usual, usual).shape[1]
    _shapes(fusion, {"2": 2, "F": inputs, "G": inputs + 1}, routes="2V", robust="V", input_mean="F", hidden="GH")
    sizes = {"2": 2, "I": inputs + fusion.hidden.shape[1] + 1, "O": len(fusion.robust) + 2}
    _shapes(fusion, sizes, hidden="GH", output="IO", score_moments="2")
    _require(usual.dtype == fusion.output.dtype, "the fusion is of another type than its traits")
    _require(0 < fusion.trust <= 1, "the fusion's trust is not a share")
    _require(fusion.score_moments[1] > 1 / _LARGEST, "the fusion's scores have no spread")


def _fused_scores(combiner: FusedScores) -> None:
    _shapes(combiner, {"2": 2, "W": combiner.score_count + 2}, domain_weights="2W")
    weights = combiner.domain_weights
    _require(weights is None or weights.dtype == combiner.fusion.output.dtype, "the domain's weights differ in type")


def _combiner_fits(combiner: object, dimensions: list[int]) -> None:
    if isinstance(combiner, FusedScores):
        _require(
            all(dimensions) and sum(dimensions) == len(combiner.fusion.traits.origin),
            "the fusion is of other embedders",
        )
    for part, own in zip(getattr(combiner, "parts", ()), getattr(combiner, "ranges", ()), strict=True):
        _combiner_fits(part, dimensions[own])


def _kaldi_options(options: KaldiFrontendOptions) -> None:
    _require(options.mfcc is None or options.mfcc.num_ceps == options.statics, "num_ceps differs from statics")


_OPTION_LIMITS: dict[type, dict[str, int]] = {
    FrontendOptions: {"mel_bands": _MOST_BANDS, "delta_window": 100, "hangover": _MOST_FRAMES, "denoise": 10**6},
    KaldiFrontendOptions: {"cmn_window": 10**9},
    KaldiMfccOptions: {"preemphasis_coefficient": 1, "energy_floor": 10**15},
}
_CHECKS: dict[type, Callable[[Any], None]] = {
    DiagonalGMM: _diagonal_gmm,
    ShortlistGMM: _shortlist_gmm,
    PrunedGMM: _pruned_gmm,
    Subspace: _subspace,
    StatisticsExtractor: _statistics_extractor,
    IVectorExtractor: lambda one: _shapes(one.subspace, _mixture_sizes(one.ubm.means), matrix="CDR"),
    EnergyDetector: _energy_detector,
    WeightedSum: lambda combiner: _shapes(combiner, weights="N", offset=""),
    Projection: _projection,
    ChannelTraits: _channel_traits,
    Fusion: _fusion,
    FusedScores: _fused_scores,
    PLDA: _plda,
    SVM: _svm,
    GMMUBM: lambda scorer: _positive(scorer, "relevance", "top"),
    SupervectorSVM: _supervector_svm,
    JFA: _jfa,
    ScoreNorm: _score_norm,
    EmbeddingNorm: _embedding_norm,
    Subsystem: _subsystem,
    KaldiFrontendOptions: _kaldi_options,
}
