"""scripts/chart."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from command import QUICK, ROOT, run


def chart(text, *flags):
    command = [sys.executable, ROOT / "scripts/chart", *flags]
    return subprocess.run(command, input=text, capture_output=True, text=True)


def row(case, value, baseline, baseline_value, **changes):
    members = {"case": case, "value": value, "unit": "GB/s", "verified": True}
    members |= {"baseline": baseline, "baseline_value": baseline_value, **changes}
    return json.dumps(members) + "\n"


def panels(done):
    """The texts and the heights of the bars of each panel."""
    assert done.returncode == 0, done.stderr
    return [
        (
            [text.text for text in panel.findall("{*}text")],
            [float(bar.get("height")) for bar in panel.findall("{*}rect")[1:]],
        )
        for panel in ElementTree.fromstring(done.stdout).findall("{*}g")
    ]


def test_it_draws_what_the_benchmark_prints():
    flags = "--only host,latency --block-size 4k,32k --json"
    printed = run("bench", "transfer", *QUICK, *flags.split()).stdout
    drawn = panels(chart(printed, "--cases", "read"))
    assert [texts[0] for texts, _ in drawn] == ["mapped read, GB/s", "host read, GB/s"]
    assert all(len(heights) == 4 and {"4KiB", "32KiB"} <= set(texts) for texts, heights in drawn)


def test_bars_are_to_scale_and_farcopy_gets_its_lowest_figure():
    done = chart(
        row("host read 4KiB", 9, "shared ring", 4) + row("host read 4KiB", 8, "A <peer>", 2)
    )
    [(texts, heights)] = panels(done)
    assert texts == ["host read, GB/s", "4KiB", "8.0", "4.0", "2.0"]
    assert [height / heights[0] for height in heights] == pytest.approx([1, 0.5, 0.25], abs=0.01)
    assert "best plain method" in done.stdout
    assert "A &lt;peer&gt;" in done.stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no row gives GB/s"),
        ("case  path  farcopy\n", "line 1 is not a benchmark's row"),
        ("[1]\n", "line 1 is not a benchmark's row"),
        ('{"case": "host read 4KiB"}\n', "line 1 lacks 'unit'"),
        (row("host read 4KiB", 9, "memcpy", 4, verified=False), "was not verified"),
        (row("host read 4KiB", 0, "memcpy", 4), "has no speed"),
    ],
)
def test_bad_rows_draw_nothing(text, cause):
    done = chart(text)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr
