"""Writes reference.md from the docstrings of the public names: python docs/write_reference.py"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

import pda_fast
from pda_fast.inference import Classifier

PAGE = Path(__file__).with_name("reference.md")
TITLE = "# Reference\n\nGenerated from the docstrings by `make docs`. See also [the terms](terms.md)."
PUBLIC_OBJECTS = [
    pda_fast.PartialAdaptationLoss,
    pda_fast.SelectiveAdversarialLoss,
    pda_fast.ClassWeights,
    pda_fast.SelectiveSGD,
    pda_fast.PartialAdapter,
    pda_fast.load,
    Classifier,
]


def format_signature(name: str, function: Any) -> str:
    """Omits annotations, which would obscure the parameter names."""
    parameters = inspect.signature(function).parameters.values()
    plain = [
        parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"
    ]
    return f"`{name}{inspect.Signature(plain)}`"


def collapse_whitespace(text: str) -> str:
    return re.sub(r"\s+", " ", text)


def parse_docstring(documented: Any) -> tuple[str, list[str]]:
    """Returns the prose, and a list item for each parameter and attribute."""
    prose = []
    items = []
    for section in griffe.Docstring(inspect.getdoc(documented) or "").parse("numpy", warnings=False):
        if isinstance(section.value, str):
            prose.append(collapse_whitespace(section.value))
            continue
        names: dict[str, list[str]] = {}  # The parser repeats a description that several names share.
        for entry in section.value:
            names.setdefault(collapse_whitespace(entry.description), []).append(f"`{entry.name}`")
        items += [f"- {', '.join(shared)}: {text}" for text, shared in names.items()]
    return " ".join(prose), items


def render_members(cls: type) -> Iterator[str]:
    for name, member in vars(cls).items():
        is_code = inspect.isfunction(member) or isinstance(member, property | classmethod)
        if name.startswith("_") or not is_code or not member.__doc__ or member.__doc__.startswith("Internal"):
            continue
        member = getattr(cls, name)
        heading = f"`{name}`" if isinstance(member, property) else format_signature(name, member)
        prose, items = parse_docstring(member)
        yield "\n".join([f"**{heading}** {prose}", *items])


def render_page() -> str:
    parts = [TITLE]
    for public in PUBLIC_OBJECTS:
        prose, items = parse_docstring(public)
        parts += [f"## {public.__name__}", format_signature(public.__name__, public), prose, "\n".join(items)]
        parts += render_members(public) if inspect.isclass(public) else []
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
