"""Sets figures beside their targets in Markdown, and writes the figures to JSON and to docs/benchmark.md."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness import ROOT, Bench, Record

PAGE = ROOT / "docs" / "benchmark.md"
MISSED = "**missed**"


@dataclass
class Section:
    """One part of the benchmark. `failures` are what makes the command fail."""

    blocks: list[str]
    records: list[Record]
    failures: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "\n\n".join(self.blocks)


def number(value: float) -> str:
    """Three significant digits, with no exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:.9f}".rstrip("0").rstrip(".")


def times(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio < 10 else f"{number(ratio)}×"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def verdict(target: str, met: bool) -> str:
    return target if met else f"{target}, {MISSED}"


def at_least(ratio: float, target: float | None) -> list[str]:
    """The cells for a ratio and its target."""
    return [times(ratio), "" if target is None else verdict(f"{target:g}×", ratio >= target)]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def without_targets(text: str) -> str:
    """Drops the Target columns of each table. They are for those who work on nnscript, and not for its users."""
    blocks = []
    for block in text.split("\n\n"):
        if block.startswith("|"):
            header, _, *rows = (line[2:-2].split(" | ") for line in block.splitlines())
            kept = [column for column, name in enumerate(header) if name != "Target"]
            block = table([header[column] for column in kept], ([row[column] for column in kept] for row in rows))
        blocks.append(block)
    return "\n\n".join(blocks)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def machine(bench: Bench) -> str:
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = facts.get("model name", "an unnamed processor")
    if "cpu family" in facts:
        vectors = [label for flag, label in [("avx2", "AVX2"), ("avx512f", "AVX-512")] if flag in facts["flags"]]
        name += f" ({', '.join(['family ' + facts['cpu family'], *vectors])})"
    return f"Measured on {bench.threads} of the cores of {name}."


def rewrite_page(name: str, text: str) -> None:
    """Replaces what lies between a section's markers."""
    opening, closing = f"<!-- {name}: generated -->\n", f"<!-- {name}: end -->\n"
    before, opened, rest = PAGE.read_text().partition(opening)
    _, closed, after = rest.partition(closing)
    if not (opened and closed):
        sys.exit(f"{PAGE} needs the lines {opening.strip()} and {closing.strip()}")
    PAGE.write_text(f"{before}{opening}\n{text}\n\n{closing}{after}")


def publish(bench: Bench, sections: Iterable[tuple[str, Section]]) -> None:
    """Writes out each section as it arrives, so that an interrupted run loses little, and then exits."""
    records: dict[str, list[Record]] = {}
    failures = []
    for name, section in sections:
        text = f"{section.text}\n\n{machine(bench)}"
        print(f"## {name.capitalize()}\n\n{text}\n", flush=True)
        records[name] = section.records
        failures += section.failures
        if bench.args.json:
            bench.args.json.write_text(json.dumps(records, indent=1) + "\n")
        if bench.args.update_docs:
            rewrite_page(name, without_targets(text))
    sys.exit("\n".join(failures) or None)
