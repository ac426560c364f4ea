"""IMU preintegration beside GTSAM, whose Python interface takes one sample in each call.

The answers compared are the changes of position and velocity, and the 15×15 covariance.
`python -m benchmarks.jobs_imu > tests/imu/gtsam.json` records the results that the tests compare with.
"""

import json
from functools import partial

import numpy as np

from benchmarks.job import Job, jitted

DT, GRAVITY = 0.005, 9.81
DENSITIES = 2e-3, 1.7e-4, 3e-3, 2e-5


def readings(shape):
    forces, rates = np.random.default_rng(0).normal(size=(2, *shape, 3))
    return forces + np.array([0, 0, GRAVITY]), rates


def ours(shape):
    import jax

    import jaxinf as ji

    def run(forces, rates, noise):
        measured = ji.imu.preintegrate(forces, rates, DT, noise)
        return measured.delta.position, measured.delta.velocity, measured.cov

    function = jax.vmap(run, (0, 0, None)) if len(shape) > 1 else run
    return jitted(function, *readings(shape), ji.imu.Noise(*DENSITIES))


def gtsam_parameters(densities):
    import gtsam

    parameters = gtsam.PreintegrationCombinedParams.MakeSharedU(GRAVITY)
    parameters.setImuFactorErrorMode(gtsam.ImuFactorErrorMode.ComponentWise)
    setters = "Accelerometer", "Gyroscope", "BiasAcc", "BiasOmega"
    for name, density in zip(setters, densities, strict=True):
        getattr(parameters, f"set{name}Covariance")(np.eye(3) * np.square(density))
    # This is the term that jaxinf derives from the accelerometer's noise.
    parameters.setIntegrationCovariance(np.eye(3) * (densities[0] * DT) ** 2 / 12)
    return parameters


def gtsam_covariance(measured):
    """In jaxinf's order, with position and velocity in the first frame."""
    change = np.eye(15)[[3, 4, 5, 0, 1, 2, *range(6, 15)]]
    change[:3, 3:6] = change[6:9, 6:9] = measured.deltaRij().matrix()
    return change @ measured.residualCovariance() @ change.T


def theirs(shape):
    import gtsam

    parameters, bias = gtsam_parameters(DENSITIES), gtsam.imuBias.ConstantBias()
    runs = [
        list(zip(*run, strict=True)) for run in np.stack(readings(shape), -3).reshape(-1, 2, shape[-1], 3)
    ]

    def one(samples):
        measured = gtsam.PreintegratedCombinedMeasurementsManifold(parameters, bias)
        for force, rate in samples:
            measured.integrateMeasurement(force, rate, DT)
        return measured.deltaPij(), measured.deltaVij(), gtsam_covariance(measured)

    return lambda: tuple(map(np.stack, zip(*map(one, runs), strict=True)))


JOBS = [
    Job(f"IMU preintegration, {name}", partial(ours, shape), {"gtsam": partial(theirs, shape)}, target=2)
    for name, shape in {"200 samples": (200,), "10,000 samples": (10_000,), "1,000 × 40": (1000, 40)}.items()
]


def record():
    """Inputs, and what GTSAM makes of them."""
    import gtsam

    def packed(state, bias):
        quaternion = state.attitude().toQuaternion().coeffs()
        return np.concatenate([state.position(), quaternion, state.velocity(), bias.vector()])

    rng = np.random.default_rng(1)
    forces, rates, dt = (x.round(3) for x in (*readings((12,)), rng.uniform(0.01, 0.1, 12)))
    densities = 0.02, [0.002, 0.003, 0.004], [0.03, 0.02, 0.01], 0.001
    parameters, biases = gtsam_parameters(densities), rng.normal(0, 0.03, 6) + rng.normal(0, 1e-3, (3, 6))
    assumed, before, after = (gtsam.imuBias.ConstantBias(own[:3], own[3:]) for own in biases)
    measured = gtsam.PreintegratedCombinedMeasurementsManifold(parameters, assumed)
    default = gtsam.PreintegratedCombinedMeasurements(parameters, assumed)
    for force, rate, interval in zip(forces, rates, dt, strict=True):
        parameters.setIntegrationCovariance(np.eye(3) * (densities[0] * interval) ** 2 / 12)
        measured.integrateMeasurement(force, rate, interval)
        default.integrateMeasurement(force, rate, interval)

    by_state, by_bias = np.zeros((9, 9), order="F"), np.zeros((9, 6), order="F")
    measured.predict(gtsam.NavState(), assumed, by_state, by_bias)
    turn = measured.deltaRij().matrix()
    first = gtsam.NavState(gtsam.Rot3.Expmap(rng.normal(size=3)), *rng.normal(size=(2, 3)))
    predicted = measured.predict(first, before)
    step = rng.normal(0, 0.01, 9)
    # The factor takes only the default integration, in the tangent space. It gets the same step from its own
    # prediction.
    second, other = predicted.retract(step), default.predict(first, before).retract(step)
    variables = first.pose(), first.velocity(), other.pose(), other.velocity(), before, after
    values = gtsam.Values()
    for key, variable in enumerate(variables):
        values.insert(key, variable)
    results = {
        "accelerometer": forces,
        "gyroscope": rates,
        "dt": dt,
        "densities": [np.broadcast_to(density, 3) for density in densities],
        "delta": packed(
            gtsam.NavState(measured.deltaRij(), measured.deltaPij(), measured.deltaVij()), assumed
        ),
        "bias_jacobian": np.vstack([turn @ by_bias[3:6], by_bias[:3], turn @ by_bias[6:]]),
        "cov": gtsam_covariance(measured),
        "first": packed(first, before),
        "predicted": packed(predicted, before),
        "second": packed(second, after),
        "error": second.localCoordinates(predicted),
        "cost": gtsam.CombinedImuFactor(*range(6), default).error(values),
    }
    lines = (f'"{name}": {json.dumps(np.asarray(value).tolist())}' for name, value in results.items())
    print("{", ",\n".join(lines), "}", sep="\n")


if __name__ == "__main__":
    record()
