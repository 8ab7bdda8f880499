"""The kinds of argument that several factors share."""

from ..families import Beta, Dirichlet, Gamma, Gaussian, StickBreaking, domains
from ..families.categorical import Discrete
from ..graph.port import Port

KNOWN_REAL = Port(domains.REAL)
KNOWN_POSITIVE = Port(domains.POSITIVE)
KNOWN_COUNT = Port(domains.COUNT)
LOCATION = Port(
    domains.REAL,
    (Gaussian, Discrete),
    "known values, Gaussian, Bernoulli or Categorical variables, and their sums and products; a positive variable may "
    "multiply one, or stand alone if it is a single number",
    arithmetic=True,
    scales=(Gamma,),
)
RATE = Port(
    domains.POSITIVE,
    (Gamma,),
    "known values, positive variables such as Gamma, vmp.exp of Gaussian ones, and their products and powers",
    arithmetic=True,
    exponent=LOCATION,
)
PROBABILITY = Port(domains.PROBABILITY, (Beta,), "a known value or a Beta variable")
PROBABILITIES = Port(
    domains.SIMPLEX, (Dirichlet, StickBreaking), "a known vector, or a Dirichlet or StickBreaking variable"
)
SPREAD = RATE
SHAPE = Port(
    domains.POSITIVE, (Gamma,), "known values, positive variables times known values, and sums", arithmetic=True
)
