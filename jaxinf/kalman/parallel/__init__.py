"""The Kalman filter, smoother and score, parallel in time.

Stretches of time lie side by side in lanes, and each lane takes the steps of the sequential engine. Only the
state in which a lane starts comes from an associative scan, over summaries of the stretches. Each lane must
then end where the next began. Where these seams do not close, the caller runs the sequential engine.
"""

from jaxinf.kalman.parallel.tasks import perform_in_parallel

__all__ = ["perform_in_parallel"]
