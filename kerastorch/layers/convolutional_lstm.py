"""An LSTM over images or volumes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kerastorch.layers.noise import gate_noise
from kerastorch.layers.padding import dilated, pad_same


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
        input_noise = gate_noise(x[:, 0], self.input_dropout, 4, self.training)
        inputs = [self.gates(self.input, step, input_noise, self.same) for step in x.unbind(1)]
        hidden, cell = initial or [torch.zeros_like(inputs[0][0])] * 2
        noise, outputs = gate_noise(hidden, self.recurrent_dropout, 4, self.training), []
        for step in inputs[::-1] if self.reverse else inputs:
            write, keep, new, show = map(torch.add, step, self.gates(self.recurrent, hidden, noise, True))
            cell = self.gate_activation(keep) * cell + self.gate_activation(write) * self.activation(new)
            hidden = self.gate_activation(show) * self.activation(cell)
            outputs.append(hidden)
        y = torch.stack(outputs, 1) if self.sequences else hidden
        return (y, hidden, cell) if self.states else y

    def gates(self, convolution: Any, x: Tensor, noise: list[Tensor], same: bool) -> list[Tensor]:
        if noise:
            return [self.gates(convolution, x * keep, [], same)[gate] for gate, keep in enumerate(noise)]
        x = x.movedim(-1, 1).contiguous()
        if same:
            x = pad_same(x, dilated(convolution.kernel_size, convolution.dilation), convolution.stride)
        return list(convolution(x).movedim(1, -1).chunk(4, -1))
