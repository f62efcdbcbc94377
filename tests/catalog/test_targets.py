import json
import warnings

import pytest
import torch

import feedrate
from feedrate.errors import InputError
from layouts import json_lines, table, write


@pytest.fixture
def opened(tmp_path):
    """A dataset from columns, or from the text of a manifest whose files are 0.jpg and so on."""
    write(tmp_path, {f"{i}.jpg": "" for i in range(5)})

    def opened(columns, name="m.csv", separator=",", **options):
        if not isinstance(columns, str):
            cells = zip(*columns.values(), strict=True)
            rows = [
                dict(zip(["path", *columns], (f"{i}.jpg", *r), strict=True))
                for i, r in enumerate(cells)
            ]
            columns = json_lines(rows) if name.endswith(".jsonl") else table(rows, separator)
        return feedrate.FileDataset(write(tmp_path, {name: columns}), len, **options)

    return opened


@pytest.mark.parametrize(
    ("labels", "expected", "classes"),
    [
        ([0, 2], [0, 2], 3),
        ([-1, 0, 5, "5.0", "5E+00"], [-1, 0, 5, 5, 5], 6),
        (["007", "002"], [7, 2], 8),
        ([10**12, 3], [10**12, 3], 0),
        (["1.1", "1.10", "10.5", "2.5"], [0, 1, 3, 2], 4),
        ([" cat", "cat ", "1"], [1, 1, 0], 2),
        (["TRUE", "true"], [1, 1], 2),
        (["none", "NA", "some"], [1, 0, 2], 3),
        (["", ""], [-1, -1], 0),
    ],
)
@pytest.mark.parametrize("name", ["m.csv", "m.jsonl"])
def test_labels_become_numbers(opened, name, labels, expected, classes):
    dataset = opened({"label": labels}, name)
    assert (dataset.targets, len(dataset.classes)) == (expected, classes)


@pytest.mark.parametrize(
    "twins", [("Cardigan", "cardigan"), ("A", "a"), ("cat", "cat."), ("01", "1")]
)
def test_names_that_are_nearly_alike_are_for_the_caller_to_settle(opened, twins):
    with pytest.raises(InputError, match=f"both {twins[0]!r} and {twins[1]!r}. Pass classes="):
        opened({"label": twins})
    assert opened({"label": twins}, classes=twins[::-1]).targets == [1, 0]
    assert opened({"label": twins}, classes=["x", twins[0]]).targets == [1, 1]


def test_classes_gives_validation_the_numbers_of_training(opened):
    train = opened({"label": ["ant", "bee", "cat"]}, "train.csv")
    with warnings.catch_warnings(action="error"):
        val = opened({"label": ["cat", "ant"]}, "val.csv", classes=train.classes)
    assert (val.targets, val.classes) == ([2, 0], train.classes)
    with pytest.raises(InputError, match="line 3: the label 'eel' is not one of the classes"):
        opened({"label": ["cat", "eel"]}, classes=train.classes)
    some = opened({"label": ["cat", "eel"]}, classes=train.classes, where={"label": "cat"})
    assert some.targets == [2]


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(["cat", "dog", "eel"], [2, -1, 1]), ([2, 1], [0, -1, 1]), (range(3), [2, -1, 1])],
)
def test_whole_numbers_count_through_named_classes(opened, classes, expected):
    assert opened({"label": [2, -1, "1.0"]}, classes=classes).targets == expected
    with pytest.raises(InputError, match="'3' is not one of the classes"):
        opened({"label": [3]}, classes=classes)


def test_two_datasets_that_number_a_class_differently_get_a_warning(opened):
    with warnings.catch_warnings(action="error"):
        opened({"label": ["ant", "bee", "cat"]}, "train.csv")
        opened({"label": ["ant", "bee"]}, "test.csv")
    with pytest.warns(UserWarning, match=r"'cat' has the number 1 in .*val.csv', and 2 in") as seen:
        opened({"label": ["ant", "cat"]}, "val.csv")
    assert seen[0].filename == __file__


@pytest.mark.parametrize(
    "values", [[31.5, 20], ["a dog", "two cats"], ["1 2 3 4", "5 6 7 8"], ["a.png", "b.png"]]
)
def test_no_other_column_is_taken_for_the_label(opened, values):
    with pytest.raises(InputError, match=r"Its columns are 'other'. Pass label= .* or target="):
        opened({"other": values})
    with pytest.raises(InputError, match=r"column2"):
        opened("".join(f"{i}.jpg,{value}\n" for i, value in enumerate(values)))
    assert opened({"other": values}, target="Other").targets == values
    assert len(opened({"other": values}, label="other").classes) == 2


@pytest.mark.parametrize("columns", [{"label": ["m/0.png", "m/1.png"]}, {"target": [0.5, 12]}])
def test_paths_and_scores_are_no_classes_whatever_their_column_is_called(opened, columns):
    with pytest.raises(InputError, match="seems to be no class"):
        opened(columns)
    assert opened(columns, label=next(iter(columns))).targets == [0, 1]


@pytest.mark.parametrize("labels", [[0.5, 1.25], ["a dog runs", "two cats sleep"]])
def test_labels_that_look_like_values_get_a_note(opened, labels, caplog):
    assert opened({"label": labels}).targets == [0, 1]
    assert "If they are scores or captions, pass target='label'" in caplog.text


def test_a_number_is_no_place_among_classes_that_have_numbers(opened):
    train = opened({"label": [2, 3, "ace"]}, "train.csv")
    with pytest.raises(InputError, match="'0' is not one of the classes"):
        opened({"label": [0, 2]}, classes=train.classes)
    with pytest.warns(UserWarning, match="'2' has the number 2 in"):
        opened({"label": [2, 3]})


def test_lists_of_labels_are_multi_hot(opened):
    expected = [[1, 1], [0, 1], [0, 0]]
    lists = [["haze", "water"], ["water"], []]
    for dataset in (
        opened({"tags": lists}, "m.jsonl", label="tags"),
        opened({"labels": map(json.dumps, lists)}),
        opened({"label": [[0, 1], [1], []]}),
        opened({"label": ["haze | water", "water", ""]}, label_separator="|"),
    ):
        _, batch = next(iter(feedrate.DataLoader(dataset, 3)))
        assert (batch.dtype, batch.tolist()) == (torch.float32, expected)
    assert len(opened({"label": lists}, where={"label": "haze"})) == 1
    assert len(opened({"label": lists}, where=lambda each: "water" in each["label"])) == 2
    with pytest.raises(InputError, match="line 2: a label has no place"):
        opened({"label": [[0, -1]]})


@pytest.mark.parametrize("labels", [["haze|water", "haze"], ["16 0", "16", "0"], ["a;b", "a", "b"]])
def test_labels_that_could_be_several_are_refused(opened, labels):
    with pytest.raises(InputError, match=r"could be one class or several. Pass label_separator="):
        opened({"label": labels})
    assert opened({"label": labels}, classes=labels).targets == list(range(len(labels)))


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (",", ["True", "false", "FALSE", ""], [True, False, False, None]),
        (",", ["1,250", "900", "1,000,000.5"], [1250.0, 900.0, 1_000_000.5]),
        (",", ["1,250", "12,50"], ["1,250", "12,50"]),
        (",", ["3,1", "3,10"], ["3,1", "3,10"]),
        (";", ["1,250", "0,5", "NA"], [1.25, 0.5, None]),
        (";", ["1.250,5", "12\u00a0000", "\uff13"], [1250.5, 12_000.0, 3.0]),
        (";", ["1,250.5", "1,250"], [1250.5, 1250.0]),
        (";", ["1,250", "900"], ["1,250", "900"]),
        (",", ["007", "8"], ["007", "8"]),
        (",", ["1" * 30, "8"], ["1" * 30, "8"]),
        (",", ["[noise]", "[1]"], ["[noise]", "[1]"]),
        (",", ["{'a': [1, None]}", '{"b": true}'], [{"a": [1, None]}, {"b": True}]),
    ],
)
def test_a_column_has_a_type_only_if_all_its_cells_do(opened, separator, cells, expected):
    seen = []
    columns = {"label": [0] * len(cells), "value": cells}
    opened(columns, separator=separator, where=lambda each: seen.append(each["value"]) or True)
    assert [(type(each), each) for each in seen] == [(type(each), each) for each in expected]


def test_json_keeps_its_values(opened):
    for values in (["911", "7"], [{"a": 1}, [2.5], "x"], [10**30, 1], ["\ud83d", " "]):
        assert opened({"value": values}, "m.jsonl", target="value").targets == values
    flags = opened({"label": [0, 1], "on": ["False", True]}, "m.jsonl", where=lambda s: s["on"])
    assert flags.targets == [1]


def test_numbers_that_stay_text_get_a_note(opened, caplog):
    assert opened({"age": ["31.5", "4"]}, "m.jsonl", target="age").targets == [31.5, 4]
    assert opened({"age": [1, 2, "about 3"]}, target="age").targets == ["1", "2", "about 3"]
    assert "'age' are not numbers, since m.csv, line 4 has 'about 3'" in caplog.text


def test_a_missing_value_is_an_error_unless_its_sample_is_left_out(opened):
    columns = {"age": [3, "NA"], "height": [1, 2]}
    for target in ("age", ["age", "height"]):
        with pytest.raises(InputError, match="line 3: 'age' has no value"):
            opened(columns, target=target)
    assert opened(columns, target="age", where=lambda each: each["age"]).targets == [3]


def test_a_target_can_be_changed_without_changing_the_next(opened):
    dataset = opened({"x": [1], "y": [2]}, target=["x", "y"])
    dataset[0][1].zero_()
    assert dataset[0][1].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "sepcies"}, "no column 'sepcies'. It has: 'path', 'species'"),
        ({"label": "species", "target": "path"}, "cannot go with label="),
        ({"classes": "cat,dog"}, "classes must be a list"),
        ({"classes": {"cat", "dog"}}, "in their order"),
        ({"target": []}, "target must be a column"),
        ({"label": 1}, "label must be text"),
        ({"boxes": "ltrb"}, "boxes must be"),
        ({"label": "species", "split": "val"}, "no split 'val'"),
        ({"label": "species", "keypoints": True}, "keypoints= does not apply"),
    ],
)
def test_mistakes_are_named(opened, options, message):
    with pytest.raises(InputError, match=message):
        opened({"species": ["cat"]}, **options)


def test_an_unknown_argument_is_refused(opened):
    with pytest.raises(TypeError, match="unexpected keyword argument 'labels'"):
        opened({"species": ["cat"]}, labels="species")
