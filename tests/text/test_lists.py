import re

import numpy as np
import pytest

from crf_torch.data.lists import from_lists


def cells(corpus):
    return [corpus.split(column.cells()) for column in corpus.columns]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ([[("a", "X"), ("b c", "Y")], [], [("a", "X")]], None),
        lambda: ([["a", "b c"], [], ["a"]], [["X", "Y"], [], ["X"]]),
        lambda: (([["a"], ("b c",)], (), [["a"]]), (("X", "Y"), (), ("X",))),
        lambda: ((iter(s) for s in (["a", "b c"], [], ["a"])), map(list, ["XY", "", "X"])),
        lambda: ([np.array([["a", "X"], ["b c", "Y"]]), [], np.array([["a", "X"]])], None),
    ],
)
def test_equivalent_forms(make):
    assert cells(from_lists(*make())) == [[["a", "b c"], [], ["a"]], [["X", "Y"], [], ["X"]]]


@pytest.mark.parametrize(
    ("data", "labels", "error", "message"),
    [
        ([["a"], ["b"]], [["X"]], ValueError, "data has 2 sequences, but labels has 1"),
        ([["a"], ["b"]], [["X"], ["X", "Y"]], ValueError, "data[1] has 1 tokens, but labels[1]"),
        ([["a"], [], ["b", None]], None, TypeError, "data[2][1]: expected a string"),
        ([[("a", "b"), ("c", 1.5)]], None, TypeError, "data[0][1]: expected a string"),
        ([[("a", ["b"])]], None, TypeError, "data[0][0]: expected a string"),
        ([[np.array(1)]], None, TypeError, "data[0][0]: expected a string"),
        ([[{"word": "a"}]], None, TypeError, "data[0][0]: expected a string"),
        ([[()]], None, TypeError, "data[0][0]: expected a string"),
        ([["a"]], [[1]], TypeError, "labels[0][0]: expected a string (use str(label)), got 1"),
        ([[("a",) * 257]], None, ValueError, "data[0][0]: 257 columns, over the limit of 256"),
        ([["a"]], [[("X", "Y")]], TypeError, "labels[0][0]: a label must be one string"),
        ([[("a", "b"), ("c",)]], None, ValueError, "data[0][1]: a row of 1 column, but data[0][0]"),
        ([[("a", "b"), "cd"]], None, ValueError, "data[0][1]: a string, but data[0][0] is a row"),
        (["The", "cat"], None, TypeError, "pass a list of sequences, even for one"),
        ([{"a", "b"}], None, TypeError, "data[0] must be a list"),
        (None, None, TypeError, "data must be a list of sequences, got None"),
    ],
)
def test_errors_name_the_sequence_and_token(data, labels, error, message):
    with pytest.raises(error, match=re.escape(message)):
        from_lists(data, labels)
