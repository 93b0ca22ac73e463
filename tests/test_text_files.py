import pytest

from hvdtrain.errors import InputError
from hvdtrain.text_files import decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_what_excel_saves_is_read(encoding):
    text = "a.jpg;café\nb.jpg;coração\nc.jpg;Größe – 5 €\nd.jpg;à l’été\ne.jpg;þýðing\n"  # noqa: RUF001
    assert decode_text(text.replace("\n", "\r\n").encode(encoding)) == text


@pytest.mark.parametrize(
    "raw",
    [
        "a.jpg,thé\n".encode() + b"# Ren\xe9\n",
        "a.jpg,tea\n".encode("utf-8-sig") + b"b.jpg,caf\xe9\n",
        "a.jpg,猫\nb.jpg,犬".encode()[:-1],
        "file,label\na.jpg,кот\n".encode("cp1251"),
        "file,label\na.jpg,犬\n".encode("shift_jis"),
        "file,label\na.jpg,狗\n".encode("gbk"),
        "file,label\na.jpg,café\n".encode("mac_roman"),
    ],
)
def test_text_that_would_be_garbled_is_refused_at_its_line(raw):
    with pytest.raises(InputError, match=r"list\.csv, line 2: .*save the file as UTF-8"):
        decode_text(raw, "list.csv")
