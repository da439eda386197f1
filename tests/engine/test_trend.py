"""Seeded growth curves, seen only at the steps where a run takes its snapshots."""

import random

import pytest

from leakscope._analysis.series import trend

SEEDS = range(200)


def snapshot_steps(last):
    steps = [step for step in (1, 2, 3, 4, 5, 8, 12, 17, 23, 30, 37, 44, 51, 57, 64) if step < last]
    while (step := int(steps[-1] * 1.2)) < last and steps[-1] >= 64:
        steps.append(step)
    return [*steps, last]


def judge(curve, last):
    steps = snapshot_steps(last)
    return trend.judge(steps, [curve(step) for step in steps])


def failures(check):
    return [seed for seed in SEEDS if not check(random.Random(seed))]


def test_a_steady_leak_is_found_at_its_rate_whenever_it_starts():
    def check(rng):
        last = rng.choice([60, 300, 5000, 1_000_000])
        rate, start, base = rng.randint(1, 10**7), rng.randint(0, last // 2), rng.randint(0, 10**9)
        found = judge(lambda step: base + rate * max(0, step - start), last)
        return found.growing and found.rate == pytest.approx(rate, rel=0.01)

    assert failures(check) == []


def test_a_leak_every_nth_step_is_found():
    def check(rng):
        last = rng.choice([60, 300, 5000])
        period, size = rng.randint(2, last // 5), rng.randint(10**4, 10**7)
        found = judge(lambda step: size * (step // period), last)
        return found.growing and found.rate == pytest.approx(size / period, rel=0.45)

    assert failures(check) == []


def test_a_leak_under_noise_is_found():
    def check(rng):
        last, rate = rng.choice([60, 300, 5000]), rng.randint(4096, 10**6)
        found = judge(lambda step: rate * step + rng.uniform(0, rate * last / 10), last)
        return found.growing and found.rate == pytest.approx(rate, rel=0.4)

    assert failures(check) == []


def test_a_slow_leak_after_a_steep_warm_up_has_its_own_rate():
    found = judge(lambda step: 10**7 * min(step, 5) + 8192 * step, 60)
    assert found.growing
    assert found.rate == pytest.approx(8192, rel=0.01)


def test_a_sawtooth_is_left_alone_at_any_phase():
    def check(rng):
        last = rng.choice([60, 300, 5000])
        period, size = rng.randint(2, last // 3), rng.randint(10**4, 10**7)
        return not judge(lambda step: size * (step % period), last).growing

    assert failures(check) == []


def test_noise_is_left_alone():
    def check(rng):
        sizes = [rng.randint(1, 300) * 10**4 for _ in range(rng.randint(2, 8))]
        return not judge(lambda _: rng.choice(sizes), rng.choice([60, 300, 5000])).growing

    assert failures(check) == []


def test_a_cache_that_has_filled_is_left_alone():
    def check(rng):
        last = rng.choice([60, 300, 5000])
        full = rng.randint(1, last // 2)
        return not judge(lambda step: 10**5 * min(step, full), last).growing

    assert failures(check) == []


def test_a_cache_that_fills_ever_more_slowly_is_no_leak():
    assert judge(lambda step: 10**8 * (1 - 0.93**step), 60).shape == trend.SLOWING
