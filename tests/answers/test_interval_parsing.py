import random

import pytest

from framerepeat_hf.answers.intervals import compute_iop, compute_iou, find_intervals, fit_intervals, format_intervals


@pytest.mark.parametrize(
    ("text", "intervals"),
    [
        ("<think>at 1-2 s</think><time_interval>[3.5, 8]</time_interval>", [(3.5, 8)]),
        ("<time_interval>[20, 5], [30s, 41.5s]", [(5, 20), (30, 41.5)]),
        ("<time_interval>01:05 - 1:00:10</time_interval>", [(65, 3610)]),
        ("Look from 12 to 18 seconds.", [(12, 18)]),
        ("between 2 and 3 minutes", [(120, 180)]),
        ("from 1 minute 30 seconds to 2 minutes", [(90, 120)]),
        ("from 50 seconds until 1m10s", [(50, 70)]),
        ("from ten to twenty-five seconds", [(10, 25)]),
        ("First 1-2 s, but rather 00:07 to 00:09.", [(7, 9)]),
        ("There are 2 to 3 men.", []),
        ("<time_interval>[start, end]</time_interval>", []),
        ("It is 2.5 to 3.5 meters tall.", []),
        ("It starts with 2 men and ends with 3 women.", []),
        ("The scores are 1.5, 2.5.", []),
        ("The event happens from 12 to 18.", [(12, 18)]),
        ("从1分30秒到2分钟", [(90, 120)]),
        ('<time_interval>[{"start": 1, "end": 2}, {"start": 5, "end": 6}]', [(1, 2), (5, 6)]),
    ],
)
def test_find_intervals_parses_common_notations(text, intervals):
    assert find_intervals(text) == intervals


@pytest.mark.parametrize(
    "template",
    [
        '{{"start_time": {start}, "end_time": {end}}}',
        '```json\n[\n  {{\n    "end": "{end}s",\n    "label": "cat",\n    "start": "{start}s"\n  }}\n]\n```',
        '{{"start_time": "00:{start}", "end_time": "00:{end}"}}',
        "starts at {start} seconds and ends at {end} seconds",
        "The event begins at around {start} s. It finishes at {end} s.",
        "**Start time:** {start}\n**End time:** {end}",
        "{start} to {end}",
        "The event happens in {start} - {end}.",
        "<answer>{start}, {end}</answer>",
        "From 00:{start}0s to 00:{end}0s",
        "00:00:{start}00 --> 00:00:{end}00",
        "from <{start} seconds> to <{end} seconds>",
        "from **{start}** to **{end}** seconds",
        "from the {start}-second mark to the {end}-second mark",
        "<|begin_of_box|>{start}-{end}<|end_of_box|>",
        '{{"segment": [\n  {start},\n  {end}\n]}}',
        '{{"from": {start}, "to": {end}}}',
        "from second {start} to second {end}",
        "from t={start} up to t={end}",
        "<{start}><{end}>",
        "（{start}，{end}）",
        "从{start}秒到{end}秒",
        "在第{start}秒至第{end}秒之间",
        "开始时间：{start}秒，结束时间：{end}秒",
        "从{start}秒开始，到{end}秒结束",
        "在{start}秒开始，在{end}秒结束",
    ],
)
def test_find_intervals_is_invariant_to_notation(template):
    rng = random.Random(0)
    random_spans = (tuple(tenths / 10 for tenths in sorted(rng.sample(range(100, 600), 2))) for _ in range(20))
    for start, end in [(12.0, 18.5), *random_spans]:
        assert find_intervals(template.format(start=start, end=end)) == [(start, end)]


def test_random_intervals_round_trip_and_fit_bounds():
    rng = random.Random(0)
    for _ in range(1000):
        spans = [tuple(sorted(round(rng.uniform(0, 150), 1) for _ in "ab")) for _ in range(rng.randint(1, 4))]
        assert find_intervals(format_intervals(spans)) == spans
        low = rng.uniform(0, 50)
        high = low + rng.uniform(0.5, 80)
        fitted = fit_intervals(spans, (low, high), 2, 3)
        assert all(low <= start and end <= high and end - start >= min(2, high - low) - 1e-9 for start, end in fitted)
        assert all(first[1] < second[0] for first, second in zip(fitted, fitted[1:], strict=False))
        assert bool(fitted) == any(start <= high and end >= low for start, end in spans)
        noise = "".join(rng.choices([*"0123456789:.,-[] sm", " to ", "<time_interval>"], k=20))
        assert all(0 <= start <= end for start, end in find_intervals(noise))


def test_iou_and_iop_use_maximum_over_targets():
    assert (compute_iou((2, 6), [(0, 1), (4, 8)]), compute_iop((2, 6), [(0, 1), (4, 8)])) == (2 / 6, 0.5)
    assert compute_iou((2, 6), [(7, 8)]) == compute_iou(None, [(0, 1)]) == 0
