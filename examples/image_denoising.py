"""Clean a noisy two-tone picture with an Ising prior, learning the two tones and the noise.

The picture is scikit-learn's sample photograph china.jpg (by danielbuechele, CC BY 2.0).
Needs scikit-learn and Matplotlib. Writes denoised.png.
"""

import numpy as np
from matplotlib.image import imsave
from sklearn.datasets import load_sample_image

import vmp

clean = load_sample_image("china.jpg")[::3, ::3].mean(2) > 150
noisy = clean + np.random.default_rng(0).normal(0, 0.6, clean.shape)

number = np.arange(clean.size).reshape(clean.shape)
pairs = np.hstack([[number[:-1].ravel(), number[1:].ravel()], [number[:, :-1].ravel(), number[:, 1:].ravel()]])

g = vmp.FactorGraph()
pixel, edge, shade = g.plate("pixel", clean.size), g.plate("edge", pairs.shape[1]), g.plate("shade", ["dark", "light"])
state = g.variable("state", vmp.families.Categorical(2), plates=pixel)
i, j = g.data("i", pairs[0], plates=edge), g.data("j", pairs[1], plates=edge)
g.factor("smoothness", vmp.Potential(0.9 * np.eye(2), state[i], state[j]), plates=edge)

tone = g.add("tone", vmp.Normal(g.data("guess", [0, 1], plates=shade), sd=0.5), plates=shade)
noise = g.add("noise", vmp.Gamma(1, rate=1))
g.add("reading", vmp.Normal(tone[state], precision=noise), plates=pixel, observed=noisy.ravel())

fit = vmp.infer(g)

light = fit["state"].probs[:, 1].reshape(clean.shape)
print(f"Wrong pixels: {np.mean((noisy > 0.5) != clean):.1%} before, {np.mean((light > 0.5) != clean):.1%} after")
print(f"Tones {fit['tone'].mean.round(2)}, noise sd {fit['noise'].mean ** -0.5:.2f}")
imsave("denoised.png", np.hstack([clean, noisy, light]), cmap="gray", vmin=0, vmax=1)
