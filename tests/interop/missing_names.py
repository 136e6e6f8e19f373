"""Compares the names in the script reference with those of the installed Keras.

It fails if docs/coming-from-keras.md does not list just what is missing. --update-docs rewrites that list.
"""

import re
import sys
import textwrap
from collections import defaultdict
from types import ModuleType

import keras

from common import ROOT

PAGE = ROOT / "docs" / "coming-from-keras.md"
OPENING, CLOSING = "<!-- missing: generated -->\n", "<!-- missing: end -->\n"

# Each of Keras's modules, and whether its classes or its functions are compared.
CLASSES = ["layers", "initializers", "regularizers", "constraints", "optimizers", "optimizers.schedules"]
CLASSES += ["losses", "metrics", "callbacks"]
FUNCTIONS = ["activations", "ops", "ops.image", "ops.linalg", "random"]
# What a script has in another form, as the side-by-side table and the reference show.
IN_ANOTHER_FORM = {
    "layers": {"InputLayer"},
    "initializers": {"Initializer"},
    "regularizers": {"Regularizer"},
    "constraints": {"Constraint"},
    "optimizers.schedules": {"LearningRateSchedule"},
    "losses": {"Loss"},
    "callbacks": {"Callback", "History", "ProgbarLogger"},
    "ops": {"array", "convert_to_tensor", "get_item", "var"},
}
NOT_OPERATIONS = {"serialize", "deserialize", "get"}


def our_names() -> dict[str, set[str]]:
    """By the reference's heading. A loss also serves as a metric."""
    reference = (ROOT / "docs" / "script-reference.md").read_text().partition("What follows is generated")[2]
    names: dict[str, set[str]] = defaultdict(set)
    for section in reference.split("\n### ")[1:]:
        heading, _, body = section.partition("\n")
        if heading.endswith(" classes"):
            names[heading] |= set(re.findall(r"^#### (\w+)", body, re.MULTILINE))
        else:
            pattern = r"`t\.(\w+)\(" if heading == "Activations" else r"^\| `(?:t\.)?(\w+)"
            names["functions"] |= set(re.findall(pattern, body, re.MULTILINE))
    names["Metric classes"] |= names["Loss classes"]
    return names


def missing(path: str, ours: dict[str, set[str]]) -> tuple[list[str], int]:
    """The names that one of Keras's modules has and we lack, and how many it has. Aliases count once."""
    module = keras
    for part in path.split("."):
        module = getattr(module, part)
    aliases = defaultdict(list)
    for name, item in vars(module).items():
        is_wanted = callable(item) and isinstance(item, type) == (path in CLASSES)
        if is_wanted and not isinstance(item, ModuleType) and name[0] != "_" and name not in NOT_OPERATIONS:
            aliases[id(item)].append(name)
    family = path.rpartition(".")[2].removesuffix("s").replace("losse", "loss").capitalize()
    known = ours["functions"] | ours[f"{family} classes"] | IN_ANOTHER_FORM.get(path, set())
    if path == "random":
        known = {name.removeprefix("random_").replace("int", "randint") for name in known if "random_" in name}
    return sorted(min(names) for names in aliases.values() if known.isdisjoint(names)), len(aliases)


def listing() -> str:
    ours, paragraphs = our_names(), []
    for path in CLASSES + FUNCTIONS:
        names, count = missing(path, ours)
        if names:
            text = f"- **`keras.{path}`**, {len(names)} of {count}: {', '.join(names)}."
            paragraphs.append(textwrap.fill(text, 120, subsequent_indent="  "))
    return "\n".join(paragraphs)


def main() -> None:
    page = PAGE.read_text()
    before, _, rest = page.partition(OPENING)
    current = f"{before}{OPENING}\n{listing()}\n\n{CLOSING}{rest.partition(CLOSING)[2]}"
    if "--update-docs" in sys.argv:
        PAGE.write_text(current)
    elif current != page:
        sys.exit(f"{PAGE.name} is stale: run {sys.argv[0]} --update-docs")


if __name__ == "__main__":
    main()
