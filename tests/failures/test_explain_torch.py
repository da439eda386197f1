"""`explain` on errors that the installed torch really raises, and some it must not claim."""

import io
import json
import traceback
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor, zeros
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from leakscope._analysis.failures.logs import explain_log


def explain(action):
    try:
        action()
    except Exception:
        return explain_log(io.BytesIO(traceback.format_exc().encode()))
    pytest.fail("it raised nothing")


def backward_twice():
    leaf = zeros(2, requires_grad=True)
    loss = (leaf * leaf).sum()
    loss.backward()
    loss.backward()


ERRORS = [
    ("index-range", "", lambda: F.embedding(tensor([5]), zeros(3, 2))),
    ("index-range", "", lambda: F.embedding_bag(tensor([[5]]), zeros(3, 2))),
    ("index-range", "was 5", lambda: F.embedding_bag(tensor([[5]]), zeros(3, 2), mode="max")),
    ("index-range", "was 13", lambda: F.cross_entropy(zeros(2, 3), tensor([0, 13]))),
    ("index-range", "", lambda: F.one_hot(tensor([3]), 3)),
    ("index-range", "", lambda: F.one_hot(tensor([-1]), 3)),
    ("index-range", "-1 and the size 3", lambda: zeros(3).gather(0, tensor([-1]))),
    ("index-range", "7 and the size 3", lambda: zeros(3)[tensor([7])]),
    ("index-range", "", lambda: zeros(3, 2).index_select(1, tensor([2]))),
    ("index-range", "9 and the size 3", lambda: zeros(3).take(tensor([9]))),
    ("index-range", "0 to 1", lambda: F.binary_cross_entropy(tensor([2.0]), tensor([1.0]))),
    ("index-dtype", "", lambda: zeros(3)[tensor([1.0])]),
    ("index-dtype", "", lambda: zeros(3).gather(0, tensor([1.0]))),
    ("index-dtype", "", lambda: zeros(3).index_select(0, tensor([1.0]))),
    ("index-dtype", "", lambda: F.embedding(tensor([1.0]), zeros(3, 2))),
    ("index-dtype", "Float", lambda: F.cross_entropy(zeros(2, 3), tensor([0.0, 1.0]))),
    ("index-dtype", "", lambda: F.one_hot(tensor([1.0]), 3)),
    ("shape-mismatch", "expects 40 features and got 30", lambda: nn.Linear(40, 5)(zeros(2, 30))),
    ("shape-mismatch", "size 3 in one and 5", lambda: zeros(2, 3) + zeros(4, 5)),
    ("shape-mismatch", "6 elements cannot be reshaped to [4, 5]", lambda: zeros(6).view(4, 5)),
    ("shape-mismatch", "[2, 3] and [3, 4]", lambda: torch.stack([zeros(2, 3), zeros(3, 4)])),
    ("shape-mismatch", "3 and 4", lambda: torch.cat([zeros(2, 3), zeros(3, 4)])),
    ("shape-mismatch", "[1, 5, 4, 4] has 5", lambda: nn.Conv2d(3, 4, 1)(zeros(1, 5, 4, 4))),
    ("shape-mismatch", "", lambda: nn.Conv2d(3, 4, 1)(zeros(4, 4))),
    ("shape-mismatch", "[*, 3] and [4, 4]", lambda: nn.LayerNorm(3)(zeros(4, 4))),
    ("shape-mismatch", "", lambda: nn.BatchNorm1d(3)(zeros(4, 4))),
    ("shape-mismatch", "", lambda: torch.bmm(zeros(2, 3, 4), zeros(2, 5, 4))),
    ("shape-mismatch", "2 predictions and 3", lambda: F.nll_loss(zeros(2, 3), tensor([0, 1, 1]))),
    ("shape-mismatch", "", lambda: F.cross_entropy(zeros(2, 3), tensor([[0], [1]]))),
    ("shape-mismatch", "[1, 1]", lambda: F.binary_cross_entropy(zeros(1), zeros(1, 1))),
    ("shape-mismatch", "", lambda: zeros(3)[tensor([True, False])]),
    (
        "shape-mismatch",
        "[3, 4] in the checkpoint",
        lambda: nn.Linear(3, 3).load_state_dict(nn.Linear(4, 3).state_dict()),
    ),
    ("non-contiguous", "", lambda: zeros(2, 3).t().view(6)),
    ("numpy-conversion", "graph", lambda: zeros(2, requires_grad=True).numpy()),
    ("numpy-conversion", "on meta", lambda: zeros(2, device="meta").numpy()),
    ("numpy-conversion", "bfloat16", lambda: zeros(2).bfloat16().numpy()),
    ("numpy-conversion", "reversed", lambda: torch.from_numpy(np.zeros(3)[::-1])),
    ("numpy-conversion", "", lambda: torch.from_numpy(np.array(["a"]))),
    ("device-mismatch", "meta", lambda: zeros(2, device="meta") + zeros(2)),
    ("backward-twice", "", backward_twice),
    ("host-oom", "4096 TiB", lambda: torch.empty(1 << 50)),
    ("host-oom", "8192 TiB", lambda: np.empty(1 << 50)),
    ("host-oom", "", lambda: bytearray(1 << 50)),
    pytest.param(
        "dataset-length",
        "",
        lambda: TensorDataset(zeros(2), zeros(3)),
        marks=pytest.mark.skipif(torch.__version__.startswith("2.10."), reason="it has no check"),
    ),
]


@pytest.mark.parametrize(("kind", "figures", "action"), ERRORS)
def test_a_real_error_gets_its_kind_and_its_figures(kind, figures, action):
    (match,) = explain(action)
    assert match.kind == kind
    assert figures in match.cause
    assert match.fix


class Overstated(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return 12

    def __getitem__(self, idx):
        return self.rows[idx]


class ShortLines(Overstated):
    def __getitem__(self, idx):
        fields = self.rows[idx].split(",")
        return fields[3]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "rows",
    [list(range(10)), np.arange(10), torch.arange(10), pd.Series(range(10))],
    ids=["list", "array", "tensor", "series"],
)
def test_a_length_that_disagrees_with_getitem(rows, workers):
    matches = explain(lambda: list(DataLoader(Overstated(rows), num_workers=workers)))
    assert [match.kind for match in matches] == ["dataset-length"]


def test_another_index_error_in_getitem_is_not_the_length():
    assert explain(lambda: list(DataLoader(Subset(ShortLines(["a,b"] * 12), range(5))))) == []


def test_an_iterable_dataset_that_every_worker_repeats():
    class Stream(IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return iter(range(4))

    loader = DataLoader(Stream())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (match,) = explain(lambda: (len(loader), list(loader)))
    assert match.kind == "dataset-length"
    assert "says 3, but 4" in match.cause


def test_the_root_of_a_chain_comes_first():
    def action():
        try:
            zeros(2, 3).t().view(6)
        except RuntimeError:
            zeros(2, requires_grad=True).numpy()

    assert [match.kind for match in explain(action)] == ["non-contiguous", "numpy-conversion"]


def handler_that_fails(error):
    return {}["CUDA out of memory" in str(error)]


@pytest.mark.parametrize(
    "action",
    [
        lambda: 1 / 0,
        lambda: [][0],
        lambda: {}[3],
        lambda: np.zeros(3)[7],
        lambda: np.zeros(3) + np.zeros(4),
        lambda: json.loads("{"),
        lambda: open("/no/such/file"),  # noqa: SIM115
        lambda: zeros(2).sum(3),
        lambda: zeros(2).backward(),
        lambda: zeros(2, requires_grad=True).add_(1),
        lambda: zeros(2, 3) @ zeros(3, 5).double(),
        lambda: nn.Dropout(7),
        lambda: nn.Linear(2, 2).load_state_dict({}),
        lambda: handler_that_fails(ValueError()),
    ],
)
def test_unrelated_errors_are_not_claimed(action):
    assert explain(action) == []
