"""The promise, on random programs. PROGRAMS=20000 makes it a long run."""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.soundness import properties
from tests.soundness.programs import programs

BATCHES = 4
QUICK = settings(
    max_examples=int(os.environ.get("PROGRAMS", "200")) // BATCHES,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("batch", range(BATCHES))
def test_a_passing_program_keeps_the_promise(batch):
    @seed(batch)
    @QUICK
    @given(programs, st.randoms(use_true_random=True))
    def holds(source, random):
        properties.keeps_the_promise(source)
        properties.survives_erased_widths(source, random)

    holds()
