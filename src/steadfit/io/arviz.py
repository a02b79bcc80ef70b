"""A posterior for ArviZ."""

from typing import TYPE_CHECKING, Any

import torch

from steadfit.errors import InputError

if TYPE_CHECKING:
    from steadfit.results.posterior import Posterior

MAX_TERMS = 2**26
"""The most pointwise log likelihoods to export: 512 MB. Beyond it the draws are thinned."""
FEWEST_DRAWS = 200


def to_arviz(result: "Posterior") -> Any:
    """An xarray `DataTree`, with the draws as one chain."""
    try:
        import arviz
    except ImportError as error:
        raise ImportError("to_arviz needs ArviZ: pip install arviz.") from error
    import pandas

    if result.is_catalogue:
        raise InputError("to_arviz takes one object. Use result[k] for object k of a catalogue.")
    first = next(iter(result.samples.values()))
    if first.isnan().any():
        raise InputError(f"This object has no draws to export: its status is {result.status!r}.")
    count = len(first)
    chosen = torch.arange(count, device="cpu")
    groups: dict[str, Any] = {}
    options: dict[str, Any] = {}
    if (data := result.data) is not None:
        points = int(data.valid.sum())
        chosen = chosen[:: -(-count // max(MAX_TERMS // points, FEWEST_DRAWS))]
        terms = result.pointwise_log_likelihood(chosen).cpu()
        groups["log_likelihood"] = {"y": terms.unsqueeze(0).numpy()}
        groups["observed_data"] = {"y": data.y[data.valid].cpu().numpy()}
        labels = [data.labels[row] for row in data.valid.nonzero().flatten().tolist()]
        # ArviZ would copy a list one item at a time, for each group.
        options = {"dims": {"y": ["point"]}, "coords": {"point": pandas.Index(labels)}}
    groups["posterior"] = {
        name: draws.cpu()[chosen].unsqueeze(0).numpy()
        for name, draws in result.unwrapped_samples().items()
    }
    return arviz.from_dict(groups, **options)
