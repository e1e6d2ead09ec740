"""The soak's verdict. The soak itself is too long for the suite."""

import sys
from collections import Counter
from unittest import mock

import pytest
from support import ROOT

with mock.patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]):
    from soak import ALLOWED_GROWTH, ROUNDS, verdict

pytestmark = pytest.mark.once
USUAL = Counter(answered=5, left=5, refused=1, shed=1)


@pytest.mark.parametrize("name", ALLOWED_GROWTH)
def test_steady_growth_fails_and_a_warm_up_or_a_spike_does_not(name):
    step = ALLOWED_GROWTH[name] // 10 + 1
    (fault,) = verdict([{name: step * i} for i in range(ROUNDS)], USUAL)
    assert fault.startswith(f"{name} grew")
    settling = [{name: step * min(i, ROUNDS // 4)} for i in range(ROUNDS - 1)]
    assert verdict([*settling, {name: 10**9}], USUAL) == []


def test_wrong_answers_and_a_load_without_cancellations_fail():
    flat = [{"threads": 3}] * ROUNDS
    assert verdict(flat, USUAL + Counter(["wrong answer"])) == ["1 times: wrong answer"]
    assert verdict(flat, Counter(answered=5)) == ["no client was counted as left"]
