"""Any Pyro model as a `Target`, with its discrete sites summed out by Pyro."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import pyro
import torch
from pyro.infer.mcmc.util import initialize_model
from pyro.ops.einsum import torch_log
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Normal
from torch.overrides import TorchFunctionMode

from steadfit.errors import InputError
from steadfit.problem.function import LOOP_COST, REWRITE, SlowModelWarning
from steadfit.problem.priors import PriorSet
from steadfit.problem.target import Target

PRIOR_DRAWS = 48


class _DataAsDetach(TorchFunctionMode):
    """Pyro's enumeration reads `value.data.shape`, and vmap forbids `.data`."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        return func(*args, **(kwargs or {}))


def _safe_log(value: Tensor) -> Tensor:
    return value.clamp(min=torch.finfo(value.dtype).tiny).log()


@contextmanager
def _batchable() -> Iterator[None]:
    """Pyro with the three things taken out that vmap cannot run, and put back afterwards."""
    # Pyro sums out discrete sites with a logarithm whose autograd function predates vmap.
    logarithm = patch.object(torch_log, "safe_log", _safe_log)
    with pyro.validation_enabled(False), _DataAsDetach(), logarithm:
        yield


def _initialized(model: Callable[..., Any], args: tuple, kwargs: dict, nesting: int | None) -> Any:
    try:
        with torch.enable_grad():
            return initialize_model(model, args, kwargs, max_plate_nesting=nesting)
    except RuntimeError as error:
        if "Float" in str(error) and "Double" in str(error):
            raise InputError(
                "The Pyro model mixes float32 with float64. Call .double() on its data."
            ) from error
        raise


def _moving_supports(
    model: Callable[..., Any], args: tuple, kwargs: dict, point: dict[str, Tensor]
) -> set[str]:
    """The observed sites whose range depends on a latent one. A latent such site is refused."""
    leaves = {name: value.detach().requires_grad_() for name, value in point.items()}
    with torch.enable_grad(), pyro.validation_enabled(False):
        trace = pyro.poutine.trace(pyro.condition(model, leaves)).get_trace(*args, **kwargs)
        sites = ((name, node) for name, node in trace.nodes.items() if node["type"] == "sample")
        moving = {name for name, node in sites if _moves(node["fn"])}
    for name in sorted(moving & set(point)):
        raise InputError(
            f"The range of the site {name!r} depends on another site, and Pyro's samplers would "
            "hold it fixed. Sample a fraction, as from Uniform(0, 1), and scale it."
        )
    return moving


def _moves(distribution: Any) -> bool:
    try:
        support = distribution.support
    except (AttributeError, NotImplementedError):  # A plate has none.
        return False
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    ends = (getattr(support, name, None) for name in ("lower_bound", "upper_bound"))
    return any(isinstance(end, Tensor) and end.requires_grad for end in ends)


class _InsideSupport(Messenger):
    """Makes the named sites impossible outside their range, which their densities do not."""

    def __init__(self, names: set[str]) -> None:
        self.names = names

    def _pyro_post_sample(self, message: Any) -> None:
        if message["name"] in self.names:
            distribution = message["fn"]
            outside = ~distribution.support.check(message["value"])
            outside = outside & getattr(distribution, "_mask", True)
            pyro.factor(f"{message['name']} in range", torch.where(outside, -math.inf, 0.0))


class PyroTarget(Target):
    """Pyro's potential for one chain, run under `vmap`, so the model need not broadcast.

    A Pyro model's prior may depend on its discrete sites, and so has no density of its own. A
    Gaussian of the prior's extent takes its place, and the "likelihood" makes up the difference.
    """

    def __init__(
        self, model: Callable[..., Any], args: tuple, kwargs: dict, max_plate_nesting: int | None
    ) -> None:
        start = partial(_initialized, args=args, kwargs=kwargs, nesting=max_plate_nesting)
        initial, self.potential, self.transforms, trace = start(model)
        if not initial:
            raise InputError("The Pyro model has no continuous latent site to sample.")
        point = {name: self.transforms[name].inv(value) for name, value in initial.items()}
        if moving := _moving_supports(model, args, kwargs, point):
            self.potential = start(_InsideSupport(moving)(model))[1]
        self.shapes = {name: value.shape for name, value in initial.items()}
        centre, width = self._extent(model, args, kwargs, initial)
        pairs = enumerate(zip(centre, width, strict=True))
        self.priors = PriorSet({str(k): Normal(*pair, validate_args=False) for k, pair in pairs})
        values = (node.get("value") for node in trace.nodes.values())
        self.size = 2 * max(value.numel() for value in values if isinstance(value, Tensor))
        self.cost = 10.0 * self.size
        self._batched = torch.func.vmap(self.potential)
        try:
            self.log_likelihood(self.priors.sample(1, 2))
        except RuntimeError as error:
            warnings.warn(
                f"The Pyro model cannot be batched ({error}), so its chains run in a loop. "
                + REWRITE,
                SlowModelWarning,
                stacklevel=2,
            )
            self._batched, self.cost = self._looped, self.cost + 50 * LOOP_COST

    def _extent(
        self, model: Callable[..., Any], args: tuple, kwargs: dict, initial: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The middle and width of each unconstrained number under the prior."""

        def flattened(sites: dict[str, Tensor]) -> Tensor:
            return torch.cat([sites[name].detach().flatten() for name in self.shapes]).double()

        def forward() -> Tensor:
            nodes = pyro.poutine.trace(model).get_trace(*args, **kwargs).nodes
            return flattened({name: t(nodes[name]["value"]) for name, t in self.transforms.items()})

        try:
            draws = torch.stack([forward() for _ in range(PRIOR_DRAWS)])
        except NotImplementedError:  # an improper prior
            return flattened(initial), torch.full_like(flattened(initial), 3.0)
        low, middle, high = draws.clamp(-1e100, 1e100).quantile(
            torch.tensor([0.1, 0.5, 0.9]), dim=0
        )
        return middle, torch.where(high > low, (high - low) / 2, 1.0)

    def _looped(self, sites: dict[str, Tensor]) -> Tensor:
        rows = zip(*sites.values(), strict=True)
        return torch.stack([self.potential(dict(zip(sites, row, strict=True))) for row in rows])

    def sites(self, u: Tensor) -> dict[str, Tensor]:
        """Each site's unconstrained value, with the draws on a leading axis."""
        pieces = self.priors.constrain(u)[0].T.split([s.numel() for s in self.shapes.values()], 1)
        pairs = zip(self.shapes.items(), pieces, strict=True)
        return {name: piece.reshape(len(piece), *shape) for (name, shape), piece in pairs}

    def log_likelihood(self, u: Tensor) -> Tensor:
        with _batchable():
            log_joint = -self._batched(self.sites(u))
        return log_joint - self.log_prior(u, jacobian=False)
