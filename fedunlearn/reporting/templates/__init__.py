"""HTML templates, with all inserted text escaped."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template


@cache
def load_template(name: str) -> Template:
    """Return the template in the file `name`, compiled once per process."""
    loader = PackageLoader("fedunlearn.reporting")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined).get_template(name)
