"""Linear-response covariances (Giordano, Broderick and Jordan, 2015). docs/uncertainty.md has the derivation.

Let H be the derivative of the messages by the moments, and V that of each q-factor's moments by its natural parameters.
The covariance of the sufficient statistics is (I - V H)^-1 V. Neither is formed: both act on a few directions at once.
"""
