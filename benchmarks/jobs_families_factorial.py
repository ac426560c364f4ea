"""Exact inference in factorial models, beside the ordinary model on their joint states."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.job import Job, jitted

STEPS, COORDINATES = 2000, 4


def contender(verb, chains, states, expanded):
    import jaxinf as ji
    from jaxinf.families.parallel import Parallel, digits, joint_initial

    rng = np.random.default_rng(0)
    transition = 0.8 * np.eye(states) + 0.2 * rng.dirichlet(np.full(states, 5), (chains, states))
    emission = ji.AdditiveNormal(rng.normal(size=(chains, states, COORDINATES)), np.eye(COORDINATES))
    model = ji.FactorialHMM(np.full((chains, states), 1 / states), transition, emission)

    def as_run(own):
        if not expanded:
            return own
        moves = Parallel(jnp.unstack(own.transition)).dense()
        return ji.HMM(joint_initial(jnp.unstack(own.initial)), moves, own.emission.joint())

    def smooth(own, ys):
        found = ji.smooth(as_run(own), ys)
        counts = found.transition_counts
        if not expanded:
            return found.log_likelihood, found.probs, counts[0]
        return (
            found.log_likelihood,
            own.own_probs(found.probs),
            counts.reshape(2 * (states, len(counts) // states)).sum((1, 3)),
        )

    def viterbi(own, ys):
        path = ji.decode(as_run(own), ys).states
        return (digits(path, (states,) * chains) if expanded else path,)

    def gradient(own, ys):
        return tuple(jax.tree.leaves(jax.value_and_grad(lambda m: ji.log_likelihood(as_run(m), ys))(own)))

    function = {"smooth": smooth, "Viterbi": viterbi, "gradient": gradient}[verb]
    return jitted(function, model, ji.sample(jax.random.key(0), model, STEPS).observations)


JOBS = [
    Job(
        f"Families, factorial {verb}, {chains} chains of {states} states, {STEPS:,} steps",
        partial(contender, verb, chains, states, False),
        {"expanded HMM": partial(contender, verb, chains, states, True)},
        target=5,
    )
    for verb, chains, states in [("smooth", 4, 4), ("smooth", 10, 2), ("Viterbi", 4, 4), ("gradient", 4, 4)]
]
