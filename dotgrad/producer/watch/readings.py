"""Numbers that are computed on a device, and reach the host together once a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from dotgrad.producer.measure.statistics import StatisticsBuffer, floats, gradient_values

Receiver = Callable[[float], None]

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_EXACT_IN_FLOAT32 = 2**24


class Readings:
    """Each receiver is called at the next `fetch`. A tensor that cannot be read gives no call."""

    def __init__(self) -> None:
        self._buffer = StatisticsBuffer()
        self._receivers: list[tuple[int, Receiver]] = []

    def value(self, scalar: torch.Tensor, receiver: Receiver) -> None:
        self._receivers.append((self._buffer.add_scalar(scalar), receiver))

    def sizes(self, wanted: Sequence[tuple[torch.Tensor, Receiver]]) -> None:
        """The RMS of each gradient, or of this rank's part of it."""
        single: list[tuple[torch.Tensor, Receiver]] = []
        for tensor, receiver in wanted:
            values = gradient_values(tensor)
            if values is not None and values.numel():
                receive = partial(_as_rms, receiver, values.numel())
                if values.dtype == torch.float32:
                    single.append((values, receive))
                else:  # The norm of half-precision values may not fit their type.
                    wide = torch.promote_types(values.dtype, torch.float32)
                    self.value(torch.linalg.vector_norm(values, dtype=wide), receive)
        norms = torch._foreach_norm([values for values, _ in single]) if single else []
        for norm, (_, receiver) in zip(norms, single, strict=True):
            self.value(norm, receiver)

    def checksum(self, tensor: torch.Tensor, receiver: Receiver) -> None:
        """A sum of the bits, which shows the least change of any value."""
        values = floats(tensor)
        if values is not None and values.element_size() in _INTEGERS:
            kind = _INTEGERS[values.element_size()]
            # A prime, so that the high bits count too.
            self.value((values.view(kind).sum() % (_EXACT_IN_FLOAT32 - 3)).float(), receiver)

    def fetch(self) -> None:
        buffer, receivers = self._buffer, self._receivers
        self._buffer, self._receivers = StatisticsBuffer(), []
        buffer.fetch()
        for position, receiver in receivers:
            receiver(buffer.value(position))


def _as_rms(receiver: Receiver, elements: int, norm: float) -> None:
    receiver(norm / elements**0.5)
