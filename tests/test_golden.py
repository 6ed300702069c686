"""The DOT of a few pictures, so that any change to one shows in a review."""

import pytest

from tests.support import CORPUS, GOLDEN, cli

COMMANDS = {
    "cnn": ["collapse", CORPUS / "torchviz" / "residual_cnn.dot"],
    "transformer": ["collapse", CORPUS / "transformer.dot"],
    "group": ["group", CORPUS / "torchviz" / "unet.dot", "--depth", 2],
    "diff": ["diff", CORPUS / "residual_cnn.dot", CORPUS / "residual_cnn_no_skip.dot"],
    "listing": ["collapse", GOLDEN / "listing.txt"],
}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_picture_is_as_it_was(name, golden):
    golden(f"{name}.dot", cli(*COMMANDS[name], "-f", "dot").stdout)
