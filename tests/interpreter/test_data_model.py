"""Special methods and builtins do what they do in CPython, and none runs Python code natively."""

import abc
import collections
import copy
import dataclasses
import enum
import functools
import inspect
import itertools
import math
import operator
import re
import types
import typing

import pytest


class Number:
    """Has a Python version of every method that the builtins look for."""

    def __init__(self, n):
        self.n = n

    def __repr__(self):
        return f"Number({self.n})"

    def __format__(self, spec):
        return f"<{self.n:{spec}}>"

    def __bool__(self):
        return self.n != 0

    def __index__(self):
        return self.n

    def __float__(self):
        return self.n + 0.5

    def __round__(self, digits=None):
        return self.n, digits

    def __floor__(self):
        return "floor"

    def __abs__(self):
        return "abs"

    def __neg__(self):
        return Number(-self.n)

    def __hash__(self):
        return self.n

    def __eq__(self, other):
        return self.n == getattr(other, "n", other)

    def __lt__(self, other):
        return self.n < other.n

    def __add__(self, other):
        return Number(self.n + int(other))

    __radd__ = __add__

    def __mul__(self, other):
        return Number(self.n * other) if isinstance(other, int) else NotImplemented

    def __rmul__(self, other):
        return "rmul", other

    def __divmod__(self, other):
        return "divmod"

    def __pow__(self, other, modulus=None):
        return other, modulus


class Derived(Number):
    def __radd__(self, other):
        return "the subclass goes first"


class Stream:
    def __init__(self, *values):
        self.values = values

    def __iter__(self):
        yield from self.values


class Indexed:
    def __len__(self):
        return 3

    def __getitem__(self, i):
        return "abc"[i]


class Table:
    def keys(self):
        return Stream("a", "b")

    def __getitem__(self, key):
        return key * 2


class Counting(dict):
    def __missing__(self, key):
        return len(key)


class Output(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        super().__setattr__(key, value)


class Aliased:
    def __getattribute__(self, name):
        return super().__getattribute__("real" if name == "alias" else name)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return f"no {name}"

    def __setattr__(self, name, value):
        object.__setattr__(self, name, [value])

    @property
    def broken(self):
        raise AttributeError


class Doubling:
    def __get__(self, obj, cls):
        return cls.__name__ if obj is None else obj.raw * 2

    def __set__(self, obj, value):
        obj.raw = value


class Described:
    __slots__ = ("__dict__", "raw")
    double = Doubling()

    @functools.cached_property
    def cached(self):
        return self.raw + 1

    @classmethod
    def name(cls):
        return cls.__name__

    @staticmethod
    def static(x=1):
        return x

    def __class_getitem__(cls, key):
        return types.GenericAlias(cls, key)

    def __init__(self):
        self.double = 4


class Even(type):
    def __instancecheck__(cls, value):
        return value % 2 == 0


class EvenNumber(metaclass=Even):
    pass


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...


@typing.runtime_checkable
class HasSize(typing.Protocol):
    n: int


class Color(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass(order=True)
class Config:
    size: int = 1
    tags: list = dataclasses.field(default_factory=list)

    def __getstate__(self):
        return {"size": self.size + 1, "tags": self.tags}


Pair = collections.namedtuple("Pair", "first second")
lazy = types.ModuleType("lazy")
lazy.__getattr__ = lambda name: name.upper()
one, two, zero = Number(1), Number(2), Number(0)


def double(x):
    return x * 2


def mutate(value, method, *args, **kwargs):
    getattr(value, method)(*args, **kwargs)
    return value


CASES = [
    lambda: (one + 1, 1 + one, one + Derived(1), -one, [0] * two, one * 3, divmod(one, 1)),
    lambda: (one == 1, one != two, two > one, 1 in [zero, one], object() == one),
    lambda: (bool(zero), int(two), float(two), round(one), round(one, 2), abs(one), hash(two)),
    lambda: (pow(one, 2), pow(one, 2, 3), math.floor(one), math.sqrt(two), complex(one), hex(two)),
    lambda: (str(one), repr(one), ascii(one), format(one, "3"), f"{one}{one!r}{one:02}"),
    lambda: "{0.n} {0!r:>{1}} {k[a]} {0:2}".format(one, 11, k=Table()),
    lambda: ("%s %r %d %.1f" % (one, one, two, two), "%s" % one, "%(a)s" % Table()),  # noqa: UP031
    lambda: ("{a}".format_map(Table()), str(ValueError(one)), "-".join(Stream("a", "b"))),
    lambda: ("abc"[one], [1, 2, 3][one:], list(range(two)), operator.index(two)),
    lambda: (sum([one, two]), sum(Stream(0.1, 0.2, 0.3)), math.prod([one, 3]), sum([one], two)),
    lambda: (min(two, one), max([one, two]), max(1, 2, key=lambda x: -x), min([], default=1)),
    lambda: (any(Stream(zero, one)), all([one, zero]), sorted(Stream(two, zero, one))),
    lambda: sorted("bca", key=functools.cmp_to_key(lambda a, b: ord(b) - ord(a))),
    lambda: mutate([1, -3, 2, 3], "sort", key=lambda x: abs(x), reverse=True),
    lambda: ([one] == [1], (one, 1) < (two, 0), {1: one} == {1: Number(1)}, [one] != [one, two]),
    lambda: ([zero, one].index(1), (one, Number(1)).count(one), mutate([zero, one], "remove", 1)),
    lambda: (list(Indexed()), list(reversed(Indexed())), "b" in Indexed(), 2 in Stream(1, 2)),
    lambda: (tuple(Stream(1)), set(Stream(1)), frozenset(Stream(1)), collections.deque(Stream(1))),
    lambda: (dict(Table()), {**Table()}, dict(Stream(Stream(1, 2))), dict.fromkeys(Stream(1))),
    lambda: (mutate([], "extend", Stream(1)), mutate({}, "update", Table(), key=double)["a"]),
    lambda: (mutate([0], "__setitem__", slice(1), Stream(1, 2)), {1}.union(Stream(2))),
    lambda: (list(zip(Stream(1), Indexed())), list(enumerate(Stream(1), 1)), bytes(Stream(1))),
    lambda: (list(map(double, Stream(1))), list(filter(None, [zero, one]))),
    lambda: (list(filter(lambda x: x, [zero, one])), list(iter(iter([1, 2, 3]).__next__, two))),
    lambda: list(itertools.chain(Stream(1), itertools.islice(Stream(2, 3), 1))),
    lambda: list(itertools.chain.from_iterable([Stream(1), Stream(2)])),
    lambda: (list(itertools.accumulate([one, two])), list(itertools.product(Stream(1), repeat=2))),
    lambda: [(k, list(g)) for k, g in itertools.groupby(Stream(1, 1, 2), key=double)],
    lambda: (list(itertools.starmap(double, [Stream(1)])), functools.reduce(max, [one, two])),
    lambda: (functools.partial(double, x=2)(), functools.partial(Number, 1)(), double.__call__(1)),
    lambda: (operator.attrgetter("double", "raw.real")(Described()), operator.add(one, two)),
    lambda: (operator.itemgetter("a")(Table()), operator.methodcaller("static", x=3)(Described)),
    lambda: (re.sub("a", lambda match: "b", "aa"), {1: 2}.keys() & Stream(1)),
    lambda: (Counting()["abc"], collections.defaultdict(lambda: 1)[0], collections.Counter("aab")),
    lambda: (vars(Output(Table(), c=1)), vars(mutate(Output(), "setdefault", "a", 1).copy())),
    lambda: (mutate(Aliased(), "__setattr__", "real", 1).alias, Aliased().x, Aliased().broken),
    lambda: (hasattr(Aliased(), "_x"), getattr(Aliased(), "_x", 1), lazy.anything),
    lambda: (Described().double, Described.double, Described().cached, Described[int]().raw),
    lambda: (Described().name(), Described().static(), Described().name.__name__),
    lambda: (isinstance(2, EvenNumber), isinstance(3, (str, EvenNumber)), isinstance(1, int | str)),
    lambda: (isinstance([], collections.abc.Sequence), issubclass(int, Shape), callable(one)),
    lambda: (isinstance(one, HasSize), isinstance(1, HasSize), "double" in dir(Described())),
    lambda: (Color(1), Color["BLUE"].value, list(Color), Color.RED in Color, f"{Color.RED}"),
    lambda: (Config() < Config(2), dataclasses.replace(Config(), size=3), Pair(1, 2).second),
    lambda: (copy.deepcopy({"a": [Config(1, [2])]}), dataclasses.asdict(Config())),
    lambda: vars(copy.copy(mutate(Aliased(), "__setattr__", "real", 1))),
    lambda: str(inspect.signature(mutate)),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"line{case.__code__.co_firstlineno}")
def test_case(case, agrees):
    assert agrees(case)[0] == "returned"


def test_an_abstract_class_has_no_instances(agrees):
    assert agrees(lambda: Shape())[:2] == ("raised", "TypeError")
