"""How often workers report to Ray, on a simulated clock."""

from itertools import pairwise

import pytest

from torchtune_neuron.launcher.ray_reports import PacedReports


@pytest.mark.parametrize("step_seconds", [0.01, 0.1, 1.0, 30.0])
def test_workers_report_the_same_steps_and_never_wait_for_ray(step_seconds):
    now, sent, first, second = [0.0], [], [], []

    def send(value):
        sent.append(value)
        return value

    workers = [
        PacedReports(lambda values: first.append((now[0], values)), send, lambda: now[0]),
        PacedReports(second.append, lambda value: sent[-1], lambda: 7 * now[0]),
    ]
    for line in [*({"step": step, "loss": 1 / step} for step in range(1, 2001)), {"step": 2000, "val_loss": 3.0}]:
        now[0] += step_seconds
        for worker in workers:
            worker.add(line)
    gaps = [later - earlier for (earlier, _), (later, _) in pairwise(first)]
    assert min(gaps) > 2
    assert max(gaps) < 6 + step_seconds
    assert len(sent) <= 12 * (len(first) + 1)
    for worker in workers:
        worker.flush()
    assert second == [values for _, values in first]
    assert second[-1] == {"step": 2000, "loss": 1 / 2000, "val_loss": 3.0}
