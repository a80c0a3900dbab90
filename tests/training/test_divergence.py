"""Which courses of the loss are divergence, and which are spikes."""

import json

import pytest

from meshlm.objectives import Mean, Outcome
from meshlm.training.divergence import Diverged, Divergence


def watch(losses, kept, first=1):
    divergence = Divergence(kept, num_ids=100, factor=4.0)  # A uniform guess has 4.6.
    for step, loss in enumerate(losses, first):
        divergence.observe(step, Outcome({"loss": Mean(loss, 1.0)}, {}, 1))
    return divergence


def test_a_spike_that_passes_is_no_divergence():
    divergence = watch([4.0, 3.0, *[900.0] * 20, 3.0, *[9.0] * 60], {})
    divergence.check()
    assert divergence.sound_step == 22


def test_a_loss_that_settles_above_a_guess_has_diverged():
    with pytest.raises(Diverged, match="rose to 900 at step 3"):
        watch([4.0, 3.0, 900.0, *[9.0] * 50], {})


def test_a_spike_at_a_preemption_is_judged_after_it():
    kept = {}
    divergence = watch([4.0, 3.0, 900.0], kept)
    divergence.postponed = True
    divergence.check()
    watch([3.0], json.loads(json.dumps(kept)), first=4).check()
    resumed = watch([9.0], json.loads(json.dumps(kept)), first=4)
    assert resumed.sound_step == 1
    with pytest.raises(Diverged, match="at step 3"):
        resumed.check()
