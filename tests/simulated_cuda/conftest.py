from contextlib import contextmanager

import pytest

from . import Fault


@pytest.fixture(autouse=True)
def trap(simulated_cuda):
    """Puts every test on a fresh card. `with trap(message)` expects a fault there."""

    @contextmanager
    def fires(match):
        with pytest.raises(Fault, match=match):
            yield
        simulated_cuda.faults.clear()

    return fires
