"""What users' programs may rely on. Running this file writes the list anew: only add to it."""

import contextlib
import importlib
import inspect
import io
import re
from pathlib import Path

import pytest

from hpctrain.cli.main import COMMANDS, main

LISTED = Path(__file__).with_name("public.txt")
MODULES = ",.training,.graph,.trees,.sparse,.compat.ray_train,.compat.ray_train.torch".split(",")


def signature(function):
    with contextlib.suppress(ValueError):  # an exception's is built in
        found = inspect.signature(function)
        bare = [one.replace(annotation=one.empty) for one in found.parameters.values()]
        return str(inspect.Signature([one for one in bare if one.name != "self"]))
    return ""


def names():
    for module in (importlib.import_module(f"hpctrain{ending}") for ending in MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}{signature(value)}"
            for method, function in inspect.getmembers(value, inspect.isroutine):
                is_ours = (getattr(function, "__module__", "") or "").startswith("hpctrain")
                if is_ours and name != "Store" and not method.startswith("_"):
                    yield f"{module.__name__}.{name}.{method}{signature(function)}"


def flags():
    for command in (*COMMANDS, "train graph", "train trees", "train sparse"):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([*command.split(), "--help"])
        found = re.findall(r"(?m)^  (--[\w-]+)", text.getvalue())
        yield " ".join(["hpctrain", command, *sorted(found)])


@pytest.mark.parametrize("lines", [names, flags])
def test_the_public_surface_is_the_listed_one(lines):
    start = "hpctrain." if lines is names else "hpctrain "
    listed = [line for line in LISTED.read_text().splitlines() if line.startswith(start)]
    assert list(lines()) == listed


if __name__ == "__main__":
    LISTED.write_text("".join(f"{line}\n" for line in (*names(), *flags())))
