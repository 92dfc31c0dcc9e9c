"""The last step of a damped `iterative`, `concat` or `combined`.

An adapted T also learns the offset that all of the new domain shares. A back end that is trained on the source would
take that offset for a likeness between the voices.
"""

from ivector_torch.adaptation.backend import center, measure_shift
from ivector_torch.training.adapt.stages import Adaptation


def centred(state: Adaptation) -> Adaptation:
    """With back ends that are centred as far as the shift exceeds chance, unless another stage sees to the mean."""
    recipe, options = state.recipe, state.recipe.adapt
    if not (options.is_published and recipe.tv.damping) or options.center or options.whiten or options.coral:
        return state
    judges = state.judges(new := state.new_embeddings())
    assert judges, "these methods have the source"
    with state.new.run.console.stage(f"measuring the shift, {state.new.name}"):
        weight = measure_shift(judges, new.items).weight
    damped = f"{options.method} is damped (tv.damping=0 gives the published algorithm)"
    if not weight:
        return state.noting(f"{damped}. The audio shows no offset that the back end should be centred on.")
    state = state.with_scorers([center(*pair, weight) for pair in zip(*state.scorers_with(new), strict=True)], new)
    return state.noting(f"{damped}, and the back end is centred {weight:.0%} of the way.")
