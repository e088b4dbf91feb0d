"""Parse HTML into an element tree, and fail on unbalanced tags."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

_VOID_TAGS = ("meta", "link", "input", "br", "hr", "img", "wbr", "col")


class _TreeParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.builder = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, {name: value or "" for name, value in attributes})
        if tag in _VOID_TAGS:
            self.builder.end(tag)

    def handle_endtag(self, tag):
        assert self.builder.end(tag).tag == tag, f"unbalanced </{tag}> at {self.getpos()}"

    def handle_data(self, data):
        self.builder.data(data)


def parse_html(text):
    parser = _TreeParser()
    parser.feed(text)
    return parser.builder.close()
