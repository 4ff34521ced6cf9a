"""The learning-rate schedule, and a step's line in metrics.jsonl."""

import json
import math

import pytest

from meshwright.train.events import StepMetrics
from meshwright.train.steps import lr_factor


def test_the_rate_rises_for_a_tenth_then_falls_to_a_tenth():
    factors = [lr_factor(step, steps=40) for step in range(40)]
    assert factors[:4] == [0.25, 0.5, 0.75, 1.0]
    assert factors[3:] == sorted(factors[3:], reverse=True)
    assert factors[-1] == pytest.approx(0.1)
    assert lr_factor(0, steps=1) == 1.0


def test_values_that_json_lacks_are_null():
    metrics = StepMetrics(1, math.nan, math.inf, 0.1, 8, 1, 2.0, skipped=True)
    line = json.loads(metrics.to_json())
    assert (line["loss"], line["grad_norm"], line["lr"], line["skipped"]) == (None, None, 0.1, True)
