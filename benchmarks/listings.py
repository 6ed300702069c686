"""How many edges come back from the text of a picture.

python -m benchmarks.listings [TORCHVIZ_DOT]...

Graphviz paints each graph, dotgrad reads the text alone, and the SVG's own edges are the answer.
"""

import re
import sys
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path

from dotgrad.readers.lines import lines_in
from dotgrad.readers.listing.boxes import ACCUMULATOR, find_boxes
from dotgrad.readers.listing.recovery import recover
from tests import nets
from tests.readers import listing_cnns, listing_cnns_more, listings
from tests.support import CORPUS

BOTH = (False, True)
FAMILIES = {
    "Plain CNN": [partial(listings.plain, bias=bias) for bias in BOTH],
    "Residual CNN": [
        partial(listings.residual, block, bias=bias, skip_first=first)
        for block, bias, first in product(listings.BLOCKS, BOTH, BOTH)
    ],
    "DenseNet": [partial(listings.dense, depths) for depths in ((4, 6, 4), (6, 12, 24))],
    "U-Net": [partial(listings.u_shaped, skip_first=first) for first in BOTH],
    "Transformer": [partial(nets.transformer, depth) for depth in (2, 6)],
    "Unrolled RNN": [partial(nets.unrolled_rnn, steps) for steps in (4, 12)],
}
TORCH_SETS = {
    "Small CNNs, first set": listing_cnns.MODELS,
    "Small CNNs, second set": listing_cnns_more.MODELS,
}


def score(dot, named):
    """Correct and total edges, of all and of those between two ops, and whether all are right."""
    svg = listings.painted(dot)
    ids = re.findall(r'class="node">\s*<title>([^<]*)</title>', svg)
    place = {id_: index for index, id_ in enumerate(ids)}
    arrows = re.findall(r"<title>(\w+)&#45;&gt;(\w+)</title>", svg)
    true = Counter((place[tail], place[head]) for tail, head in arrows)
    boxes, _ = find_boxes(lines_in(listings.text_of(svg)))
    if len(boxes) != len(ids):
        sys.exit(f"found {len(boxes)} of the picture's {len(ids)} labels; is it torchviz's?")
    if not named:
        boxes = [box._replace(name=None) for box in boxes]
    diagram = recover(boxes).picture.diagram(boxes)
    found = Counter(zip(diagram.tails, diagram.heads, strict=True))

    ops = {index for index, box in enumerate(boxes) if box.op not in (None, ACCUMULATOR)}
    kinds = {
        "all": lambda _, head: boxes[head].op != ACCUMULATOR,
        "ops": lambda tail, head: tail in ops and head in ops,
    }
    tally = Counter(exact=int(found == true), graphs=1)
    for kind, counts in kinds.items():
        right, wanted, given = (
            sum(number for edge, number in edges.items() if counts(*edge))
            for edges in (found & true, true, found)
        )
        tally.update({f"{kind} right": right, kind: max(wanted, given)})
    return tally


def row(title, dots):
    cells = []
    for named in (True, False):
        tally = Counter()
        for dot in dots:
            tally.update(score(dot, named))
        shares = [
            tally[f"{kind} right"] / tally[kind] if tally[kind] else 1 for kind in ("all", "ops")
        ]
        cells += [f"{tally['exact']} of {tally['graphs']}", *(f"{share:.1%}" for share in shares)]
    return f"| {' | '.join([title, *cells])} |"


def main(paths):
    print("| Graphs | Exact | Edges | Between ops | Nameless: exact | Edges | Between ops |")
    print("|---" * 7 + "|")
    if not paths:
        for title, builders in FAMILIES.items():
            dots = [write(build()) for build in builders for write in listings.DIALECTS.values()]
            print(row(title, dots), flush=True)
        for title, models in TORCH_SETS.items():
            print(row(title, list(map(listing_cnns.exported, models.values()))), flush=True)
    for path in paths or sorted((CORPUS / "torchviz").glob("*.dot")):
        print(row(f"`{path.name}`", [path.read_text(encoding="utf-8")]), flush=True)


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
