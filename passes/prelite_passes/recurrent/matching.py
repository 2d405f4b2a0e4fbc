"""Recognizing a cell in the formulas for a loop's next states."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from prelite_passes.ir import Array
from prelite_passes.recurrent.algebra import (
    Activation,
    Affine,
    Factor,
    Polynomial,
    Product,
    Source,
    expand,
    selection,
)
from prelite_passes.recurrent.recurrence import Cell, NotRecurrentError

_GATE = "Sigmoid"


@dataclass(frozen=True)
class Match:
    cell: Cell
    step: Source
    states: list[Source]
    """The hidden state, then an LSTM's cell state."""


def match_cell(updates: dict[Source, Affine]) -> Match:
    """Recognize the cell whose states have the next values in `updates`."""
    if len(updates) == 1:
        ((hidden, update),) = updates.items()
        return _Weights(hidden).gru_or_simple(update)
    if len(updates) != 2:
        raise NotRecurrentError(f"it has {len(updates)} states, where an LSTM has two")
    # A cell state is a factor of its own next value, and an LSTM's hidden state is not.
    polynomials = {state: expand(update) for state, update in updates.items()}
    for hidden, cell in permutations(updates):
        if any(factor.is_all_of(cell) for term in polynomials[cell] for factor in term):
            weights = _Weights(hidden, cell)
            return weights.lstm(polynomials[hidden], polynomials[cell], updates[cell])
    raise NotRecurrentError("neither of its states is kept by a forget gate")


def _pair(term: tuple[Factor, ...], coefficient: float) -> list[Activation]:
    """Return the two activations that a term multiplies, a sigmoid first, or an empty list."""
    found = [activation for factor in term if (activation := factor.activation())]
    if coefficient != 1 or len(found) != 2 or len(term) != 2:
        return []
    return sorted(found, key=lambda activation: activation.op != _GATE)


def _gate(activation: Activation | None, name: str) -> Affine:
    if activation is None or activation.op != _GATE:
        raise NotRecurrentError(f"its {name} gate is not a sigmoid")
    return activation.argument


class _Weights:
    """Reads the matrices off gates that depend on one step and on the hidden state alone."""

    def __init__(self, hidden: Source, cell: Source | None = None) -> None:
        self._hidden = hidden
        self._cell = cell

    def lstm(self, hidden: Polynomial, cell: Polynomial, next_cell: Affine) -> Match:
        assert self._cell
        kept = [t for t, c in cell.items() if c == 1 and len(t) == 2 and self._other(t, self._cell)]
        added = [pair for term, c in cell.items() if (pair := _pair(term, c))]
        if len(cell) != 2 or len(kept) != 1 or len(added) != 1:
            raise NotRecurrentError("its next cell state is not f * c + i * g")
        forget = self._other(kept[0], self._cell)
        (input_gate, candidate), shown = added[0], [_pair(*item) for item in hidden.items()]
        if len(shown) != 1 or not shown[0]:
            raise NotRecurrentError("its next hidden state is not o * activation(c)")
        output, squashed = sorted(shown[0], key=lambda each: each.argument.equals(next_cell))
        if not squashed.argument.equals(next_cell):
            old = squashed.argument.is_just(self._cell)
            what = "the old cell state" if old else "something other than the new cell state"
            raise NotRecurrentError(f"its hidden state is made of {what}")
        if squashed.op != candidate.op:
            raise NotRecurrentError("its candidate and its output have different activations")
        gates = [
            _gate(input_gate, "input"),
            _gate(forget.activation() if forget else None, "forget"),
        ]
        step, weights = self._read([*gates, candidate.argument, _gate(output, "output")])
        return Match(
            Cell("lstm", *weights, activation=candidate.op), step, [self._hidden, self._cell]
        )

    def gru_or_simple(self, update: Affine) -> Match:
        if all(isinstance(atom, Source) for atom in update.terms):
            return self._simple(Activation("Identity", update))
        polynomial = expand(update)
        if len(polynomial) == 1:
            ((term, coefficient),) = polynomial.items()
            if coefficient == 1 and len(term) == 1 and (activation := term[0].activation()):
                return self._simple(activation)
        gate = next(filter(None, (self._other(term, self._hidden) for term in polynomial)), None)
        factors = {factor for term in polynomial for factor in term}
        state = next((factor for factor in factors if factor.is_all_of(self._hidden)), None)
        if gate and state and len(factors) == 3:
            (new,) = factors - {gate, state}
            found = {(frozenset(term), len(term)): c for term, c in polynomial.items()}
            # Either the gate keeps the old state, as in Keras, or it lets the new one in.
            for sign, kept, other in (1.0, state, new), (-1.0, new, state):
                mix = {(gate, kept): 1.0, (other,): 1.0, (gate, other): -1.0}
                if found == {(frozenset(term), len(term)): c for term, c in mix.items()}:
                    update_gate = _gate(gate.activation(), "update").scaled(sign)
                    return self._gru(update_gate, new.activation())
        raise NotRecurrentError("its next state is neither a GRU's mix nor one activation")

    def _simple(self, activation: Activation) -> Match:
        step, weights = self._read([activation.argument])
        return Match(Cell("simple", *weights, activation=activation.op), step, [self._hidden])

    def _gru(self, update: Affine, candidate: Activation | None) -> Match:
        terms = candidate.argument.terms if candidate else {}
        products = [atom for atom in terms if isinstance(atom, Product)]
        if candidate is None or len(products) != 1 or self._hidden in terms:
            raise NotRecurrentError("its candidate does not see the state through one reset gate")
        (product,), units = products, self._hidden.width
        rest = {atom: matrix for atom, matrix in terms.items() if atom is not product}
        direct = Affine(rest, candidate.argument.bias)
        gate, recalled = sorted(
            (product.left, product.right), key=lambda side: self._hidden in side.terms
        )
        if recalled.terms.keys() != {self._hidden}:
            raise NotRecurrentError("its reset gate multiplies more than the state")
        reset_bias = None
        if recalled.is_just(self._hidden):
            recurrent = terms[product]
        elif (picked := selection(terms[product])) and picked[1] == 1:
            gate, recalled = gate.columns(picked[0]), recalled.columns(picked[0])
            zeros = np.zeros((units, units), np.float32)
            recurrent, reset_bias = recalled.terms.get(self._hidden, zeros), recalled.bias
        else:
            raise NotRecurrentError("its candidate has weights on both sides of the reset gate")
        reset = [term[0] for term, c in expand(gate).items() if c == 1 and len(term) == 1]
        is_plain = len(reset) == len(expand(gate)) == 1
        gates = [update, _gate(reset[0].activation() if is_plain else None, "reset")]
        step, weights = self._read([*gates, Affine(rest | {self._hidden: recurrent}, direct.bias)])
        cell = Cell(
            "gru_reset_before" if reset_bias is None else "gru", *weights, reset_bias, candidate.op
        )
        return Match(cell, step, [self._hidden])

    @staticmethod
    def _other(term: tuple[Factor, ...], state: Source) -> Factor | None:
        """Return the other factor if the term is `state` times one more factor, or else None."""
        others = [factor for factor in term if not factor.is_all_of(state)]
        return others[0] if len(term) == 2 and len(others) == 1 else None

    def _read(self, gates: list[Affine]) -> tuple[Source, tuple[Array, Array, Array]]:
        whole = Affine.joined(gates)
        others = [atom for atom in whole.terms if atom is not self._hidden]
        if any(atom is self._cell or isinstance(atom, Product) for atom in others) and self._cell:
            raise NotRecurrentError("its gates look at the cell state (peepholes)")
        step = others[0] if len(others) == 1 else None
        if not isinstance(step, Source) or step.time_axis is None:
            raise NotRecurrentError(
                "its gates are not linear in one step of one input and the state"
            )
        if any(gate.width != self._hidden.width for gate in gates):
            raise NotRecurrentError("its gates are not as wide as its state")
        zeros = np.zeros((self._hidden.width, whole.width), np.float32)
        return step, (whole.terms[step], whole.terms.get(self._hidden, zeros), whole.bias)
