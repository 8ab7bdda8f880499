"""Seeded random linear Gaussian graphs, each with its exact posterior from dense conditioning."""

import numpy as np
from scipy import stats

import vmp


class LinearGaussian:
    """Builds a graph, and beside it each variable as `loads[name] @ [1, independent standard normals]`."""

    WIDTH = 400

    def __init__(self, seed):
        self.rng, self.g, self.loads, self.seen, self._used = np.random.default_rng(seed), vmp.FactorGraph(), {}, {}, 1
        self.plates = [self.g.plate(name, size) for name, size in (("p", 3), ("r", 5))]
        self.latent = []
        for number in range(self.rng.integers(2, 6)):
            self.rng.choice([self._variable] * 4 + [self._chain, self._loop])(f"v{number}")
        for number in range(self.rng.integers(1, 4)):
            self._variable(f"y{number}", observed=True)
        if self.rng.random() < 0.5:
            self._variable("unseen")

    def _noise(self, shape):
        size = int(np.prod(shape))
        self._used += size
        return np.eye(self.WIDTH)[self._used - size : self._used].reshape(*shape, self.WIDTH)

    def _term(self, name, plate, parent):
        """A scalar at each element of `plate`, which is linear in `parent`: the expression and its loads."""
        rng, g, term, loads = self.rng, self.g, parent, self.loads[parent.name]
        if parent.shape:
            weights = rng.normal(size=parent.shape)
            term, loads = weights @ term, weights @ loads
        if parent.plates and (parent.plates[0] is not plate or rng.random() < 0.3):
            (own,), way = parent.plates, rng.integers(3 if plate else 2)
            if way == 0:
                term, loads = vmp.sum(term, over=own), loads.sum(0)
            else:
                index = rng.integers(own.size, size=plate.size if way == 2 else None)
                term, loads = term[g.data(f"{name} index", index, plate) if way == 2 else int(index)], loads[index]
        scale = rng.normal(size=plate.size if plate else None)
        return term * (g.data(f"{name} scale", scale, plate) if plate else scale), np.reshape(scale, (-1, 1)) * loads

    def _mean(self, name, plate, least=0):
        mean = self.rng.normal()
        loads = mean * np.eye(self.WIDTH)[:1]
        for number in range(self.rng.integers(least, 4) if self.latent else 0):
            term, more = self._term(f"{name} {number}", plate, self.latent[self.rng.integers(len(self.latent))])
            mean, loads = mean + term, loads + more
        return mean, np.broadcast_to(loads, (plate.size, self.WIDTH)) if plate else loads[0]

    def _variable(self, name, observed=False):
        rng = self.rng
        plate, sd = [None, *self.plates][rng.integers(3)], rng.uniform(0.4, 2)
        mean, loads = self._mean(name, plate, least=int(observed))
        if rng.random() < 0.3:
            spread = rng.normal(size=2)
            mean, loads = mean * spread, loads[..., None, :] * spread[:, None]
        self.loads[name] = loads + sd * self._noise(loads.shape[:-1])
        values = None
        if observed:
            shape = loads.shape[:-1]
            values = self.seen[name] = np.where(rng.random(shape) < 0.2, np.nan, rng.normal(size=shape))
        variable = self.g.add(name, vmp.Normal(mean, sd=sd), plate or (), values)
        self.latent += [] if observed else [variable]

    def _chain(self, name):
        plate, pull = self.plates[1], self.rng.uniform(-1, 1)
        drift, pushes = self._mean(name, plate)
        step = lambda previous: vmp.Normal(pull * previous + drift, sd=0.7)  # noqa: E731
        self.latent.append(self.g.chain(name, vmp.Normal(0, sd=1.5), step, along=plate))
        loads = self.loads[name] = self._noise((plate.size,)) * np.array([1.5, *[0.7] * (plate.size - 1)])[:, None]
        for t in range(1, plate.size):
            loads[t] += pull * loads[t - 1] + pushes[t]

    def _loop(self, name):
        before, loads = self._mean(name, None)
        for t in range(12):
            self.loads[f"{name}.{t}"] = loads = 0.8 * loads + 0.6 * self._noise(())
            before = self.g.add(f"{name}.{t}", vmp.Normal(0.8 * before, sd=0.6))
            if t < 10:
                self.loads[f"{name} seen {t}"], value = loads + 1.3 * self._noise(()), self.rng.normal()
                self.seen[self.g.add(f"{name} seen {t}", vmp.Normal(before, sd=1.3), observed=value).name] = value
        self.latent.append(self.g[f"{name}.5"])

    def exact(self):
        """The log evidence, and each latent variable's posterior mean and sd."""
        values = np.concatenate([np.ravel(x) for x in self.seen.values()])
        reads = np.concatenate([self.loads[name].reshape(-1, self.WIDTH) for name in self.seen])[~np.isnan(values)]
        gaps, reads = values[~np.isnan(values)] - reads[:, 0], reads[:, 1:]
        gain = np.linalg.solve(reads @ reads.T, reads).T
        mean, cov = gain @ gaps, np.eye(self.WIDTH - 1) - gain @ reads
        latent = {name: loads for name, loads in self.loads.items() if name not in self.seen}
        marginals = {
            name: (x[..., 0] + x[..., 1:] @ mean, np.sqrt(np.vecdot(x[..., 1:] @ cov, x[..., 1:])))
            for name, x in latent.items()
        }
        return stats.multivariate_normal(cov=reads @ reads.T).logpdf(gaps) if len(gaps) else 0.0, marginals
