import pytest

from quantize_cli.errors import InputError
from tests.data.support import load, spec, write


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


def test_files_with_columns_in_another_order_are_refused(tmp_path):
    write(tmp_path / "1.csv", "a,b,c\n1,2,3\n")
    write(tmp_path / "2.csv", "b,a,c\n2,1,3\n")
    with pytest.raises(InputError, match="same columns in the same order"):
        load(tmp_path)
