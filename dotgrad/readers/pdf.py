"""A PDF that torchviz drew. It keeps no node ids, so its text is read as a listing."""

from __future__ import annotations

import io
import logging

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.readers.source import Source

_ADVICE = "use the DOT file that torchviz saved beside it, or render that as SVG"


def recognises(source: Source) -> bool:
    return source.is_pdf


def read(source: Source) -> list[Graph]:
    from dotgrad.readers import listing

    text = _text(source.data)
    if not text.strip():
        raise DotgradError(f"the PDF has no text: it is blank, or only an image; {_ADVICE}")
    labels = Source(text.encode("utf-8", "replace"), source.name)
    if not listing.recognises(labels):
        raise DotgradError(f"the PDF's text is not that of a torchviz picture; {_ADVICE}")
    return listing.read(labels)


def _text(data: bytes) -> str:
    """The text in paint order. pypdf's own joining would run neighbouring labels together."""
    import pypdf

    runs: list[str] = []
    # pypdf logs each flaw that it works around, which would hide dotgrad's own message.
    logger = logging.getLogger("pypdf")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        size = 0
        for page in pypdf.PdfReader(io.BytesIO(data)).pages:
            content = page.get_contents()
            size += 0 if content is None else len(content.get_data())
            limits.FILE_BYTES.enforce(size)
            page.extract_text(visitor_text=lambda text, *_: runs.append(text))
    except DotgradError:
        raise
    except pypdf.errors.FileNotDecryptedError:
        raise DotgradError("the PDF needs a password; save a copy without one") from None
    except Exception as error:  # On a damaged file pypdf raises KeyError, TypeError and the like.
        raise DotgradError(f"the PDF is damaged or cut short ({error})") from None
    finally:
        logger.setLevel(level)
    return "\n".join(runs)
