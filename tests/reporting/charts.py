"""Parsing of the charts that a report embeds."""

import re
from base64 import b64decode
from xml.etree import ElementTree


def parse_chart_texts(html):
    """Return the title of each chart in `html`, with the set of texts that it shows."""
    charts = re.findall(r'alt="(.*?)" src="data:image/svg\+xml;base64,(.*?)"', html)
    return [(title, {*ElementTree.fromstring(b64decode(svg)).itertext()}) for title, svg in charts]
