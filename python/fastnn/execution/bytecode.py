"""Finds the globals, closure variables and attributes that a code object reads, and how it uses each."""

import dis
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from types import CodeType
from typing import NamedTuple


class Access(Enum):
    """How much of a value is read."""

    CONTENTS = auto()
    RECURSIVE = auto()  # every attribute at every depth, as by `dataclasses.asdict`
    MEMBERS = auto()  # the layers, parameters and callables in it, as by fastnn's own code
    LAYOUT = auto()  # the shape or dtype of an array
    APPEND = auto()  # nothing of a container, which is only added to
    STORE = auto()  # nothing: the name is assigned or incremented


class Subscript(NamedTuple):
    """Only the item at a constant `key` is read."""

    key: str | int | slice


class Argument(NamedTuple):
    """The value is an operand of the call or operator at `offset` in `code`."""

    code: CodeType
    offset: int


type Use = Access | Subscript | Argument

_GLOBAL_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_CELL_LOADS = frozenset({"LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF"})
_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"})
_CONSTANT_LOADS = frozenset({"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"})
_SIMPLE_LOADS = _CONSTANT_LOADS | {"LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_GLOBAL", "LOAD_DEREF"}
_STORES = frozenset({"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"})
_LAYOUT_ATTRIBUTES = frozenset({"shape", "ndim", "size", "dtype"})
_APPEND_METHODS = frozenset({"append", "appendleft", "extend", "add", "update", "put"})
_OPTIONAL_LOOKUPS = frozenset({"getattr", "hasattr"})


@dataclass
class CodeReads:
    """The names in one code object. `uses` has those of all kinds, and the constant keys of subscripts."""

    global_names: set[str] = field(default_factory=set)
    attribute_names: set[str] = field(default_factory=set)
    optional_names: set[str] = field(default_factory=set)  # attributes whose absence is not an error
    module_names: set[str] = field(default_factory=set)  # imported inside the function
    uses: defaultdict[object, set[Use]] = field(default_factory=lambda: defaultdict(set))
    constant_lookups: set[int] = field(default_factory=set)  # offsets of calls like getattr(x, "name")
    empty_calls: set[int] = field(default_factory=set)  # offsets of calls without arguments


def analyze_code(code: CodeType) -> CodeReads:
    """Return the reads of `code`, including those in branches that did not run."""
    return _analyze_code(code, id(code))  # code objects compare by value


@lru_cache(maxsize=1024)
def _analyze_code(code: CodeType, _: int) -> CodeReads:
    reads = CodeReads()
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    for index, item in enumerate(instructions):
        name, following = item.argval, instructions[index + 1 : index + 64]
        if item.opname in _GLOBAL_LOADS | _CELL_LOADS | _ATTRIBUTE_LOADS:
            if item.opname in _GLOBAL_LOADS:
                reads.global_names.add(name)
            elif item.opname in _ATTRIBUTE_LOADS:
                reads.attribute_names.add(name)
            is_increment = _is_increment(instructions[max(index - 4, 0) : index], item, following)
            reads.uses[name].add(Access.STORE if is_increment else _classify_use(code, following))
        elif item.opname in _STORES:
            reads.uses[name].add(Access.STORE)
        elif item.opname == "MATCH_CLASS":
            reads.attribute_names.add("__match_args__")
        elif item.opname == "IMPORT_NAME":
            reads.module_names.add(name)
        elif item.opname in _CONSTANT_LOADS and following and _is_subscript(following[0]):
            reads.uses[name].add(_classify_use(code, following[1:]))
        elif item.opname == "LOAD_CONST":
            # Any other string may name an attribute: in getattr, attrgetter or a class pattern.
            texts = [text for text in (name if type(name) is tuple else [name]) if type(text) is str]
            is_keyword = bool(following) and following[0].opname == "CALL_KW"
            for part in () if is_keyword else (part for text in texts for part in text.split(".")):
                reads.attribute_names.add(part)
                reads.uses[part].add(Access.CONTENTS)
                if not _OPTIONAL_LOOKUPS.isdisjoint(code.co_names):
                    reads.optional_names.add(part)
        elif item.opname == "CALL" and name == 0:
            reads.empty_calls.add(item.offset)
        elif item.opname == "CALL" and name in (2, 3):
            arguments = instructions[index - name + 1 : index]
            if arguments[0].opname == "LOAD_CONST" and all(
                argument.opname in _SIMPLE_LOADS for argument in arguments
            ):
                reads.constant_lookups.add(item.offset)
    if "AttributeError" in code.co_names:
        reads.optional_names |= reads.attribute_names
    return reads


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_OP" and instruction.argrepr == "[]"


def _is_increment(
    preceding: Sequence[dis.Instruction], load: dis.Instruction, following: Sequence[dis.Instruction]
) -> bool:
    """Whether `load` is part of a statement like `count += 1` or `self.count = self.count + 1`."""
    if len(following) < 3 or following[0].opname not in _CONSTANT_LOADS or following[1].opname != "BINARY_OP":
        return False
    store = load.opname.replace("LOAD", "STORE"), load.argval
    tail = [(item.opname, item.argval) for item in following[2:7]]
    if store not in tail:
        return False
    owner = tail[: tail.index(store)]  # the instructions that load the object assigned to
    if not owner or owner == [("SWAP", 2)]:
        return True
    loaded = [(item.opname, item.argval) for item in preceding[-len(owner) :]]
    return owner == loaded and owner[0][0] in _SIMPLE_LOADS


def _classify_use(code: CodeType, following: Sequence[dis.Instruction]) -> Use:
    """Return the use that the `following` instructions make of the value just loaded."""
    if len(following) < 2:
        return Access.CONTENTS
    first, second = following[:2]
    opnames = [item.opname for item in following]
    if first.opname in _CONSTANT_LOADS and type(first.argval) in (str, int, slice) and _is_subscript(second):
        return Subscript(first.argval)
    if first.opname in _SIMPLE_LOADS and (second.opname == "STORE_SUBSCR" or opnames[1:3] == ["COPY"] * 2):
        return Access.APPEND  # counts[key] = 1, or counts[key] += 1
    consumer = _find_consumer(following)
    if first.opname == "LOAD_ATTR":
        if first.argval in _LAYOUT_ATTRIBUTES:
            return Access.LAYOUT
        if first.argval == "get" and second.opname == "LOAD_CONST" and type(second.argval) is str:
            is_whole_key = consumer == 2 or (consumer == 3 and opnames[2] in _SIMPLE_LOADS)
            return Subscript(second.argval) if is_whole_key else Access.CONTENTS
        is_statement = consumer is not None and opnames[consumer + 1 : consumer + 2] == ["POP_TOP"]
        return Access.APPEND if first.argval in _APPEND_METHODS and is_statement else Access.CONTENTS
    if consumer is None:
        return Access.CONTENTS
    if opnames[consumer] == "BINARY_SLICE" or _is_subscript(following[consumer]):
        remaining = following[consumer + 1 :]
        if (index := _find_consumer(remaining)) is not None and remaining[index].opname == "BINARY_OP":
            return Argument(code, remaining[index].offset)  # x + table[:length] may alias `table`
    return Argument(code, following[consumer].offset)


def _find_consumer(following: Sequence[dis.Instruction]) -> int | None:
    """Return the index of the instruction that pops the top of the stack, or None if it may be copied."""
    depth = 1
    for index, item in enumerate(following):
        if item.opcode in dis.hasjump or item.opname in ("COPY", "SWAP"):
            return None
        depth += dis.stack_effect(item.opcode, item.arg)
        # `CALL` pushes its result, so it has consumed the value unless the stack is deeper than before.
        if depth <= 1:
            return index
    return None
