"""Imports run one way, down this list."""

import ast
import subprocess
import sys
from pathlib import Path

import steadfit

LAYERS = [
    {"__main__"},
    {"cli", "course"},
    {"api"},
    {"results", "plots", "io", "datasets"},
    {"waterfall", "estimation"},
    {"engines"},
    {"problem"},
    {"distributions", "models"},
    {"likelihoods"},
    {"data", "runtime"},
    {"errors"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
PACKAGE = Path(steadfit.__file__).parent


def imported(source):
    """The package's top-level modules that some code imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "relative imports would hide from this check"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        parts = (name.split(".") for name in names)
        yield from (
            part[1] for part in parts if part[0] == "steadfit" and part[1:] and part[1] in DEPTH
        )


def test_no_module_imports_from_a_layer_above():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert [name for name in imported(path.read_text()) if DEPTH[name] < DEPTH[own]] == [], path


def test_the_check_sees_every_form_of_import():
    source = "import steadfit.api\nfrom steadfit import cli\ndef f():\n from steadfit.io.x import y"
    assert list(imported(source)) == ["api", "cli", "io"]


def test_a_fit_imports_no_heavy_library():
    code = (
        "import sys, steadfit as sf\n"
        "print(sf.fit(sf.models.line, sf.datasets.hogg2010(), outliers=True))\n"
        "x = [k / 7 for k in range(900)]\n"
        "data = sf.Data(x, [0, 1, 2] * 300, 1, upper=[True, False, False] * 300)\n"
        "print(sf.fit(sf.models.line, data).diagnostics['emulator_error'])\n"
        "print({'astropy', 'pandas', 'scipy', 'matplotlib', 'sympy', 'arviz'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).splitlines()[-1] == b"set()"
