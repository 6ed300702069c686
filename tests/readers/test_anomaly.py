import traceback
import warnings

import pytest

import dotgrad
from tests.nets import parse
from tests.support import need_module

torch = need_module("torch")


def root_of_negative(w):
    return (-w).sqrt()


def overwritten(w):
    return w.exp().add_(1)


def in_a_layer(w):
    return torch.nn.LayerNorm(2)(w * torch.nan)


def printed(forward):
    """What a script prints when its backward pass fails in anomaly mode."""
    with warnings.catch_warnings(record=True) as caught, torch.autograd.set_detect_anomaly(True):
        warnings.simplefilter("always")
        with pytest.raises(RuntimeError) as error:
            forward(torch.ones(2, requires_grad=True)).sum().backward()
    shown = (warnings.formatwarning(w.message, w.category, w.filename, w.lineno) for w in caught)
    return "".join([*shown, *traceback.format_exception(error.value)])


@pytest.mark.parametrize(
    ("forward", "rule", "op", "advice"),
    [
        (root_of_negative, "non-finite", "Sqrt", "epsilon"),
        (overwritten, "backward-failed", "Exp", "out of place"),
        (in_a_layer, "non-finite", "LayerNorm", "infinities"),
    ],
)
def test_check_gives_the_op_the_users_line_and_the_explanation(forward, rule, op, advice):
    (finding,) = dotgrad.check(parse(printed(forward))).findings
    assert (finding.rule, finding.severity, finding.where) == (rule, "error", op)
    assert f"{op} (test_anomaly.py:{forward.__code__.co_firstlineno + 1})" in finding.text
    assert advice in finding.text


def test_the_error_alone_has_no_line():
    graph = parse(printed(root_of_negative).partition("Traceback (most recent")[2])
    assert graph.nodes[-1][:2] == ("op", "SqrtBackward0")
    assert graph.nodes[-1].source is None
    assert "forward call is not in the text" in graph.caveats[-1]
