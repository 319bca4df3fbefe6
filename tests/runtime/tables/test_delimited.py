import csv
import io
import random

import pytest

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.runtime.tables.limits import MAX_ROW_SIZE

CLEAN = 'text,label\n"Café, please",007\n"say ""hi""",NA\n'
ROWS = [(2, "Café, please", "007"), (3, 'say "hi"', "NA")]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n", 2),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN + ",\n  \n\n,,,,,\n",
        'text;label\nCafé, please;007\n"say ""hi""";NA\n',
        'text\tlabel\nCafé, please\t007\nsay "hi"\tNA\n',
        ' text , label \n"Café, please", 007 ,\n"say ""hi""", NA,\n',
    ],
)
def test_a_table_as_people_save_it(saved, labelled, content):
    assert labelled(saved(content)) == ROWS


def test_rows_have_a_spreadsheets_numbers(saved, labelled):
    table = saved("\ntext,label\n\n\"a\n\nb\",x\n,\n\n#c,y\n'd',z\n")
    assert labelled(table) == [(4, "a\n\nb", "x"), (7, "#c", "y"), (8, "'d'", "z")]


def test_one_column_keeps_its_commas(saved):
    (chunk,) = saved('text\nHello, world\n\nYes, no\n"A, b"\n').rows(["text"])
    assert (chunk.numbers, chunk.texts("text")) == ([2, 4, 5], ["Hello, world", "Yes, no", "A, b"])


@pytest.mark.parametrize("separator", ",;")
def test_whatever_the_csv_module_writes_comes_back(saved, labelled, separator):
    rng = random.Random(0)
    pieces = [*"ab ,;\t|'\"\\#\n", "\n\n", "é", "\0", "\x1f", "\u2028"]
    rows = [("".join(rng.choices([*pieces, "x"], k=5)) + "x" * (i % 2), str(i)) for i in range(9000)]
    rows = [row for row in rows if row[0].strip()]
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([("text", "label"), *rows])
    assert labelled(saved(file.getvalue())) == [(number, *row) for number, row in enumerate(rows, 2)]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("one, two,x", "Row 5 .* more cells"),
        ("one, two, three,x", "Row 5 .* more cells"),
        ("one, two,", "Row 5 .* more cells"),
        ("# a note", "Row 5 .* fewer cells"),
        ('"open,x', "Row 5 .* quote"),
        ('"a \\"b\\" c",x', "Row 5 .* quote"),
        ("text,label", "Row 5 .* repeats the header"),
        ("one,", "Row 5 .* nothing in the column 'label'"),
    ],
)
def test_a_bad_row_is_named(saved, labelled, bad, message):
    with pytest.raises(AutodiffError, match=message):
        labelled(saved(f'text,label\n"a\nb",x\n\nc,y\n{bad}\nd,z\n'))


def test_a_bad_row_past_any_sample_is_named(saved, labelled):
    with pytest.raises(AutodiffError, match=r"Row 30002 .* more cells"):
        labelled(saved("text,label\n" + "a,b\n" * 30_000 + "a,b,c,d\n"))


def test_stray_quotes_do_not_join_the_rows_of_a_tsv_file(saved, labelled):
    with pytest.raises(AutodiffError, match=r"Row 2 .* runs on over 2 lines"):
        labelled(saved('text\tlabel\n"so he said\ta\nand left"\tb\n', "data.tsv"))


def test_a_title_is_not_skipped_and_a_total_is_no_example(saved):
    assert saved("Report\ntext,label\na,b\nc,d\n").columns == ["Report"]
    with pytest.raises(AutodiffError, match=r"Row 4 .* totals"):
        list(saved("text,score\na,1\nb,2.5\nTotal,3.5\n").rows(["text"]))


def test_names_of_columns(saved):
    assert saved('5" disk;"a,b,c";\n1;"2";\n').columns == ['5" disk', "a,b,c", "Unnamed: 2"]
    assert saved(',"Length\n(cm)",1\n0,2,3\n').columns == ["Unnamed: 0", "Length\n(cm)", "1"]
    with pytest.raises(AutodiffError, match="more than one column called 'a'"):
        saved("a,b,a\n1,2,3\n")


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1), ("utf-16-le", 1)])
def test_another_encoding_is_named_by_the_user(saved, labelled, encoding, line):
    content = CLEAN.replace("é", "é" if encoding != "utf-16-le" else "e").encode(encoding)
    with pytest.raises(AutodiffError, match=f"Line {line} .* --encoding"):
        labelled(saved(content))
    assert labelled(saved(CLEAN.encode(encoding), encoding=encoding)) == ROWS


def test_an_unknown_encoding(saved):
    with pytest.raises(UsageError, match="klingon"):
        saved(CLEAN, encoding="klingon")


@pytest.mark.parametrize("piece", ["x" * 1024, "x" * 1023 + "\n"], ids=["one line", "many lines"])
def test_the_limit_for_a_row(saved, labelled, piece):
    text = piece * (MAX_ROW_SIZE // 1024 - 1)
    assert labelled(saved(f'text,label\n"{text}",a\n')) == [(2, text, "a")]
    with pytest.raises(AutodiffError, match=r"(Row|Line) 3 .* 8,388,608"):
        labelled(saved(f'text,label\na,b\n"{text}{piece * 2}",a\nc,d\n'))


def test_a_leading_space_is_text_unless_the_header_has_it_too(saved):
    def completions(content):
        return next(saved(content).rows(["b"])).texts("b")

    assert completions("a,b\nx, y\n") == [" y"]
    assert completions('a, "b"\nx, y\nx, " y, z"\n') == ["y", " y, z"]


@pytest.mark.parametrize("quote", ["", '"'])
def test_a_wide_table(saved, quote):
    names = [f"pixel {i}" for i in range(3000)]
    table = saved(";".join(quote + name + quote for name in names) + "\n" + ";".join("1" * 3000))
    assert next(table.rows(names)).floats(names).tolist() == [[1] * 3000]
