"""What a recipe leaves to the data."""

from types import SimpleNamespace

import pytest

from ivector_torch.training.recipe import expand_groups, frontends_for, recipe_of, with_audio_choices, with_sizes


def settled(utterances, options):
    """The recipe for so many recordings of 7.5 s at 16 kHz."""
    rows = [SimpleNamespace(source=None)] * utterances
    source = SimpleNamespace(kind="audio", entries=rows, utterances=rows, seconds=7.5 * utterances, rates={"a": 16000})
    recipe, frontends, _ = frontends_for(with_audio_choices(recipe_of(expand_groups(options)), source), source)
    recipe = with_sizes(recipe, source, frontends)
    tv = recipe.tv
    return recipe.augmentation, recipe.ubm.components, tv.rank, tv.iterations, tv.utterances_per_dimension


@pytest.mark.parametrize(
    ("utterances", "options", "expected"),
    [
        (300, {}, (3, 32, 30, 2, 250)),  # a small corpus keeps every copy, Gaussian and dimension
        (3560, {}, (1.5, 128, 119, 1, 45)),
        (200_000, {}, (1.5, 1024, 340, 1, 45)),
        (3560, {"fusion": False, "augmentation": 0}, (0, 256, 140, 2, 250)),
        (3560, {"recipe": "fast"}, (0, 128, 98, 1, 250)),
    ],
)
def test_sizes_follow_the_corpus(utterances, options, expected):
    assert settled(utterances, options) == expected


def test_a_size_that_is_set_is_kept():
    options = {"augmentation": 4, "ubm.components": 300, "tv.rank": 120, "tv.utterances_per_dimension": 90}
    assert settled(3560, options | {"fusion": True}) == (4, 300, 120, 1, 90)
