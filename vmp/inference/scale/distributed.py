"""The engine behind `infer(g, over=..., client=...)`: global sites here, and local ones on Dask workers."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from ...engine.blocks import Block, leading_sites
from ...engine.centring import Centring, Origins
from ...engine.collapsed import CollapsedSite
from ...engine.core import Core
from ...engine.site import Messages, Site
from ...errors import ModelError
from ...families.categorical import Discrete
from ...graph.factor_graph import FactorGraph
from ...kernels.tensors import Cell
from ..basis import basis_changes
from ..engine import Engine
from ..fit import Fit, History
from ..settings import Settings
from ..start import Start
from .cluster import Cluster, Handle, Recipe, Traffic, request
from .holder import Context, Holder
from .remote import RemoteSite
from .shard import Named, Shard, combined
from .split import Split
from .split_fit import SplitFit

_EXACT_START = 2**25  # entries; the start of more than this that is not in memory sees a sample of about a tenth


def distributed_engine(
    graph: FactorGraph, seed: Any, init: Any, over: Any, client: Any, settings: Settings
) -> tuple["ClusterEngine", Settings]:
    """The engine, and the settings that it can follow."""
    if settings.anneal:
        raise ModelError("anneal does not run on a cluster. Anneal a fit to a sample, and pass that as init=.")
    split = Split(graph, over)
    split.require_units()
    sampled = split.entries > _EXACT_START and any(node.unloaded for node in split.arrays)
    if sampled and settings.moves:
        raise ModelError("moves need all the data on the client. Fit a sample with them, and pass that as init=.")
    engine = ClusterEngine(split, client, seed, init, sampled, settings.threads)
    leaders = leading_sites(engine.program)
    carried = [x for x in engine.local_sites if x not in leaders and not isinstance(x.variables[0].family, Discrete)]
    if settings.accelerate and carried:
        warnings.warn(
            f"this run is not accelerated: that would send the beliefs of {carried[0].name!r} to the client on "
            "every sweep. Pass accelerate=False to silence this.",
            stacklevel=3,
        )
    elif settings.accelerate and engine.unturned:
        warnings.warn(
            f"this run does not change the basis of the chain {engine.unturned[0]!r}, as a local run would, so it may "
            "need more sweeps. Pass accelerate=False to silence this.",
            stacklevel=3,
        )
    return engine, replace(
        settings, accelerate=settings.accelerate and not carried, moves=False if sampled else settings.moves
    )


class _GlobalCentring(Centring):
    """Each worker centres its own local Gaussians."""

    def moves(self, site: Site, proposal: Any, messages: Messages) -> Origins:
        return {} if isinstance(site, RemoteSite) else super().moves(site, proposal, messages)

    def _move(self, site: Site, *arguments: Any, **options: Any) -> Origins:
        return {} if isinstance(site, RemoteSite) else super()._move(site, *arguments, **options)


class _ClusterStart(Start):
    """Starts on the client exactly as a local run would, and then hands the local beliefs to the workers."""

    def begin(self, init: Fit | Mapping[str, Any] | None = None, attempt: int = 0) -> None:
        with self.engine.on_client():
            with np.errstate(all="ignore"):
                self.engine.require_possible(self.engine.program.known_energy())
            super().begin(init, attempt)

    def features_of(self, gate: Any) -> Any:
        if gate not in self.features:
            state = self.engine.state()
            with self.engine.on_client():
                self._take_priors()
                super().features_of(gate)
            self.engine.restore(state)
        return self.features.get(gate)


class ClusterEngine(Shard, Engine):
    """An `Engine` whose local sites are `RemoteSite`s. `traffic` counts what has travelled.

    Its own graph serves the start and the global factors. If `sampled`, that graph holds only some of the rows.
    """

    def __init__(self, split: Split, client: Any, seed: Any, init: Any, sampled: bool, threads: int | None) -> None:
        self._remote, self._sampled, self.rng = False, sampled, np.random.default_rng(seed)
        graph, size = split.graph, split.size
        if sampled:
            units = split.sample(max(1, split.size * _EXACT_START // (10 * split.entries)), self.rng, runs=16)
            graph, size, init = split.subgraph(units), len(units), split.global_start(init)
        Shard.__init__(self, graph, split.names, scale=split.size / size)
        if sampled and (self.pairs() or any(block.elements is not None for block in self.blocks)):
            raise split.refusal(
                "the data",
                "it is too large to bring to the client, and this model's joints or coupled plates are laid out "
                "from all of it. Pass NumPy arrays.",
            )
        self.graph.pairs = self.program.graph.pairs = self.pairs()
        self.cluster = Cluster(client, split, self.program.graph, threads)
        self._sent: dict[str, tuple[Any, Handle]] = {}
        self.colours: dict[int, Handle] = {}
        turns = any(basis_changes(self.program))
        self.unturned = [chain.name for chain in self.graph.chains if turns and chain.shape and self.is_local(chain)]
        self.start = _ClusterStart(self)
        self.start.begin(init)
        for block in self.local_blocks:
            block.shape = self.site(block).shape
            vars(block).pop("size", None)
            if block.elements is not None:
                self.colours[id(block.elements)] = self.site(block).selection(block.elements)  # type: ignore

    @property
    def traffic(self) -> Traffic:
        return self.cluster.traffic

    # Compiling

    def _compile(self, origins: Origins) -> None:
        super()._compile(origins)
        self._answers: dict[Any, Cell] = {}
        if not self._remote:
            return
        program, remote = self.program, {site: RemoteSite(site, self) for site in self.local_sites}
        self.local_sites = list(remote.values())
        program.sites = [remote.get(site, site) for site in program.sites]
        program.site_of = {variable: remote.get(site, site) for variable, site in program.site_of.items()}
        program.position = {site: position for position, site in enumerate(program.sites)}
        program.incoming |= {remote[site]: program.incoming[site] for site in remote}
        self.stepper.sites = dict.fromkeys(remote.get(site, site) for site in self.stepper.sites)
        if self.stepper._errors:
            self.stepper.error = partial(self._answer, "error")  # type: ignore[method-assign]
        self._centring = _GlobalCentring(program, self.scale)

    @contextmanager
    def on_client(self) -> Iterator[None]:
        """Inside, this is an ordinary engine with neutral beliefs. What it then holds is handed out."""
        if self._remote:
            self._remote = False
            self._compile({})
        yield
        old, self._remote = self.program, True
        self._compile({variable: origin for variable, origin in old.origins.items() if not self.is_local(variable)})
        for site in self.global_sites:
            site.commit(old.site_of[site.variables[0]].snapshot())
        settled = self.cluster.handle("settled", self._context(self.global_sites)) if self._sampled else None
        for site in self.local_sites:
            twin = old.site_of[site.variables[0]]
            site.commit(self.cluster.handle("entry", settled, twin.variables[0].name) if settled else site.sent(twin))  # type: ignore

    # Questions

    def _handle(self, name: str, value: Any) -> Handle:
        """A global value travels once, however many questions need it."""
        if name not in self._sent or self._sent[name][0] is not value:
            plain = (
                {v.name: x for v, x in value.items()} if isinstance(value, dict) else replace(value)
            )  # less its caches
            self._sent[name] = value, self.cluster.handle("value", plain, size=len(cloudpickle.dumps(plain)))
        return self._sent[name][1]

    def _context(self, sites: Iterable[Site]) -> Context:
        beliefs = {
            site.variables[0].name: site.belief
            if isinstance(site, RemoteSite)
            else self._handle(site.name, site.snapshot())
            for site in sites
            if isinstance(site, RemoteSite) or site in self._inboxes
        }
        return Context(self._handle("", self.program.origins), beliefs)  # type: ignore[arg-type]

    def context(self, site: Site | None = None, itself: bool = False) -> Context:
        """The beliefs that the workers need for a site's messages, or for anything."""
        sites = self.program.sites
        return self._context(x for x in sites if site is None or x.source in site.heard or (itself and x is site))

    def _answer(
        self, method: str, site: Site | None = None, itself: bool = True, total: Callable[[list[Any]], Any] = sum
    ) -> Any:
        """The shards' answers combined, and kept until a belief that they read changes."""
        if (method, site) not in self._answers:
            every = {other.source for other in self.program.sites}
            self._answers[method, site] = Cell(
                every if site is None else site.heard | ({site.source} if itself else set())
            )
        cell = self._answers[method, site]
        if cell.value is None:
            names = () if site is None else (site.variables[0].name,)
            cell.value = total(self.cluster.ask(method, *names, self.context(site, itself)))
        return cell.value

    def local_messages(self, site: Site) -> Named:
        if not self._remote:
            return super().local_messages(site)
        return self._answer("local_messages", site, False, lambda parts: combined(*((1, part) for part in parts)))

    def local_energy(self, site: Site) -> tuple[float, float]:
        if not self._remote:
            return super().local_energy(site)
        return self._answer("local_energy", site, True, lambda parts: tuple(np.sum(parts, axis=0)))

    def energy(self, site: Site) -> tuple[float, float]:
        return self.local_energy(site) if isinstance(site, RemoteSite) else super().energy(site)

    def local_elbo(self) -> float:
        return self._answer("local_elbo") if self._remote else super().local_elbo()

    def _magnitude(self) -> float:
        return self._answer("magnitude")

    # Updates and residuals of local blocks

    def assign(self, site: Site, belief: Any, disturb: bool = True) -> None:
        if not isinstance(site, RemoteSite):
            return super().assign(site, belief, disturb)
        site.commit(belief)  # it is made with the next question, and a worker refuses it then if it is improper
        return self._residuals.forget()

    def _is_remote(self, block: Block) -> bool:
        return isinstance(self.site(block), RemoteSite)

    def residual(self, block: Block | str, per_element: bool = False) -> Any:
        parts = self.parts(block)
        if (
            per_element
            or len(parts) != 1
            or parts[0][1] is not None
            or parts[0][0].rows
            or not self._is_remote(parts[0][0])
        ):
            return super().residual(block, per_element)
        return self._answer("gain", self.site(parts[0][0]), True, sum)

    def _gains(self, block: Block) -> np.ndarray:
        if not isinstance(site := self.site(block), RemoteSite):
            return super()._gains(block)
        gains = self._answer("gains", site, True, lambda parts: site.gathered(parts, site.plates))
        return np.broadcast_to(gains, site.shape).ravel()

    def pending(self, block: Block, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(site := self.site(block), RemoteSite):
            return super().pending(block, threshold)
        found = self.cluster.ask("gains_over", site.variable.name, self.context(site, True), threshold)
        axis, flat, gains = site.plates.index(site.plate), [np.zeros(0, np.intp)], [np.zeros(0)]
        for place, (positions, own) in zip(self.cluster.places, found):
            if len(own):
                rows, row = place.rows[site.plate.name], positions[:, axis]
                positions[:, axis] = row + rows.start if isinstance(rows, slice) else rows[row]
                flat, gains = [*flat, np.ravel_multi_index(tuple(positions.T), site.shape)], [*gains, own]
        order = np.argsort(elements := np.concatenate(flat))
        chosen = block.among(elements[order])
        return chosen, np.concatenate(gains)[order][np.searchsorted(elements[order], chosen)]

    # What needs all of q

    def posterior(self, history: History | None = None) -> Fit:
        """q as it is now. Its local beliefs stay on the workers until they are read."""
        return ClusterFit(self, history or History())

    def _gathered(self) -> Core:
        return self.posterior().resume()

    def elbo(self, node: str | None = None) -> float:
        return super().elbo() if node is None else self._gathered().elbo(node)

    def elbo_terms(self) -> dict[str, float]:
        return self._gathered().elbo_terms()

    def message(self, sender: str, receiver: str) -> dict[str, np.ndarray]:
        return self._gathered().message(sender, receiver)

    def _worst_factor(self) -> str:
        if not self._remote:
            return super()._worst_factor()
        return min(self.cluster.ask("worst_factor", self.context()))[1]


class ClusterFit(SplitFit):
    """If the cluster has gone when a local belief is first read, its recipe is followed on the client."""

    def __init__(self, engine: ClusterEngine, history: History) -> None:
        super().__init__(engine.cluster.split, Fit(engine, history), engine.known())
        self._bound = self._part.elbo, self._part.elbo_se
        self._cluster, self._context = engine.cluster, engine.context()
        self._context.beliefs.update({x.variables[0].name: x.snapshot() for x in engine.global_sites})
        self._sites: dict[str, Any] = {site.variables[0].name: site for site in engine.local_sites}

    @property
    def traffic(self) -> Traffic:
        return self._cluster.traffic

    def _whole_engine(self) -> Shard:
        cluster = self._cluster
        for name, site in self._sites.items() if cluster.client.status == "running" else ():
            belief = self._context.beliefs[name]
            if isinstance(site.twin, CollapsedSite) and belief.recipe.method == "proposal":
                # It is far larger than the beliefs that it was made from.
                for other, recipe in belief.recipe.arguments[1].beliefs.items():
                    if other in self._sites:
                        self._sites[other].fetch(Handle(recipe))
            else:
                site.fetch(belief)
        holder = Holder(self.graph, None, self._split.names, cluster.names)
        return holder.run(request(Recipe("entered", self._context), set(), set(), None))
