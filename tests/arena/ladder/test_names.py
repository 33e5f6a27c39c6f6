import pytest

from marl.errors import InputError
from marl_arena.ladder.names import checked_name, read_names

PEOPLE = ["Zoë Müller", "José O'Neil"]
FILES = {
    "a plain list": "Zoë Müller\nJosé O'Neil".encode(),
    "Excel's CSV UTF-8": "Name\r\nZoë Müller\r\nJosé O'Neil\r\n".encode("utf-8-sig"),
    "Excel's CSV": "Name;Mark\r\nZoë Müller;1,5\r\nJosé O'Neil;2,0\r\n;\r\n;\r\n".encode("cp1252"),
    "a hint for Excel": "sep=;\nid;name\n1;Zoë Müller\n2;José O'Neil\n".encode(),
    "an old Mac's": "name\rZoë Müller\rJosé O'Neil\r".encode(),
    "Blackboard's": '"Last Name"\t"First Name"\t"Username"\n"Müller"\t"Zoë"\t"zm"\n'
    '"O\'Neil"\t"José"\t"jo"\n'.encode("utf-16"),
    "Moodle's": "First name,Surname,Email address\nZoë,Müller,z@x.org\nJosé,O'Neil,\n".encode(),
    "a title and a total": "Class 7b,\n\nName,Mark\nZoë Müller,1\nJosé O'Neil,2\nTotal,3".encode(),
    "no headings": "1,Zoë Müller,z@x.org\n2,José O'Neil,j@x.org\n".encode(),
    "pasted": "name\n Zoe\u0308\xa0 Mu\u0308ller\u200b\nJosé O'Neil \n".encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(contents):
        (path := tmp_path / "class.csv").write_bytes(contents)
        return read_names(path)

    return read


@pytest.mark.parametrize("kind", FILES)
def test_a_class_list_gives_the_same_names_however_it_was_saved(read, kind):
    assert read(FILES[kind]) == PEOPLE


@pytest.mark.parametrize(
    "contents",
    [
        b'Student,ID\n"    Points Possible",\n"Doe, Jane",7\n"Student, Test",8\n',
        b"Name\r\nDoe, Jane\r\n",  # Where Excel's delimiter is a semicolon, it quotes no comma.
    ],
)
def test_a_comma_in_a_name_is_kept(read, contents):
    assert read(contents) == ["Doe, Jane"]


@pytest.mark.parametrize(
    "name", ["王芳", "Łukasz Żak", "Ægir Þór", "É", "محمد", "Nguyễn Thị Ánh ✅", "McÉvoy"]
)
def test_utf_8_is_never_taken_for_another_encoding(read, name):
    assert read(name.encode()) == [name]
    assert read(f"name\nbob\n{name}\n".encode()) == ["bob", name]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_names_are_not_refused_for_looking_unlikely(read, encoding):
    assert read("Åé\nÅØØ\nÅÅüöl\n".encode(encoding)) == ["Åé", "ÅØØ", "ÅÅüöl"]


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (b"name,id\nWei Zhang,1\nWei Zhang,2\n", "line 3: 'Wei Zhang' is on line 2 too"),
        (b"name,id\nann,1\n,2\n", "line 3: this row has no name"),
        (b"Nom;Prenom\nDoe;Jane\n", "the heading 'name'"),
        (b"name\n", "has no names"),
        (b"", "has no names"),
        (b"PK\x03\x04\x14\0\0\0\x08\0", "is not a CSV file"),
    ],
)
def test_a_list_that_could_be_misread_is_refused_with_the_cause(read, contents, complaint):
    with pytest.raises(InputError, match=complaint):
        read(contents)


@pytest.mark.parametrize("name", ["", " ", "x" * 91, "a\x1b[2J", "ann #2", 7])
def test_what_cannot_be_a_name_is_refused(name):
    with pytest.raises(InputError, match="cannot be a name"):
        checked_name(name)
