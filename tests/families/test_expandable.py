"""The verbs and the EM driver on the least `Expandable`: an ordinary model with each state in two halves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinf as ji
from jaxinf.emissions import Evidence
from jaxinf.emissions.rules import fitted_distributions
from jaxinf.families import Expandable
from jaxinf.hmm.chain import Chain, length_of
from jaxinf.hmm.learning_step import all_rows, fitted_emission
from jaxinf.hmm.model import as_model, checks
from jaxinf.learning.family import Step

pytestmark = pytest.mark.usefixtures("x64")


@ji.record
class Halved(Expandable):
    initial: object
    transition: object
    emission: object

    @property
    def whole(self):
        return ji.HMM(self.initial, self.transition, self.emission)

    def as_arrays(self, dtype):
        return Halved(**vars(as_model(self.whole, dtype)))

    def expect_data(self, steps, observations, inputs):
        self.emission.expect_observations(observations, 2)

    def checks(self, observations, inputs):
        return checks(self.whole, observations)

    def chain(self, series):
        evidence = Evidence(jnp.repeat(self.emission.evidence(series.observations).merged(), 2, 1))
        moves = jnp.kron(self.transition, jnp.full((2, 2), 0.5))
        return Chain(
            jnp.repeat(self.initial, 2) / 2, moves, evidence, length_of(series.observations), jnp.bool(True)
        )

    def simulate(self, key, steps, inputs):
        return tuple(ji.sample(key, self.whole, steps))

    def own_probs(self, probs):
        return probs[..., ::2] + probs[..., 1::2]

    def own_states(self, path):
        return path // 2

    def own_moves(self, table):
        return self.own_probs(self.own_probs(table).mT).mT

    def patterns(self):
        return ji.hmm.FAMILY.patterns(self.whole)

    def fitted(self, value, expectations, data, rules):
        (first, moves), weights = expectations
        emission, *flags = fitted_emission(self.emission, all_rows(data), weights, rules.under("emission"))
        initial = fitted_distributions(self.own_probs(first), self.initial, rules, "initial")
        transition = fitted_distributions(self.own_moves(moves), self.transition, rules, "transition")
        return Step(value, Halved(initial.value, transition.value, emission.value), *flags)


def halved(rate=5.0):
    return Halved([0.3, 0.7], [[0.9, 0.1], [0.2, 0.8]], ji.emissions.Poisson([1.0, rate]))


COUNTS = np.array([0, 3, np.nan, 6, 1, np.nan])


def test_the_verbs_agree_with_the_ordinary_model():
    def everything(model):
        smoothed = ji.smooth(model, COUNTS, pairwise=True)
        later = ji.smooth(model, COUNTS, lag=1).probs, ji.forecast(model, COUNTS, 2).probs
        return smoothed, later, ji.decode(model, COUNTS).states, ji.log_likelihood(model, COUNTS)

    jax.tree.map(
        lambda a, b: assert_allclose(a, b, atol=1e-12), everything(halved()), everything(halved().whole)
    )


def test_an_invalid_member_has_a_status_and_no_gradient():
    with pytest.raises(ValueError, match="rates"):
        ji.filter(halved(-1.0), COUNTS)
    with pytest.raises(ValueError, match="takes none"):
        ji.filter(halved(), COUNTS, inputs=COUNTS)
    values, slopes = jax.vmap(jax.value_and_grad(lambda rate: ji.log_likelihood(halved(rate), COUNTS)))(
        np.array([5.0, -1.0])
    )
    expected = jax.grad(lambda rate: ji.log_likelihood(halved(rate).whole, COUNTS))(5.0)
    assert np.isnan(values[1])
    assert_allclose(slopes, [expected, 0], rtol=1e-10)


def test_em_takes_the_ordinary_steps_on_ragged_sequences():
    data, method = ji.Sequences([COUNTS, [7, 4, 0]]), ji.EM(3, 0, False)
    ours, ordinary = (ji.fit(model, data, method=method) for model in (halved(), halved().whole))
    jax.tree.map(
        assert_allclose, (ours.model.whole, ours.log_likelihood), (ordinary.model, ordinary.log_likelihood)
    )
