"""What the verbs take as `method=`."""

from typing import ClassVar


class Algorithm:
    """A way to infer states. A subclass is a record, and has a method for each verb that it offers.

    Such a method has the arguments of the verb, with `inputs` and `mask` as keywords. A belief that `begin`
    returns names its algorithm as `method`, so that `update` and `predict` find it.
    """

    # Whether it draws random numbers. Its methods then take `key` as a keyword, unless it comes first.
    is_random: ClassVar[bool] = False
