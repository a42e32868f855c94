"""Every benchmark imports, so that a rename in the package cannot break one unnoticed."""

import pkgutil
from importlib import import_module

import pytest

import benchmarks
from benchmarks.__main__ import PARTS

MODULE_NAMES = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}
OPTIONAL_DEPENDENCIES = {
    "backpack_reference": "backpack",
    "curvature": "backpack",
    "tables": "lifelines",
}


@pytest.mark.parametrize("name", sorted(MODULE_NAMES | set(PARTS)))
def test_benchmark_module_imports_and_is_listed_if_it_has_main(name):
    if name in OPTIONAL_DEPENDENCIES:
        pytest.importorskip(OPTIONAL_DEPENDENCIES[name])
    module = import_module(f"benchmarks.{name}")
    assert hasattr(module, "main") == (name in (*PARTS, "__main__"))


def test_writing_an_empty_table_keeps_the_rest_of_the_page(tmp_path, monkeypatch):
    from benchmarks import __main__ as program

    remainder = "<!-- end -->\nText\n<!-- second -->\n| 2 |\n<!-- end -->\n"
    (page := tmp_path / "results.md").write_text(f"<!-- first -->\n{remainder}")
    monkeypatch.setattr(program, "RESULTS_PAGE", page)
    program.write_table("first", "| 1 |")
    assert page.read_text() == f"<!-- first -->\n| 1 |\n{remainder}"
