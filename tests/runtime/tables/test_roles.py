import pytest

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.runtime.tables.roles import Roles, find_roles
from onnx_autodiff.runtime.tables.table import open_table

ENCODER = ("classify", "regress", "embed")
DECODER = ("documents", "completions", "chats")


def roles(header, given="", kinds=None):
    table = open_table({name: ["x"] for name in header.split(",")})
    return find_roles(table, given.split(), numbers=False, kinds=kinds)


@pytest.mark.parametrize(
    ("header", "given", "kinds", "kind", "played"),
    [
        ("Text, LABEL ", "", None, "classify", "text label"),
        ("id,sentence,category", "", None, "classify", "- text label"),
        ("text,label,category", "", None, "classify", "text label -"),
        ("hypothesis,premise,class", "", None, "classify", "text_pair text label"),
        ("Sentence 1,Sentence 2,score", "", None, "regress", "text text_pair score"),
        ("sentence1,sentence2,label", "", None, "classify", "text text_pair label"),
        ("sentence1,sentence2", "", None, "embed", "anchor positive"),
        ("anchor,positive,negative,source", "", None, "embed", "anchor positive negative -"),
        ("question,answer", "", ENCODER, "embed", "anchor positive"),
        ("question,answer", "", DECODER, "completions", "prompt completion"),
        ("instruction,response", "", None, "completions", "prompt completion"),
        ("conversations,source", "", None, "chats", "messages -"),
        ("id,text", "", None, "documents", "- text"),
        ("text,url", "", DECODER, "documents", "text -"),
        ("text,url", "text=text", None, "documents", "text -"),
        ("body,team,label", "text=body Label=TEAM", None, "classify", "text label -"),
        ("text,label", "score=label", None, "regress", "text score"),
    ],
)
def test_roles_are_found(header, given, kinds, kind, played):
    pairs = list(zip(played.split(), map(str.strip, header.split(",")), strict=True))
    columns = {role: name for role, name in pairs if role != "-"}
    assert roles(header, given, kinds) == Roles(
        kind, columns, (), tuple(x for role, x in pairs if role == "-")
    )


@pytest.mark.parametrize(
    ("header", "given", "kinds", "message"),
    [
        ("id,body,team", "", ENCODER, "needs `text` and `label`"),
        ("text,team", "", None, "needs `text` and `label`"),
        ("id,text", "", ENCODER, "has no labels"),
        ("anchor,positive,label", "", ENCODER, "every row for a good example, whatever its 'label'"),
        ("prompt,completion,score", "", DECODER, "every row for a good example"),
        ("sentence1,sentence2,gold", "", ENCODER, "needs"),
        ("text,label", "prompt=text", ENCODER, "so far"),
        ("text,category,intent", "", None, "could be the `label`"),
        ("instruction,input,output", "", DECODER, "could be the `prompt`"),
        ("text,label,score", "", None, "more than one job"),
        ("question,answer", "", None, "more than one job"),
        ("text,team", "label=teem", None, "Did you mean 'team'"),
    ],
)
def test_what_is_unclear_lists_the_columns(header, given, kinds, message):
    with pytest.raises(AutodiffError, match=message) as caught:
        roles(header, given, kinds)
    assert all(word in str(caught.value) for word in ["--column", *map(repr, header.split(","))])


@pytest.mark.parametrize("given", ["text", "text=", "colour=a", "text=a text=b", "text=a label=a"])
def test_wrong_usage(given):
    with pytest.raises(UsageError, match="--column"):
        roles("a,b", given)


def test_numbers_leave_out_indices_and_text(saved):
    table = saved(",width,name,target,score,share,odd\n0,1e3,Ann,1,2,5%,n/a\n1,2,Bo 2,0,3,6%,4\n")
    features = "width", "score", "share", "odd"
    found = find_roles(table, [], numbers=True)
    assert found == Roles("numbers", {"target": "target"}, features, ("Unnamed: 0", "name"))
    found = find_roles(table, ["label=name", "feature=score", "feature=width"], numbers=True)
    assert (found.columns, found.features) == ({"label": "name"}, ("width", "score"))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1], "b": [2]}, "--column"),
        ({"a": [1], "label": [2], "target": [3]}, "--column"),
        ({"text": ["a"], "label": [2]}, "takes numbers"),
    ],
)
def test_numbers_need_one_target_and_a_feature(columns, message):
    with pytest.raises(AutodiffError, match=message):
        find_roles(open_table(columns), [], numbers=True)
