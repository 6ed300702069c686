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
    """`defaults` has the keys `node` and `edge`. `clusters` are those around it, and itself."""

    name: str | None
    defaults: dict[str, Attributes]
    clusters: tuple[_Subgraph, ...] = ()
    depth: int = 0
    attributes: dict[str, str] = field(default_factory=dict)
    members: dict[int, None] = field(default_factory=dict)
    children: dict[str | None, _Subgraph] = field(default_factory=dict)


class Parser:
    """Parses one graph, from its header to its closing brace."""

    def __init__(self, scanner: Scanner) -> None:
        self.scanner = scanner
        self.diagram = Diagram()
        self.index: dict[str, int] = {}
        self.strict = False
        self.named_edges: dict[tuple[int, int, str], int] = {}
        self.clusters: list[_Subgraph] = []
        self.most_nodes = limits.NODES.value
        self.most_edges = limits.EDGES.value

    def graph(self) -> Diagram:
        scanner, diagram = self.scanner, self.diagram
        self.strict = scanner.accept("strict")
        diagram.directed = scanner.accept("digraph")
        if not diagram.directed:
            scanner.expect("graph")
        if scanner.peek() == ID:
            scanner.take_id("a name")
        self.body(_Subgraph(None, {"node": {}, "edge": {}}, attributes=diagram.attributes))
        diagram.ids = list(self.index)
        # A node belongs to the innermost of the first clusters that mention it.
        for cluster in self.clusters:
            path = tuple((it.name or "", it.attributes.get("label", "")) for it in cluster.clusters)
            for node in cluster.members:
                if diagram.clusters.get(node, ()) == path[:-1]:
                    diagram.clusters[node] = path
        return diagram

    def body(self, scope: _Subgraph) -> None:
        scanner = self.scanner
        scanner.expect("{")
        while True:
            scanner.skip_blanks()
            if self.diagram.directed:
                self.plain_statements(scope)
            if scanner.accept("}"):
                return
            if not scanner.accept(";"):
                self.statement(scope)

    def plain_statements(self, scope: _Subgraph) -> None:
        """The hot loop. It does what `statement` does, for the two commonest forms."""
        scanner, index, nodes = self.scanner, self.index, self.diagram.nodes
        find, most_nodes = index.get, self.most_nodes
        add_tail, add_head = self.diagram.tails.append, self.diagram.heads.append
        defaults, edge_defaults = scope.defaults["node"], scope.defaults["edge"]
        # Attribute lists by their text, with the defaults merged in.
        node_lists: dict[str, Attributes] = {}
        edge_lists: dict[str, Attributes] = {}
        nested, bare_edges = scope.depth > 0, not (self.strict or edge_defaults)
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
                    self.edge(node, head, self.listed(match, edge_defaults, edge_lists))
            elif listed is None:
                continue
            elif nodes[node] is defaults:
                nodes[node] = node_lists.get(listed) or self.listed(match, defaults, node_lists)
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

    def statement(self, scope: _Subgraph) -> None:
        scanner = self.scanner
        kind = scanner.peek()
        if kind in ("graph", "node", "edge"):
            self.set_defaults(kind, scope)
            return
        if kind == ID:
            start, key = scanner.position, scanner.take_id("a name")
            if scanner.accept("="):
                scope.attributes[key] = self.value(key)
                return
            scanner.position = start
        ends = [self.end(scope, "a statement or `}`")]
        while (operator := scanner.peek()) in _EDGE_OPERATORS:
            if self.diagram.directed != (operator == "->"):
                wanted = "->" if self.diagram.directed else "--"
                raise scanner.error(f"edges of this graph are written `{wanted}`, not `{operator}`")
            scanner.expect(operator)
            ends.append(self.end(scope, f"a node after `{operator}`"))
        attributes = self.attribute_lists()
        if len(ends) > 1:
            self.edge_chain(ends, {**scope.defaults["edge"], **attributes})
        elif kind == ID and attributes:
            for node in ends[0]:
                self.restyle(node, attributes)

    def set_defaults(self, kind: str, scope: _Subgraph) -> None:
        self.scanner.expect(kind)
        if self.scanner.peek() != "[":
            raise self.scanner.unexpected(f"`[` after `{kind}`")
        if kind == "graph":
            scope.attributes.update(self.attribute_lists())
        else:
            scope.defaults[kind] = {**scope.defaults[kind], **self.attribute_lists()}

    def end(self, scope: _Subgraph, wanted: str) -> Collection[int]:
        """One end of an edge: a subgraph, or nodes separated by commas."""
        scanner = self.scanner
        if scanner.peek() in ("subgraph", "{"):
            # Not a copy: the same statement may reopen the subgraph and add to it.
            return self.subgraph(scope).members
        nodes: list[int] = []
        while not nodes or scanner.accept(","):
            nodes.append(self.node(scanner.take_id(wanted), scope))
            while scanner.accept(":"):
                scanner.take_id("a port")
        return nodes

    def subgraph(self, parent: _Subgraph) -> _Subgraph:
        scanner = self.scanner
        if parent.depth >= limits.NESTING.value:
            raise limits.NESTING.refusal(scanner.line())
        is_named = scanner.accept("subgraph") and scanner.peek() == ID
        name = scanner.take_id("a name") if is_named else None
        if name is None or name not in parent.children:
            new = _Subgraph(name, dict(parent.defaults), parent.clusters, parent.depth + 1)
            parent.children[name] = new
            if name and name.lower().startswith("cluster"):
                new.clusters += (new,)
                self.clusters.append(new)
        scope = parent.children[name]
        self.body(scope)
        if parent.depth:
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
            if len(value) > scanner.longest_label:
                raise limits.LABEL_LENGTH.refusal(scanner.line())
            position = pair.end()
        scanner.position = position
        if scanner.text.startswith("]", position):  # The usual case needs no token.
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
            nodes.append(scope.defaults["node"])
        if scope.depth:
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
        """Add an edge. In a strict graph, or with a `key`, it may be an earlier one again."""
        diagram = self.diagram
        edge = len(diagram.tails)
        key = "" if self.strict else attributes.get("key")
        if key is not None:
            first, second = (tail, head) if diagram.directed or tail < head else (head, tail)
            edge = self.named_edges.setdefault((first, second, key), edge)
        if edge == len(diagram.tails):
            diagram.connect(tail, head, attributes)
        elif attributes:
            diagram.edge_attributes[edge] = {**diagram.edge_attributes.get(edge, {}), **attributes}
