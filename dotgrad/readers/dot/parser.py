"""The grammar of DOT, with Graphviz's rules for defaults, subgraphs and repeated edges.

Nearly every statement of a large file is `a -> b` or `a [attributes]`. One regular expression
takes runs of those, and each distinct attribute list is parsed once. The rest goes token by token.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise

from dotgrad.base import limits
from dotgrad.model.packing import ATTRIBUTE
from dotgrad.readers.diagram import Attributes, Diagram, Html
from dotgrad.readers.dot.scanner import ID, KEYWORDS, Scanner, unquoted

_UNQUOTED = rf"[0-9]+|(?!(?i:{'|'.join(sorted(KEYWORDS))})\b)[A-Za-z_]\w*"
_PLAIN_ID = rf'((?:{_UNQUOTED})(?=[\s\[;}}-])|"[^"\\]*")'
_OUTSIDE_STRINGS = r'[^\]"</#]*'
# `re` skips to one character much faster than to one of two. This misses a string with two
# backslashes before a quote, which is then left to the scanner.
_QUOTED = r'[^"]*(?:"(?<=[^\\]\\")[^"]*)*(?="(?<!\\"))'
_HTML_BODY = r"[^<>]*(?:<[^<>]*>[^<>]*)*"
_TEXT = rf'(?:"{_QUOTED}"|<{_HTML_BODY}>){_OUTSIDE_STRINGS}'
_ATTRIBUTES = rf"\[({_OUTSIDE_STRINGS}(?:|(?:{_TEXT})+))\]"
# The last, empty alternative stops `finditer` from searching on past another kind of statement.
# The others stand for `?`, which `re` runs more slowly on a group.
_PLAIN_STATEMENT = re.compile(
    rf'{_PLAIN_ID}\s*(?:->\s*{_PLAIN_ID}\s*|)(?:{_ATTRIBUTES}\s*|)(?:;\s*|(?=[\w"}}]))|',
    re.DOTALL | re.ASCII,
)
_PLAIN_PAIR = re.compile(
    rf'([a-z_]+)=(?:([A-Za-z_]\w*|[0-9]+(?:\.[0-9]+)?)|"({_QUOTED})"|<({_HTML_BODY})>)'
    r"(?:[, ] ?(?=[a-z])|(?=\]))",
    re.DOTALL | re.ASCII,
)
_EDGE_OPERATORS = ("->", "--")


@dataclass(eq=False)
class _Subgraph:
    name: str | None
    parent: _Subgraph | None
    node_defaults: Attributes
    edge_defaults: Attributes
    attributes: dict[str, str] = field(default_factory=dict)
    members: dict[int, None] = field(default_factory=dict)
    children: dict[str, _Subgraph] = field(default_factory=dict)
    # Attribute lists by their text, with the defaults merged in.
    node_lists: dict[str, Attributes] = field(default_factory=dict)
    edge_lists: dict[str, Attributes] = field(default_factory=dict)


def parse_graph(scanner: Scanner) -> Diagram:
    """Parse one graph, from its header to its closing brace."""
    try:
        return _Parser(scanner).graph()
    except RecursionError:
        raise scanner.error("subgraphs nest deeper than Python can follow") from None


class _Parser:
    def __init__(self, scanner: Scanner) -> None:
        self.scanner = scanner
        self.diagram = Diagram()
        self.index: dict[str, int] = {}
        self.strict = False
        self.named_edges: dict[tuple[int, int, str], int] = {}
        self.clusters: list[_Subgraph] = []
        self.most_nodes = limits.NODES.value
        self.longest_label = limits.LABEL_LENGTH.value
        self.most_edges = limits.EDGES.value

    def graph(self) -> Diagram:
        scanner, diagram = self.scanner, self.diagram
        self.strict = scanner.accept("strict")
        diagram.directed = scanner.accept("digraph")
        if not diagram.directed:
            scanner.expect("graph")
        if scanner.peek() == ID:
            diagram.name = scanner.take_id("a name")
        self.body(_Subgraph(None, None, {}, {}, diagram.attributes), depth=0)
        diagram.ids = list(self.index)
        self.assign_clusters()
        return diagram

    def body(self, scope: _Subgraph, depth: int) -> None:
        scanner = self.scanner
        scanner.expect("{")
        while True:
            scanner.skip_blanks()
            if self.diagram.directed:
                self.plain_statements(scope)
            if scanner.accept("}"):
                return
            if not scanner.accept(";"):
                self.statement(scope, depth)

    def plain_statements(self, scope: _Subgraph) -> None:
        """The hot loop. It does what `statement` does, for the two commonest forms."""
        scanner, index, nodes = self.scanner, self.index, self.diagram.nodes
        find, most_nodes = index.get, self.most_nodes
        add_tail, add_head = self.diagram.tails.append, self.diagram.heads.append
        defaults, known_lists = scope.node_defaults, scope.node_lists
        nested = scope.parent is not None
        bare_edges = not (self.strict or scope.edge_defaults)
        for match in _PLAIN_STATEMENT.finditer(scanner.text, scanner.position):
            name, head_name, listed = match.groups()
            if name is None:
                break
            node = find(name)
            if node is None and not nested and name[0] != '"' and len(nodes) < most_nodes:
                node = index[name] = len(nodes)
                nodes.append(defaults)
            elif node is None or nested:
                node = self.node(name.strip('"'), scope)
            if head_name is not None:
                head = find(head_name)
                if head is None or nested:
                    head = self.node(head_name.strip('"'), scope)
                if listed is None and bare_edges:
                    add_tail(node)
                    add_head(head)
                else:
                    self.edge(node, head, self.listed(match, scope.edge_defaults, scope.edge_lists))
            elif listed is None:
                continue
            elif nodes[node] is defaults:
                nodes[node] = known_lists.get(listed) or self.listed(match, defaults, known_lists)
            else:
                self.restyle(node, self.listed(match, {}, {}))
        scanner.position = match.start()
        if len(self.diagram.tails) > self.most_edges:
            raise limits.EDGES.refusal()

    def listed(
        self, match: re.Match[str], defaults: Attributes, known: dict[str, Attributes]
    ) -> Attributes:
        text = match[3]
        if text is None:
            return defaults
        if text not in known:
            self.scanner.position = match.start(3)
            known[text] = {**defaults, **self.pairs()}
        return known[text]

    def statement(self, scope: _Subgraph, depth: int) -> None:
        scanner = self.scanner
        kind = scanner.peek()
        if kind in ("graph", "node", "edge"):
            scanner.expect(kind)
            self.set_defaults(kind, scope)
            return
        if kind == ID:
            start, key = scanner.position, scanner.take_id("a name")
            if scanner.accept("="):
                scope.attributes[key] = self.value(key)
                return
            scanner.position = start
        ends = [self.end(scope, depth, "a statement or `}`")]
        while (operator := scanner.peek()) in _EDGE_OPERATORS:
            if self.diagram.directed != (operator == "->"):
                wanted = "->" if self.diagram.directed else "--"
                raise scanner.error(f"edges of this graph are written `{wanted}`, not `{operator}`")
            scanner.expect(operator)
            ends.append(self.end(scope, depth, f"a node after `{operator}`"))
        attributes = self.attribute_lists()
        if len(ends) > 1:
            self.edge_chain(ends, {**scope.edge_defaults, **attributes})
        elif kind == ID and attributes:
            for node in ends[0]:
                self.restyle(node, attributes)

    def set_defaults(self, kind: str, scope: _Subgraph) -> None:
        if self.scanner.peek() != "[":
            raise self.scanner.unexpected(f"`[` after `{kind}`")
        attributes = self.attribute_lists()
        if kind == "graph":
            scope.attributes.update(attributes)
        elif kind == "node":
            scope.node_defaults, scope.node_lists = {**scope.node_defaults, **attributes}, {}
        else:
            scope.edge_defaults, scope.edge_lists = {**scope.edge_defaults, **attributes}, {}

    def end(self, scope: _Subgraph, depth: int, wanted: str) -> Collection[int]:
        """One end of an edge: a subgraph, or nodes separated by commas."""
        scanner = self.scanner
        if scanner.peek() in ("subgraph", "{"):
            # Not a copy: the same statement may reopen the subgraph and add to it.
            return self.subgraph(scope, depth + 1).members
        nodes: list[int] = []
        while not nodes or scanner.accept(","):
            nodes.append(self.node(scanner.take_id(wanted), scope))
            while scanner.accept(":"):
                scanner.take_id("a port")
        return nodes

    def subgraph(self, parent: _Subgraph, depth: int) -> _Subgraph:
        scanner = self.scanner
        if depth > limits.NESTING.value:
            raise limits.NESTING.refusal(scanner.line())
        named = scanner.accept("subgraph") and scanner.peek() == ID
        name = scanner.take_id("a name") if named else None
        scope = None if name is None else parent.children.get(name)
        if scope is None:
            scope = _Subgraph(name, parent, parent.node_defaults, parent.edge_defaults)
            if name is not None:
                parent.children[name] = scope
                if name.lower().startswith("cluster"):
                    self.clusters.append(scope)
        self.body(scope, depth)
        if parent.parent is not None:
            parent.members.update(scope.members)
        return scope

    def attribute_lists(self) -> dict[str, str]:
        attributes: dict[str, str] = {}
        while self.scanner.accept("["):
            attributes |= self.pairs()
        return attributes

    def value(self, key: str) -> str:
        return self.scanner.take_id(f"a value for `{key}`", is_record=key == ATTRIBUTE)

    def pairs(self) -> dict[str, str]:
        """The inside of an attribute list, and its closing bracket."""
        scanner = self.scanner
        attributes = {}
        position = scanner.position
        while pair := _PLAIN_PAIR.match(scanner.text, position):
            key, word, string, html = pair.groups()
            attributes[key] = value = word or (unquoted(string) if html is None else Html(html))
            if len(value) > self.longest_label:
                raise limits.LABEL_LENGTH.refusal(scanner.line())
            position = pair.end()
        scanner.position = position
        if scanner.text.startswith("]", position):
            scanner.position += 1
            return attributes
        while not scanner.accept("]"):
            key = scanner.take_id("an attribute or `]`")
            has_value = scanner.accept("=")
            attributes[key] = self.value(key) if has_value else "true"
            if not scanner.accept(","):
                scanner.accept(";")
        return attributes

    def node(self, name: str, scope: _Subgraph) -> int:
        nodes = self.diagram.nodes
        node = self.index.setdefault(name, len(nodes))
        if node == len(nodes):
            if node >= self.most_nodes:
                raise limits.NODES.refusal()
            nodes.append(scope.node_defaults)
        if scope.parent is not None:
            scope.members[node] = None
        return node

    def restyle(self, node: int, attributes: Attributes) -> None:
        before = self.diagram.nodes[node]
        self.diagram.nodes[node] = after = {**before, **attributes}
        if "fillcolor" in before and before["fillcolor"] != after["fillcolor"]:
            self.diagram.restyled.setdefault(node, []).append(before)

    def edge_chain(self, ends: list[Collection[int]], attributes: Attributes) -> None:
        for tails, heads in pairwise(ends):
            if len(self.diagram.tails) + len(tails) * len(heads) > self.most_edges:
                raise limits.EDGES.refusal(self.scanner.line())
            for tail in tails:
                for head in heads:
                    self.edge(tail, head, attributes)

    def edge(self, tail: int, head: int, attributes: Attributes) -> None:
        diagram = self.diagram
        edge = len(diagram.tails)
        key = "" if self.strict else attributes.get("key")
        if key is not None:
            first, second = (tail, head) if diagram.directed or tail < head else (head, tail)
            edge = self.named_edges.setdefault((first, second, key), edge)
        if edge == len(diagram.tails):
            diagram.tails.append(tail)
            diagram.heads.append(head)
        if attributes:
            before = diagram.edge_attributes.get(edge)
            diagram.edge_attributes[edge] = {**before, **attributes} if before else attributes

    def assign_clusters(self) -> None:
        """A node belongs to the innermost of the first clusters that mention it."""
        paths: dict[_Subgraph, tuple[tuple[str, str], ...]] = {}
        for cluster in self.clusters:
            outer = cluster.parent
            while outer is not None and outer not in paths:
                outer = outer.parent
            around = () if outer is None else paths[outer]
            paths[cluster] = (*around, (cluster.name or "", cluster.attributes.get("label", "")))
            for node in cluster.members:
                if self.diagram.clusters.get(node, ()) == around:
                    self.diagram.clusters[node] = paths[cluster]
