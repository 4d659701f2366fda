"""Under the first release's categorical kind, a float's token is its `repr`, which is written without Python."""

import numpy as np

from pyfmrt.rows.kinds import Kind
from pyfmrt.schema import Schema, named_field


def test_a_fraction_has_the_key_of_its_repr():
    random = np.random.default_rng(0)
    numbers = [2.0**-power for power in range(1, 1075)] + [0.1, 1e-4, 1e-5, 9.999e-5, 1.5e-7, 2**51 + 0.5, 1 / 3]
    numbers += random.integers(1, 0x4330000000000000, 2000).view(np.float64).tolist()
    numbers += (random.normal(size=2000) * 10.0 ** random.integers(-6, 14, 2000)).tolist()
    numbers += [round(number, digits) for number in random.normal(size=300).tolist() for digits in (1, 3, 8)]
    schema = Schema([named_field("price", Kind("categorical"))])
    for number in numbers:
        for signed in (number, -number) if number % 1 else ():
            assert schema.keys_of("price", signed) == schema.keys_of("price", repr(signed)), signed
