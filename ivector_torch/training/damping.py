"""How a back end reads a concatenated T, unless `tv.damping` is 0: along as many directions as the source's T had."""

import dataclasses

from torch import Tensor

from ivector_torch.adaptation.total_variability import strongest_directions
from ivector_torch.frontend.views import ALL_VIEWS
from ivector_torch.systems.embedders import Embedder, IVectorExtractor
from ivector_torch.systems.verifier import Verifier
from ivector_torch.training.recipe import Recipe
from ivector_torch.training.sizes import view_recipes


def with_source_rank(recipe: Recipe, system: Verifier) -> Recipe:
    """The recipe of an imported model lacks the rank, which `directions_to_read` needs."""
    if recipe.tv.rank or system.subspace is None:
        return recipe
    return dataclasses.replace(recipe, tv=dataclasses.replace(recipe.tv, rank=system.subspace.rank))


def directions_to_read(embedder: Embedder, recipe: Recipe) -> Tensor | None:
    """None stands for all of them."""
    rank = recipe.tv.rank
    if not (isinstance(embedder, IVectorExtractor) and recipe.tv.damping and rank and embedder.dimension > rank):
        return None
    half = embedder.dimension // 2  # a small view started from a lower rank than the recipe's
    is_small = any(view.tv.rank == half for view in view_recipes(recipe, len(ALL_VIEWS)))
    return strongest_directions(embedder.subspace, half if is_small else rank)
