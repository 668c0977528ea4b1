"""Python values that change from call to call, and only pass through, cost no trace."""

import collections
import operator
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import sferic
from tests.support.eager import assert_call_matches, assert_same, served, serves, without_kernels

X = torch.arange(40.0)


def appended(ids):
    ids.append(ids[-1] + 1)
    return torch.tensor(ids)


def written_to(ids):
    first, second = torch.tensor(ids), torch.tensor(ids)
    return first.add_(1), second


def copies(ids):
    first, second = ids[:], ids[:]
    first.append(7)
    return first, second, torch.tensor(second)


FROM_LISTS = {
    "tensor": lambda ids: torch.tensor(ids) * 2,
    "dtype": lambda ids: torch.as_tensor(ids, dtype=torch.float64, device="cpu"),
    "batch of one": lambda ids: torch.tensor([ids]),
    "legacy": lambda ids: torch.LongTensor(ids),
    "new_tensor": lambda ids: X.new_tensor(ids),
    "index": lambda ids: (X[ids], X.view(20, 2)[ids, 1]),
    "with its length": lambda ids: torch.tensor(ids) / len(ids),
    "tail": lambda ids: torch.tensor(ids[-6:]),
    "joined": lambda ids: torch.tensor([1] + ids + ids),  # noqa: RUF005
    "padded": lambda ids: torch.tensor(ids + [0] * (12 - len(ids))),
    "floats": lambda ids: torch.Tensor(ids),
    "written index": lambda ids: (y := X.clone(), operator.setitem(y, ids, 0.0)),
    "appended": appended,
    "written to": written_to,
    "copies": copies,
}


@pytest.mark.parametrize("name", FROM_LISTS)
def test_a_list_of_any_length_becomes_a_tensor(name):
    serves(FROM_LISTS[name], [(list(range(n, 2 * n)),) for n in range(2, 10)], traces=3 if name == "padded" else 2)


def test_a_rounded_number_passes_through():
    def function(x):
        score = round(x.max().item(), 3)
        return {"score": score, "count": round(x.argmax().item(), -1), "text": f"{score}", "scaled": x * score}

    serves(function, [torch.randn(40) for _ in range(4)], traces=1)


def test_a_list_keeps_eagers_dtypes_and_errors():
    lists = [[1, 2], [3, 4, 5], [1.5, 2], [True, False], [], [[1, 2], [3, 4]], [[1], [2, 3]], [2**70], ["a"]]
    lists += [[np.float64(1), np.float64(2)], [np.float64(3), np.float64(4)], [torch.ones(()), 2]]

    def make(data):
        return torch.tensor(data)

    fast = without_kernels(make)
    with warnings.catch_warnings(action="ignore"):
        for data in lists * 2:
            assert_call_matches(make, fast, data)
    assert_same(served(fast, [9, 8, 7, 6]), torch.tensor([9, 8, 7, 6]))


@pytest.mark.parametrize("nested", [False, True])
def test_a_list_that_is_changed_under_another_name(nested):
    def step(data, log):
        log.append(5)
        return torch.tensor(data)

    fast = without_kernels(step)
    for n in range(2, 7):
        row = list(range(n))
        assert_call_matches(step, fast, [row] if nested else row, row if n > 4 else [0])


def test_a_list_under_inference_mode():
    fast = without_kernels(lambda ids: torch.tensor(ids) + 1)
    with torch.inference_mode():
        fast([1, 2]), fast([1, 2, 3])
        assert served(fast, [4, 5, 6, 7]).tolist() == [5, 6, 7, 8]


POPS = {
    "last": lambda free: X[free.pop()],
    "two": lambda free: (free.pop(), free.pop(), len(free)),
    "if any": lambda free: (free.pop() if free else None, bool(free)),
    "front": lambda free: free.pop(0) if type(free) is list else free.popleft(),
    "recycled": lambda free: free.append(free.pop() // 2),
}


@pytest.mark.parametrize("kind", [list, collections.deque])
@pytest.mark.parametrize("name", POPS)
def test_a_pop_serves_any_length(name, kind):
    serves(POPS[name], [(kind(range(n, 2 * n)),) for n in range(4, 12)], traces=2)


def test_what_is_read_after_a_pop():
    def drain(free):
        return free.popleft(), free.pop(), list(free)

    def peek(free):
        return free.pop(0), free[0], free[-1], free.pop()

    for function, kind in ((drain, collections.deque), (peek, list)):
        fast = without_kernels(function)
        for n in (3, 3, 4, 4, 4, 2, 1, 0):
            assert_call_matches(function, fast, kind(range(n, 2 * n)))
        assert sferic.stats(fast).hits >= 3


RATES = [0.5**n for n in range(20)]
TABLE, ARRAY, FIXED = dict(enumerate(RATES)), np.array(RATES), tuple(RATES)
MILESTONES = collections.Counter([100, 200])
LOOKUPS = {
    "list": lambda step: X * RATES[step],
    "tuple": lambda step: X * FIXED[step // 2],
    "dict": lambda step: X * TABLE[step + 1],
    "get": lambda step: X * TABLE.get(step + 100, 3.0),
    "counter": lambda step: X * MILESTONES[step] + (step in MILESTONES),
    "set": lambda step: X + (step in {50, 60}),
    "array": lambda step: X * ARRAY[step],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_step_is_looked_up(name):
    serves(LOOKUPS[name], list(range(12)), traces=3 if name == "array" else 2)


def test_a_look_up_follows_the_table():
    def step(table, other, key):
        other[1] = -1.0
        return table[key], key in table

    fast = without_kernels(step)
    for key in (0, 2, 3, 1, 9, 1, 2):
        assert_call_matches(step, fast, dict(enumerate(RATES[key : key + 4])), {}, key)
    assert sferic.stats(fast).hits >= 3
    shared = dict(TABLE)
    assert fast(shared, shared, 1) == (-1.0, True)


def test_a_request_takes_a_slot_and_gives_it_back():
    def admit(slots, free, request):
        slots[request] = free.pop()

    def release(slots, free, request):
        free.append(slots.pop(request))

    for function in (admit, release):
        serves(function, [({f"r{n}": n, "r9": 0}, list(range(n + 1)), f"r{n}") for n in range(8)], traces=2)


@pytest.mark.parametrize("aliased", [False, True])
def test_what_is_read_after_a_write_with_a_changing_key(aliased):
    def step(table, other, key):
        table[key] = -1
        return (other if aliased else table).get("c")

    fast = without_kernels(step)
    for at, key in enumerate("abdbcc"):
        table = {"c": 5}
        assert_call_matches(step, fast, table, table if at > 3 else {"c": 5}, key)
    assert sferic.stats(fast).hits


def test_a_scheduler_meets_its_milestones():
    rates = []
    for wrap in (lambda step: step, without_kernels):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)
        optimizer.step()
        step = wrap(torch.optim.lr_scheduler.MultiStepLR(optimizer, [6, 9, 9, 14]).step)
        rates.append([step() or optimizer.param_groups[0]["lr"] for _ in range(20)])
    assert rates[0] == rates[1] and sferic.stats(step).traces <= 5


class Tenants(nn.Module):
    def __init__(self):
        super().__init__()
        self.by_name = nn.ModuleDict({f"user{n}": nn.Linear(4, 4) for n in range(8)})
        self.by_number = nn.ModuleList(nn.Linear(4, 4) for _ in range(8))
        self.scales = nn.ParameterDict({f"user{n}": torch.randn(4) for n in range(8)})
        for n in range(8):
            self.add_module(f"user{n}", nn.Linear(4, 4))


PICKS = {
    "dict": lambda model, x, name, n: model.by_name[name](x),
    "made name": lambda model, x, name, n: model.by_name[f"user{n}"](x),
    "tested name": lambda model, x, name, n: (
        x if name == "base" or name not in model.by_name else model.by_name[name](x)
    ),
    "list": lambda model, x, name, n: model.by_number[n](x),
    "parameter": lambda model, x, name, n: x * model.scales[name],
    "dotted name": lambda model, x, name, n: model.get_submodule(f"by_name.{name}")(x),
    "attribute": lambda model, x, name, n: getattr(model, name)(x),
}


@pytest.mark.parametrize("name", PICKS)
def test_modules_of_one_structure_share_a_variant(name):
    model = Tenants()
    serves(PICKS[name], [(model, torch.randn(2, 4), f"user{n}", n) for n in range(8)], traces=2)


@pytest.mark.parametrize("name", ["dict", "attribute"])
def test_a_module_that_differs_is_told_apart(name):
    model, fast = Tenants(), without_kernels(PICKS[name])
    model.by_name["user3"] = model.user3 = nn.Tanh()
    vars(model)["user4"] = torch.sin
    for n in (0, 1, 2, 3, 4, 5, 9):
        assert_call_matches(PICKS[name], fast, model, torch.randn(2, 4), f"user{n}", n)
    assert sferic.stats(fast).hits >= 2


USES = {
    "operand": lambda v: (X * v, v - X, v < X, X.clamp(max=v)),
    "returned": lambda v: (v, [v], float(v), v.item(), f"{v} {v!r}", isinstance(v, np.number), type(v)),
    "tensor": lambda v: (torch.tensor(v), torch.tensor([v, v]), torch.full((2,), v)),
}


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.int64, np.int32])
@pytest.mark.parametrize("name", USES)
def test_a_numpy_scalar_passes_through(name, kind):
    serves(USES[name], [kind(n * 1.1) for n in range(2, 8)], traces=2)


@pytest.mark.parametrize("kind", [np.float64, np.int64])
def test_arithmetic_on_a_numpy_scalar(kind):
    serves(lambda v: (X * (1 - v * 3), -v + v, v > 0), [kind(n * 1.1) for n in range(2, 8)], traces=2)


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.int64, np.uint8])
def test_other_uses_of_a_numpy_scalar_are_numpys(kind):
    def use(v):
        rounded = [round(v), int(v), abs(v), v.dtype, v.astype(np.float16), {v: 1}, sum([v, 1]), sorted([v, 3])]
        return v**2, v / 3, v * 0.1, np.sqrt(v), max(v, X.shape[0] // 20), min(v, 100), X[: int(v)], rounded

    serves(use, [kind(n * 1.1) for n in (2, 3, 3, 4, 4)], traces=3)


def test_numpy_still_warns_of_an_overflow():
    fast = without_kernels(lambda v: v * 1e300)
    fast(np.float64(1)), fast(np.float64(2)), served(fast, np.float64(3))
    with pytest.warns(RuntimeWarning, match="overflow"):
        assert fast(np.float64(1e300)) == np.inf
