import numpy as np
import pytest

from quantize_cli.errors import InputError
from tests.data.support import load, said, spec, write


@pytest.mark.parametrize(
    "content",
    [
        "1.5,1200,-3\n0.25,4,5\n",
        "a,b,c,label\r\n1.5,1.2e3,-3,1\r\n\r\n.25,4,5,0\r\n",
        "Report for May\n\na;b;c\n1,5;1.200;\u22123\n0,25;4;5\n",
        "1,5;1200;-3\n0,25;4;5\n",
        'a,b,c\n"1,5",1200,-3\n"0,25",4,5\n',
        'a,b,c,\n1.5,"1,200",-3,\n0.25,4,5,\n',
        ",0,1,2\n0,1.5,1200,-3\n1,0.25,4,5\n",
        "0,1,2\n1.5,1200,-3\n0.25,4,5\n",
        "a,note,b,c\n1.5,fine,1200,-3\n0.25,odd,4,5\n",
        "a\tb\tc\n1,5\t1 200\t-3\n0,25\t4\t5\n".encode("utf-16"),
    ],
)
def test_every_way_of_saving_gives_the_same_numbers(tmp_path, content):
    feeds = load(write(tmp_path / "a.csv", content)).calibration
    assert [feed["x"].tolist() for feed in feeds] == [[[1.5, 1200, -3]], [[0.25, 4, 5]]]


def test_columns_feed_the_inputs_that_they_are_named_after(tmp_path):
    inputs = [spec("age", "n", 1, dtype="int64"), spec("city", "n", 1, dtype="object")]
    feed = load(write(tmp_path / "a.csv", "city,age\nOslo,31\n"), inputs).calibration[0]
    assert (feed["age"].tolist(), feed["city"].tolist()) == ([[31]], [["Oslo"]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b;c\n1,234;2;3\n", "line 2: the comma in '1,234'"),
        ("a;b;c\n1,5;2.5;3\n", "line 2, column 2: '2.5' is not a number"),
        ("1,2,3\n4,,6\n", "line 2, column 2: '' is not a number"),
        ("1,n/a,3\n4,5,6\n", "line 1, column 2: 'n/a'"),
        ("1,2\n4,5,6\n7,8,9\n", "line 2: has 3 cell"),
        ("1,2,3,4\n", "has 4 feature column"),
        ("a,b,c\n", "no samples"),
    ],
)
def test_doubtful_cells_are_refused_by_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path / "a.csv", content))


def rows(feeds):
    return [feed["x"][0].tolist() for feed in feeds]


def test_columns_are_matched_by_name_to_those_of_the_first_file(tmp_path):
    first = write(tmp_path / "data/1.csv", "a,b,c\n1,2,3\n")
    second = write(tmp_path / "data/2.csv", "B,label,A,C\n5,0,4,6\n")
    check = write(tmp_path / "check.csv", "c,a,b\n9,7,8\n")
    for data in (tmp_path / "data", [first, second]):
        samples = load(data, eval_data=check)
        assert (rows(samples.calibration), rows(samples.check)) == (
            [[1, 2, 3], [4, 5, 6]],
            [[7, 8, 9]],
        )
    assert "2.csv: the columns fed are A, B, C; not fed: label" in said(samples)


def test_a_second_file_that_lacks_a_column_is_refused(tmp_path):
    files = [
        write(tmp_path / "1.csv", "a,b,c\n1,2,3\n"),
        write(tmp_path / "2.csv", "a,b,d\n1,2,3\n"),
    ]
    with pytest.raises(InputError, match="0 columns named 'c'"):
        load(files)


@pytest.mark.parametrize(
    ("header", "fed"),
    [
        ("a,category,b,target", [1, 2, 3]),
        ("a,b,class,label", [1, 2, 3]),
        ("a,b,category,y", [1, 2, 3]),
        ("a,b,c,category", [1, 2, 3]),
        ("class,a,b,c", [2, 3, 4]),
        ("id,a,category,b", [2, 3, 4]),
    ],
)
def test_a_column_named_like_a_label_is_fed_where_it_must_be_a_feature(tmp_path, header, fed):
    assert rows(load(write(tmp_path / "a.csv", f"{header}\n1,2,3,4\n")).calibration) == [fed]


@pytest.mark.parametrize("header", ["a,category,b,price", "category,a,b,price", "a,b,class,price"])
def test_two_columns_that_could_each_be_the_label_are_refused(tmp_path, header):
    with pytest.raises(InputError, match=r"could be '(category|class)' or 'price'"):
        load(write(tmp_path / "a.csv", f"{header}\n1,2,3,4\n"))


def test_a_class_that_is_fed_is_not_taken_for_the_label(tmp_path):
    table, seen = write(tmp_path / "a.csv", "a,class,b,target\n1,2,3,7\n"), []
    samples = load(np.zeros((2, 3)), eval_data=table, metric=lambda _, y: seen.extend(y) or 1)
    samples.metric.score([])
    assert seen == [7]
