"""An LSTM over images or volumes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kerastorch.layers.padding import pad_same


class ConvLSTM(nn.Module):
    """An LSTM whose gates are convolutions. Inputs are (batch, steps, *space, channels).

    It returns the last output, or all of them if `sequences`, and then the final states if `states`. With `reverse` the
    outputs come in the order in which they were computed. A dropout mask serves all of a sequence's steps.
    """

    def __init__(
        self,
        input: nn.Module,
        recurrent: nn.Module,
        *,
        same: bool = False,
        activation: Callable[[Tensor], Tensor] = torch.tanh,
        gate_activation: Callable[[Tensor], Tensor] = torch.sigmoid,
        input_dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        sequences: bool = False,
        states: bool = False,
        reverse: bool = False,
    ) -> None:
        super().__init__()
        self.input, self.recurrent, self.same = input, recurrent, same
        self.activation, self.gate_activation = activation, gate_activation
        self.input_dropout, self.recurrent_dropout = input_dropout, recurrent_dropout
        self.sequences, self.states, self.reverse = sequences, states, reverse

    def forward(self, x: Tensor, *initial: Tensor) -> Any:
        input_noise = self.draw_noise(x[:, 0], self.input_dropout)
        inputs = [self.gates(self.input, step, input_noise, self.same) for step in x.unbind(1)]
        hidden, cell = initial or [torch.zeros_like(inputs[0][0])] * 2
        noise, outputs = self.draw_noise(hidden, self.recurrent_dropout), []
        for step in inputs[::-1] if self.reverse else inputs:
            write, keep, new, show = map(torch.add, step, self.gates(self.recurrent, hidden, noise, True))
            cell = self.gate_activation(keep) * cell + self.gate_activation(write) * self.activation(new)
            hidden = self.gate_activation(show) * self.activation(cell)
            outputs.append(hidden)
        y = torch.stack(outputs, 1) if self.sequences else hidden
        return (y, hidden, cell) if self.states else y

    def draw_noise(self, like: Tensor, rate: float) -> list[Tensor]:
        """A dropout mask for each gate, or none."""
        return [F.dropout(torch.ones_like(like), rate) for _ in range(4 if self.training and rate else 0)]

    def gates(self, convolution: Any, x: Tensor, noise: list[Tensor], same: bool) -> list[Tensor]:
        if noise:
            return [self.gates(convolution, x * keep, [], same)[gate] for gate, keep in enumerate(noise)]
        x = x.movedim(-1, 1).contiguous()
        if same:
            window = [(k - 1) * gap + 1 for k, gap in zip(convolution.kernel_size, convolution.dilation, strict=True)]
            x = pad_same(x, window, convolution.stride)
        return list(convolution(x).movedim(1, -1).chunk(4, -1))
