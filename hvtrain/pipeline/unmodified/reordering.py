"""Read a log whose calls were made in another order.

Python orders a set differently in each process, so a loop over one makes the same calls in another
order on each rank. Calls are then recognised by their *label*, which is the same for any two that
apply the same function and settings to operands of the same labels. Terms that are added up or
multiplied count in any order.

A label gives the shape of a result, but need not be unique: each turn of a loop may begin alike.
So the reader numbers its tensors itself. At the cut its graph of calls is laid over the writer's,
call for call, which tells which of the writer's tensors each of its own is.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hvtrain.pipeline.unmodified.calls import TENSOR, Call
from hvtrain.pipeline.unmodified.entries import Cue, Entry, Made, Nest

_IN_PLACE = {"add_": "+", "__iadd__": "+", "mul_": "*", "__imul__": "*"}
_COMMUTATIVE = {
    **_IN_PLACE,
    **dict.fromkeys(("add", "__add__", "__radd__"), "+"),
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), "*"),
    **dict.fromkeys(("__or__", "logical_or"), "|"),
    **dict.fromkeys(("__and__", "logical_and"), "&"),
    "maximum": "max",
    "minimum": "min",
}
_REDUCTIONS = frozenset({"sum", "mean", "prod", "amax", "amin", "logsumexp"})
_JOINS = frozenset({"stack", "cat"})
_MOST_TERMS = 256  # `x = x + x` in a loop would double them each time


class MismatchError(Exception):
    """The reader's calls are not the writer's in any order."""


class _Value(NamedTuple):
    node: int
    position: int  # among that call's results


class _Node(NamedTuple):
    call: Call
    label: int
    inputs: list[_Value]
    fixed: tuple[Any, ...]  # the weights and scalars among its terms
    combines: str | None  # how, if the order of its inputs does not matter
    result: Any

    @property
    def is_partial(self) -> bool:
        """Whether the other order may do without it."""
        return self.combines is not None or self.call.name in _JOINS


class _Graph:
    """`labels` is shared by the graphs that are to be compared."""

    def __init__(self, labels: dict[Any, int], entries: Sequence[Entry]) -> None:
        self.nodes: list[_Node] = []
        self.values: dict[int, _Value] = {}  # what each numbered tensor holds by now
        self._labels = labels
        self._cuts = 0
        for call, result in entries:
            self.add(self.node_for(call), result)

    def label_of(self, value: _Value) -> tuple[int, int]:
        return self.nodes[value.node].label, value.position

    def node_for(self, call: Call) -> _Node:
        combines, inputs, fixed = self._terms(call)
        if combines is None:
            weights = tuple(n if isinstance(n, str) else None for n in call.operands)
            function = call.name, weights, call.settings
        else:
            inputs.sort(key=self.label_of)
            function = combines, (), fixed
        key = self._cuts, function, tuple(map(self.label_of, inputs))
        label = self._labels.setdefault(key, len(self._labels))
        return _Node(call, label, inputs, fixed, combines, None)

    def add(self, node: _Node, result: Any) -> None:
        is_new_sum = node.combines is not None and node.call.name in _IN_PLACE
        if isinstance(result, Nest):
            for position, made in enumerate(result.tensors):
                if isinstance(made, Made) and (is_new_sum or made.number not in self.values):
                    self.values[made.number] = _Value(len(self.nodes), position)
        if result is Cue.CUT:
            self._cuts += 1
        self.nodes.append(node._replace(result=result))

    def _terms(self, call: Call) -> tuple[str | None, list[_Value], tuple[Any, ...]]:
        inputs = [self.values[n] for n in call.operands if isinstance(n, int)]
        weights = [n for n in call.operands if isinstance(n, str)]
        scalars = tuple(item for item in call.settings if item != TENSOR)
        if call.name in _REDUCTIONS and len(inputs) == 1:
            join = self.nodes[inputs[0].node]
            if join.call.name in _JOINS and _dimension(call) in ((), _dimension(join.call) or (0,)):
                joined = sorted(n for n in join.call.operands if isinstance(n, str))
                how = f"{join.call.name}{_dimension(join.call)}.{call.name}{scalars}"
                return how, list(join.inputs), tuple(joined)
        combines = _COMMUTATIVE.get(call.name)
        if combines is None or len(call.settings) != 2:
            return None, inputs, ()
        terms = []
        fixed = [*weights, *scalars]
        for value in inputs:
            source = self.nodes[value.node]
            if source.combines == combines and len(source.inputs) < _MOST_TERMS:
                terms += source.inputs
                fixed += source.fixed
            else:
                terms.append(value)
        return combines, terms, tuple(sorted(fixed, key=repr))


class Reordering:
    """Takes over from a reader that has followed the first `read` entries in order."""

    def __init__(self, entries: Sequence[Entry], read: int, count: int) -> None:
        labels: dict[Any, int] = {}
        self._theirs = _Graph(labels, entries)
        self._ours = _Graph(labels, entries[:read])
        self._with_label: dict[int, list[int]] = defaultdict(list)
        for index, node in enumerate(self._theirs.nodes):
            self._with_label[node.label].append(index)
        self._answers = {index: index for index in range(read)}  # the entry given for each call
        self._taken = set(range(read))
        self._latest = read - 1
        self._count = count
        self._unmatched: Call | None = None  # the first term of a sum that is not yet whole

    @property
    def has_ended(self) -> bool:
        return len(self._theirs.nodes) - 1 in self._taken

    def upcoming(self, name: str) -> Call | None:
        nodes = self._theirs.nodes
        unread = [i for i, n in enumerate(nodes) if n.call.name == name and i not in self._taken]
        if not unread:
            return None
        return nodes[_following(unread, self._latest)].call

    def find(self, call: Call, on_meta: Callable[[], Tensor] | None) -> Any:
        """The call's result as a log holds it, but with the reader's own numbers."""
        node = self._ours.node_for(call)
        unread = [index for index in self._with_label[node.label] if index not in self._taken]
        if unread:
            self._latest = _following(unread, self._latest)
            self._taken.add(self._latest)
            self._answers[len(self._ours.nodes)] = self._latest
            result = self._renumbered(node, self._theirs.nodes[self._latest])
            if node.is_partial:
                self._unmatched = None
        elif node.is_partial and on_meta is not None:
            self._unmatched = self._unmatched or call
            tensor = on_meta()
            made = Made(self._number_for(node), tuple(tensor.shape), tensor.dtype, False)
            result = Nest([made], None)
        else:
            call = self._unmatched or call
            raise MismatchError(f"it called {call} where that called {self._first_unread()}")
        self._ours.add(node, result)
        return result

    def writers_numbers(self) -> dict[int, int]:
        """From the reader's number of each tensor."""
        partners = self._pair_calls()
        numbers = {value: number for number, value in self._theirs.values.items()}
        found = {}
        for own, (node, position) in self._ours.values.items():
            if node in partners and (partners[node], position) in numbers:
                found[own] = numbers[_Value(partners[node], position)]
        return found

    def _first_unread(self) -> Call | str:
        nodes = enumerate(self._theirs.nodes)
        return next((node.call for index, node in nodes if index not in self._taken), "nothing")

    def _number_for(self, node: _Node) -> int:
        if node.call.name in _IN_PLACE and isinstance(node.call.operands[0], int):
            return node.call.operands[0]
        self._count += 1
        return self._count

    def _renumbered(self, ours: _Node, theirs: _Node) -> Any:
        if not isinstance(theirs.result, Nest):
            return theirs.result
        tensors = []
        for made in theirs.result.tensors:
            if isinstance(made, Made):
                made = made._replace(number=self._own_number(made.number, ours, theirs))
            tensors.append(made)
        return theirs.result._replace(tensors=tensors)

    def _own_number(self, number: int, ours: _Node, theirs: _Node) -> int:
        if ours.combines is not None:
            return self._number_for(ours)
        if number in theirs.call.operands:  # as `x.contiguous()` may return `x`
            return int(ours.call.operands[theirs.call.operands.index(number)])
        self._count += 1
        return self._count

    def _pair_calls(self) -> dict[int, int]:
        """First those that are unmistakable, then the others by their operands."""
        ours = self._ours.nodes
        theirs = self._theirs.nodes
        partners: dict[int, int] = {}
        for index, node in enumerate(ours):
            if len(candidates := self._with_label[node.label]) == 1 and index in self._answers:
                self._pair_with_sources(index, candidates[0], partners)
        taken = set(partners.values())
        latest = -1
        for index, node in enumerate(ours):
            if index in partners:
                candidates = [partners[index]]
            else:
                candidates = [other for other in self._with_label[node.label] if other not in taken]
            fitting = [other for other in candidates if self._fits(index, other, partners)]
            if fitting:
                latest = partners[index] = _following(fitting, latest)
                taken.add(latest)
            elif index in partners or not node.is_partial:
                raise MismatchError(f"that did not call {node.call} with the same operands")
        if len(taken) < len(partners):
            raise MismatchError("it made two tensors where that made one")
        for index, node in enumerate(theirs):
            if index not in taken and not node.is_partial:
                raise MismatchError(f"it never called {node.call}")
        return partners

    def _pair_with_sources(self, ours: int, theirs: int, partners: dict[int, int]) -> None:
        pending = [(ours, theirs)]
        while pending:
            ours, theirs = pending.pop()
            if ours in partners:
                continue
            partners[ours] = theirs
            node = self._ours.nodes[ours]
            alike = Counter(map(self._ours.label_of, set(node.inputs)))
            for own, other in zip(node.inputs, self._theirs.nodes[theirs].inputs, strict=True):
                if node.combines is None or alike[self._ours.label_of(own)] == 1:
                    pending.append((own.node, other.node))

    def _fits(self, ours: int, theirs: int, partners: dict[int, int]) -> bool:
        node = self._ours.nodes[ours]
        other = self._theirs.nodes[theirs]
        inputs = [(partners.get(source, -1), position) for source, position in node.inputs]
        if node.combines is not None:
            return sorted(inputs) == sorted(other.inputs)
        # forward() may have acted on the answer that it was given, such as an item.
        is_same_answer = self._answers.get(ours) == theirs or (
            _outline(node.result) == _outline(other.result)
        )
        return inputs == other.inputs and is_same_answer


def _dimension(call: Call) -> tuple[Any, ...]:
    """With any further settings, and empty if none is given."""
    return tuple(item for item in call.settings if item not in (TENSOR, "dim"))


def _following(indexes: list[int], latest: int) -> int:
    """Within one turn of a loop, the writer's next call is the one that is meant."""
    return next((index for index in indexes if index > latest), indexes[0])


def _outline(result: Any) -> str:
    if isinstance(result, Nest):
        tensors = [made if isinstance(made, str) else made.shape for made in result.tensors]
        return repr((tensors, result.structure))
    return repr(result)
